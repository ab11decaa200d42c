/* The library never prints, aborts or installs a handler. Any thread may call any function. Calls on one
 * instance take turns; separate instances run concurrently. */
#ifndef PACKAGE_SKETCHFUSE_H
#define PACKAGE_SKETCHFUSE_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct package_instance package_instance;

const sketchfuse_description *package_describe(void);
const char *package_status_text(sketchfuse_status status);

/* `options` may be NULL. On failure `*instance` is NULL. */
sketchfuse_status package_create(const sketchfuse_options *options, package_instance **instance,
                                 sketchfuse_error *error);
void package_destroy(package_instance *instance);

/* `shapes` points to the extents of each input, and may be NULL if the package takes only one set of shapes.
 * Outputs must not overlap inputs or each other. A run allocates nothing. */
sketchfuse_status package_run(package_instance *instance, const int64_t *const *shapes, const void *const *inputs,
                              void *const *outputs, sketchfuse_error *error);

/* Writes the extents that each output has for these inputs. */
sketchfuse_status package_output_shapes(const int64_t *const *shapes, int64_t *const *output_shapes,
                                        sketchfuse_error *error);

/* Runs, and times each kernel. `timings` has room for the description's `most_kernels`; spare entries are
 * zeroed. `*variant`, if wanted, is the position in the manifest of the variant that ran. */
sketchfuse_status package_profile(package_instance *instance, const int64_t *const *shapes,
                                  const void *const *inputs, void *const *outputs, sketchfuse_timing *timings,
                                  size_t *variant, sketchfuse_error *error);

/* A kernel is one launch, or a few in a row. The tasks of a launch can run in parallel. */
typedef struct package_launch_timing {
    size_t kernel; /* its position among the timings of package_profile */
    int64_t tasks; /* in OpenCL, work-groups */
    double seconds;
} package_launch_timing;

/* Runs, and times each launch. `launches` has room for `*count` entries, and takes as many as fit. `*count` becomes
 * the number of launches. */
sketchfuse_status package_profile_launches(package_instance *instance, const int64_t *const *shapes,
                                           const void *const *inputs, void *const *outputs,
                                           package_launch_timing *launches, size_t *count, size_t *variant,
                                           sketchfuse_error *error);

/* CPU only; otherwise 0 and NULL. */
int package_threads(const package_instance *instance);
sketchfuse_pool *package_pool(const package_instance *instance);

/* The rest is for OpenCL packages. The device's name and the cl_command_queue are NULL on the CPU. */
const char *package_device(const package_instance *instance);
void *package_queue(const package_instance *instance);

/* Queues a run on cl_mem buffers, and returns without waiting. */
sketchfuse_status package_enqueue(package_instance *instance, const int64_t *const *shapes, void *const *inputs,
                                  void *const *outputs, sketchfuse_error *error);
/* Waits for the queued runs, and reports any index out of range that they met. */
sketchfuse_status package_finish(package_instance *instance, sketchfuse_error *error);

/* The built programs, for the option `binaries`. Release `*binaries` with free(). */
sketchfuse_status package_binaries(package_instance *instance, void **binaries, size_t *bytes,
                                   sketchfuse_error *error);

#ifdef __cplusplus
}
#endif
#endif
