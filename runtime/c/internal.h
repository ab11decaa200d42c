/* What the files of the runtime share. The package writer puts the package's name on every symbol. */
#ifndef INTERNAL_H
#define INTERNAL_H

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include "package.h"
#pragma GCC visibility pop
#include "tables.h"

#define ALIGNMENT 64

static inline size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

/* system.c */

__attribute__((format(printf, 3, 4))) sketchfuse_status fail(sketchfuse_error *error, sketchfuse_status status,
                                                             const char *format, ...);
__attribute__((format(printf, 2, 3))) void add_to_message(sketchfuse_error *error, const char *format, ...);
sketchfuse_status out_of_memory(sketchfuse_error *error);
int64_t nanoseconds(void);
int usable_processors(void);
/* The first of a variant's instruction sets that this CPU lacks, or NULL. */
const char *missing_feature(const Variant *variant);

/* Gives this thread IEEE 754's defaults: rounding to nearest, denormals and no traps. Returns the mode that it had. */
uint64_t enter_default_float_mode(void);
void set_float_mode(uint64_t mode);

typedef struct {
    unsigned char *start;
    size_t bytes;
} Mapping;

/* Zeroed memory, in huge pages where that is worth it. `start` is NULL on failure. */
Mapping map_memory(size_t bytes);
void unmap(Mapping *mapping);

/* pool.c */

/* Independent tasks, which start when those of the step before have finished. */
typedef struct {
    const Launch *launch;
    void *const *tensors;
    int64_t tasks;
    int64_t *status;
    _Atomic int64_t started_at, finished_at; /* in a timed job, of its first and last tasks; 0 until one has run */
} Step;

typedef struct {
    Step *steps;
    size_t step_count;
    const int64_t *sizes;
    unsigned char *scratch;
    size_t scratch_stride;
    bool timed;
} Job;

sketchfuse_status pool_create(int threads, sketchfuse_pool **pool, sketchfuse_error *error);
void pool_destroy(sketchfuse_pool *pool);
/* 0 for the pool of a package from a release whose pools differ. */
int pool_threads(const sketchfuse_pool *pool);
/* Between these two, the caller alone uses the pool, which starts out settled. */
void pool_acquire(sketchfuse_pool *pool);
void pool_release(sketchfuse_pool *pool);
/* Runs the tasks in the default floating-point mode, on whichever thread.
 * Returns when they have finished, though a late worker may still be looking at the steps. */
void pool_run(sketchfuse_pool *pool, const Job *job);
/* Waits for such workers. Call it before changing or freeing steps, or running again. */
void pool_settle(sketchfuse_pool *pool);

/* weights.c */

typedef struct {
    const unsigned char *start;
    Mapping owned;
} Weights;

/* Finds the weights and checks them, on the pool's threads if there is one. */
sketchfuse_status weights_open(const sketchfuse_options *options, sketchfuse_pool *pool, Weights *weights,
                               sketchfuse_error *error);
uint64_t mix(uint64_t value);

/* model.c */

/* The variant for a call's shapes, with its symbols and everything that follows from them. */
typedef struct {
    size_t variant;
    int64_t *sizes, *values;
} Selection;

/* A tensor of the state. The backend owns its memory. A run reads `current` and writes `next`, which is the same
 * buffer if runs append. */
typedef struct {
    void *current, *next;
    int64_t *shape;
} Held;

struct package_instance {
    Held *kept;
    bool *usable; /* for each variant: whether it is the best that this CPU can run for its shapes */
    int threads;
    sketchfuse_pool *pool;
    const char *device;
    void *queue;
    void *setup; /* the backend's own */
    _Atomic uint64_t random; /* the state of SplitMix64, in steps */
    int (*should_stop)(void *);
    void *stop_context;
};

typedef struct {
    Selection selection;
    const void *const *inputs;
    void *const *outputs;
    int64_t *const *output_shapes; /* NULL unless they are wanted */
    bool on_device, timed;
    /* Where a timed call's results go: by kernel, or by launch. */
    sketchfuse_timing *timings;
    package_launch_timing *launches;
    size_t launch_room;
} Call;

struct Backend {
    /* `destroy` follows even when `create` fails. */
    sketchfuse_status (*create)(package_instance *, const sketchfuse_options *, sketchfuse_error *);
    void (*destroy)(package_instance *);
    /* These two keep other calls out. The functions after them are called between the two. */
    sketchfuse_status (*acquire)(package_instance *, sketchfuse_error *);
    void (*release)(package_instance *);
    sketchfuse_status (*run)(package_instance *, const Call *, sketchfuse_error *);
    /* Copies between a buffer of the state and the host's memory, and waits. */
    sketchfuse_status (*transfer)(package_instance *, void *buffer, void *host, size_t bytes, bool stores,
                                  sketchfuse_error *);
    sketchfuse_status (*finish)(package_instance *, sketchfuse_error *);
    sketchfuse_status (*binaries)(package_instance *, void **, size_t *, sketchfuse_error *);
};

/* Declares a selection with room for any variant, on the stack. */
#define SELECTION(name)                                                                 \
    int64_t name##_sizes[tables.most_symbols + 1], name##_values[tables.most_values + 1]; \
    Selection name = {0, name##_sizes, name##_values}

sketchfuse_status acquire_instance(package_instance *instance, sketchfuse_error *error);
/* Releases the instance, and passes the status on. */
sketchfuse_status released(package_instance *instance, sketchfuse_status status);
/* Backends call this for every launch of a timed call, outside the prepare stage. A loop's turns add up. */
void report_time(const Call *call, const Launch *launch, int64_t elapsed_nanoseconds);
/* Explains a status word that a kernel has set. */
sketchfuse_status bad_index(size_t lookup, int64_t status, sketchfuse_error *error);

/* shapes.c */

/* Tensors are numbered through the inputs and on through the outputs. */
const sketchfuse_tensor *tensor_at(size_t number);
/* Whether an input or output is the caller's, and not a part of the model's state. */
bool is_callers(size_t number);
const Value *extents_of(size_t variant, size_t number);
size_t tensor_bytes(const Selection *selection, size_t number);
/* Of tasks or work-groups. */
int64_t task_count(const Selection *selection, const Launch *launch);
void select_largest(size_t variant, Selection *selection);
/* For the shapes of the caller's inputs. Without an instance, any variant will do, and the state is as at creation. */
sketchfuse_status select_variant(const package_instance *instance, const int64_t *const *shapes, Selection *selection,
                                 sketchfuse_error *error);
void add_shape(const int64_t *shape, size_t rank, sketchfuse_error *error);

/* kept.c */

const sketchfuse_tensor *kept_tensor(size_t number);
/* This comes before the backend's `create`, which fills in the buffers. */
sketchfuse_status kept_create(package_instance *instance, sketchfuse_error *error);
sketchfuse_status kept_clear(package_instance *instance, sketchfuse_error *error);
/* What a run has written becomes the state. */
void kept_advance(package_instance *instance, const Selection *selection);

/* host.c */

/* A backend's part in a run. */
struct Host {
    package_instance *instance;
    const Call *call;
    sketchfuse_error *error;
    void *queue;
    sketchfuse_status (*launch)(Host *, size_t first, size_t end);
    /* Copies bytes of an input, an output or the arena, once all that was launched has finished. */
    sketchfuse_status (*read)(Host *, const Argument *from, size_t bytes, void *to);
    int64_t next_poll; /* when to ask `should_stop` again */
};

/* Runs all but the prepare stage. The call's selection then has the real extents of the outputs. */
sketchfuse_status host_run(Host *host);

#endif
