/* Types that all sketchfuse packages have in common. */
#ifndef SKETCHFUSE_FORMAT
#define SKETCHFUSE_FORMAT 1

#include <stddef.h>
#include <stdint.h>

typedef enum sketchfuse_status {
    SKETCHFUSE_OK = 0,
    SKETCHFUSE_BAD_ARGUMENT = 1,
    SKETCHFUSE_BAD_SHAPE = 2,
    SKETCHFUSE_BAD_INDEX = 3,
    SKETCHFUSE_BAD_WEIGHTS = 4,
    SKETCHFUSE_NO_RESOURCES = 5,
    SKETCHFUSE_UNSUPPORTED = 6,
    SKETCHFUSE_NO_DEVICE = 7,
    SKETCHFUSE_OPENCL_ERROR = 8
} sketchfuse_status;

/* Filled in by a call that fails. Pass NULL if the status is enough. */
typedef struct sketchfuse_error {
    char message[4096];
} sketchfuse_error;

typedef enum sketchfuse_type {
    SKETCHFUSE_F16, SKETCHFUSE_BF16, SKETCHFUSE_F32, SKETCHFUSE_F64,
    SKETCHFUSE_I8, SKETCHFUSE_I16, SKETCHFUSE_I32, SKETCHFUSE_I64,
    SKETCHFUSE_U8, SKETCHFUSE_U16, SKETCHFUSE_U32, SKETCHFUSE_U64,
    SKETCHFUSE_BOOL,
    SKETCHFUSE_I4, SKETCHFUSE_U4 /* one in the low bits of each byte */
} sketchfuse_type;

/* An input or an output: dense, row-major, aligned to its element. */
typedef struct sketchfuse_tensor {
    const char *name;
    sketchfuse_type type;
    size_t element_bytes;
    size_t rank;
    const int64_t *shape;         /* -1 where the extent varies between calls */
    const int64_t *example_shape; /* together, these are one set of shapes that the package takes */
    size_t largest_bytes;
} sketchfuse_tensor;

typedef struct sketchfuse_property {
    const char *key, *value;
} sketchfuse_property;

typedef struct sketchfuse_description {
    const char *name;
    const char *target; /* "cpu" or "opencl" */
    const char *shapes; /* the shapes that the package takes, in words */
    size_t input_count;
    const sketchfuse_tensor *inputs;
    size_t output_count;
    const sketchfuse_tensor *outputs;
    size_t metadata_count;
    const sketchfuse_property *metadata;
    size_t workspace_bytes;
    size_t weights_bytes;
    size_t most_kernels; /* in any one run */
} sketchfuse_description;

typedef struct sketchfuse_timing {
    const char *kernel;
    double seconds;
} sketchfuse_timing;

typedef struct sketchfuse_pool sketchfuse_pool;

/* Zero is the default for every field. */
typedef struct sketchfuse_options {
    /* The weights file. By default the embedded weights, or else NAME.weights in the current folder. */
    const char *weights_path;
    /* Or that file's contents, which must outlive the instance. Used in place if aligned to 64 bytes. */
    const void *weights;
    size_t weights_bytes;

    /* CPU. By default, as many threads as affinity and cgroup limits allow. */
    int threads;
    /* Copy the weights into huge pages of the instance's own, in place of sharing them. */
    int copy_weights;
    /* Memory for intermediate tensors, aligned to 64 bytes. It holds nothing between runs. */
    void *workspace;
    size_t workspace_bytes;
    /* Take turns on the threads of another instance, of any package, which must outlive this one. */
    sketchfuse_pool *pool;

    /* OpenCL. "gpu", "cpu", a device's number, or part of its name. By default a GPU if there is one. */
    const char *device;
    /* Or an in-order cl_command_queue, whose context and device are then used. */
    void *queue;
    /* An existing folder in which to keep built programs. */
    const char *cache_folder;
    /* Built programs from an earlier instance. Stale or damaged ones are rebuilt from source. */
    const void *binaries;
    size_t binaries_bytes;

    /* Room for later options, so that the size of this struct never changes. Leave it zero. */
    uint64_t reserved[8];
} sketchfuse_options;

#elif SKETCHFUSE_FORMAT != 1
#error "these packages have different formats; compile them with one release of sketchfuse"
#endif
