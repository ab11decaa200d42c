/* A compiled model as constant data. The package writer generates `tables`; the runtime interprets it. */
#ifndef TABLES_H
#define TABLES_H

#include "types.h"

/* A position in the array that a variant's `evaluate` fills: an extent, or a count of tasks or work-groups. */
typedef uint32_t Value;

#define TRY(call)                                  \
    do {                                           \
        sketchfuse_status tried = (call);          \
        if (tried != SKETCHFUSE_OK) return tried;  \
    } while (0)

typedef enum { SPACE_INPUT, SPACE_OUTPUT, SPACE_WEIGHT, SPACE_ARENA, SPACE_PREPARED } Space;

typedef struct {
    Space space;
    uint32_t number; /* weights are numbered across the whole package */
    uint64_t offset; /* bytes on the CPU, elements in OpenCL */
    uint32_t image;  /* one more than its position in the package's images, or 0 for a buffer */
} Argument;

typedef void Function(void);
/* Spreads the arguments of a CPU function; there is one for each count of tensors and sizes. */
typedef void Caller(Function *function, void *const *tensors, const int64_t *sizes, int64_t task, int64_t previous,
                    void *scratch, int64_t *status);

typedef struct {
    uint32_t kernel;
    uint32_t first_argument, argument_count;
    uint32_t first_lookup, lookup_count; /* its status words, numbered across the whole package */
    Value counts[3]; /* of tasks, or of work-groups */
    /* CPU */
    Function *function;
    Caller *caller;
    /* OpenCL */
    const char *name;
    uint32_t source, rank, group_size[3], local_bytes;
    uint32_t part, overlaps; /* 0 unless it is in a stretch: see opencl_stretches.c */
} Launch;

typedef struct {
    const char *name;
    uint32_t leaf, subleaf, word, bit; /* where cpuid reports it; on Arm, `word` picks AT_HWCAP or AT_HWCAP2 */
    uint32_t saved_state;              /* the bits of XCR0 that the operating system must have set */
} Feature;

/* The axis has the size `factor * symbol + constant`. The factor is 0 for a symbol that the host program sets. */
typedef struct {
    uint32_t input, axis;
    int64_t factor, constant, low, high;
} Symbol;

/* What an axis of an input may be, for explaining why shapes are refused. */
typedef struct {
    int64_t low, high, step;
    const char *tied_to; /* the axes from which its size follows, in words; NULL if it is fixed */
} InputAxis;

/* A host program is generated C over these functions of host.c. It launches blocks of kernels, sets symbols, and
 * keeps up to date the values that depend on those. */
typedef struct Host Host;
typedef sketchfuse_status Program(Host *host, int64_t *sizes, int64_t *values);

sketchfuse_status host_launch(Host *host, size_t first, size_t end);
/* Waits for an element that is a bool or an i64. The offset is in bytes. */
sketchfuse_status host_read(Host *host, Space space, uint32_t number, uint64_t offset, size_t bytes, int64_t *value);
sketchfuse_status host_within(Host *host, int64_t size, int64_t low, int64_t high, const char *node);
sketchfuse_status host_agree(Host *host, int64_t actual, int64_t assumed, const char *node, const char *formulas);
/* Comes before each turn of a loop, which it may interrupt. */
sketchfuse_status host_turn(Host *host, const char *node);
uint64_t host_draw(Host *host);

typedef struct {
    const char *target;
    size_t feature_count;
    const Feature *features;
    size_t shape_set; /* equal for variants that differ only in their CPU level */
    size_t symbol_count;
    const Symbol *symbols;
    void (*evaluate)(const int64_t *sizes, int64_t *values);
    Program *program; /* NULL if each launch runs once, in order */
    const Value *extents; /* of every input, then of every output */
    const InputAxis *input_axes;
    size_t prepared_count;
    const uint64_t *prepared_bytes;
    size_t kernel_count;
    const char *const *kernel_names;
    size_t prepare_count, launch_count; /* the first `prepare_count` launches run once, at load */
    const Launch *launches;
    size_t argument_count;
    const Argument *arguments;
} Variant;

typedef struct {
    uint64_t offset, bytes;
} Weight;

typedef struct {
    const char *text, *options;
    const char *extensions; /* separated by spaces */
} Source;

typedef struct {
    Space space;
    uint32_t variant, number; /* `variant` matters only to a prepared tensor */
    uint32_t width, height, half;
} Image;

/* A tensor of the model's state. To kernels it is one more input and one more output, which follow the caller's. */
typedef struct {
    int axis; /* along which runs append to it, and which is stored first; -1 if they replace it */
    const int64_t *first_shape, *largest_shape;
} Kept;

/* In the shape of a state that no run has touched: an extent, such as a batch, that the next run's inputs will give. */
#define OPEN_EXTENT (-1)

typedef struct Backend Backend;
extern const Backend cpu_backend, opencl_backend;

typedef struct {
    sketchfuse_description description;
    const Backend *backend;
    int shapes_vary;
    size_t most_symbols, most_values, scratch_bytes;
    size_t variant_count;
    const Variant *variants;
    const size_t *preference; /* the variants, highest CPU level first */
    const char *weights_path;
    const unsigned char *embedded_weights;
    uint64_t weights_checksum;
    size_t weight_count;
    const Weight *weights;
    size_t source_count;
    const Source *sources;
    size_t image_count;
    const Image *images;
    size_t lookup_count;
    const char *const *lookups; /* for each status word, the model's node that it is about */
    size_t kept_count;
    const Kept *kept;
} Tables;

extern const Tables tables;

/* With those of the state, which the description's arrays hold too, past its counts. */
static inline size_t input_count(void) { return tables.description.input_count + tables.kept_count; }
static inline size_t output_count(void) { return tables.description.output_count + tables.kept_count; }

static inline int64_t floor_divide(int64_t left, int64_t right) {
    return right > 0 ? left / right - (left % right < 0) : 0;
}

static inline int64_t least(int64_t left, int64_t right) { return left < right ? left : right; }

#endif
