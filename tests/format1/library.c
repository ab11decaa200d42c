/* Stands for a library that an earlier release built: y = x * w, with two weights after the header block.
 * It includes none of today's headers, and must never be edited to suit the loader. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *weights_path;
    const void *weights;
    size_t weights_bytes;
    int threads, copy_weights;
    void *workspace;
    size_t workspace_bytes;
    void *pool;
    const char *device;
    void *queue;
    const char *cache_folder;
    const void *binaries;
    size_t binaries_bytes;
    uint64_t reserved[8];
} Options;
typedef struct { const char *kernel; double seconds; } Timing;
typedef struct { float w[2]; int threads; } Instance;

int old_create(const Options *options, Instance **instance, char *error) {
    if (options->weights_bytes != 2048) return strcpy(error, "wrong weights"), 4;
    *instance = malloc(sizeof **instance);
    memcpy((*instance)->w, (const char *)options->weights + 1024, sizeof (*instance)->w);
    (*instance)->threads = options->threads;
    return 0;
}
void old_destroy(Instance *instance) { free(instance); }
int old_threads(const Instance *instance) { return instance->threads; }
const char *old_device(const Instance *instance) { return NULL; }

int old_output_shapes(const int64_t *const *shapes, int64_t *const *output_shapes, char *error) {
    if (shapes[0][0] != 2) return strcpy(error, "it takes x[2]"), 2;
    output_shapes[0][0] = 2;
    return 0;
}

int old_run(Instance *instance, const void *shapes, const float *const *inputs, float *const *outputs, char *error) {
    for (int at = 0; at < 2; at++) outputs[0][at] = inputs[0][at] * instance->w[at];
    return 0;
}

int old_profile(Instance *instance, const void *shapes, const float *const *inputs, float *const *outputs,
                Timing *timings, size_t *variant, char *error) {
    *timings = (Timing){"pointwise_0", 0.25};
    *variant = 0;
    return old_run(instance, shapes, inputs, outputs, error);
}
