/* The library never prints, aborts or installs a handler. Any thread may call any function. Calls on one
 * instance take turns; separate instances run concurrently. */
#ifndef PACKAGE_SKETCHFUSE_H
#define PACKAGE_SKETCHFUSE_H

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A status. It stands apart from the others, since an older package's header may have declared those. */
#define SKETCHFUSE_INTERRUPTED ((sketchfuse_status)9)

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

/* The same, and then writes the extents that each output has. Use it where those depend on data. */
sketchfuse_status package_run_shaped(package_instance *instance, const int64_t *const *shapes,
                                     const void *const *inputs, void *const *outputs, int64_t *const *output_shapes,
                                     sketchfuse_error *error);

/* Writes the extents that each output has for these inputs. One that depends on data is given at its bound, and the
 * output's buffer needs room for that. */
sketchfuse_status package_output_shapes(const int64_t *const *shapes, int64_t *const *output_shapes,
                                        sketchfuse_error *error);

/* The same for an instance's next run. In a package with state, shapes may depend on how much of it there is. */
sketchfuse_status package_next_output_shapes(package_instance *instance, const int64_t *const *shapes,
                                             int64_t *const *output_shapes, sketchfuse_error *error);

/* The tensors that an instance keeps from run to run. They are neither passed nor returned, and a run that fails leaves
 * them as they were. Each is named as the model's input was, and its example shape is its smallest. */
size_t package_state_count(void);
const sketchfuse_tensor *package_describe_state(size_t number);

/* Puts the state back as it was at creation. If `keep` is not 0, it keeps that many of the positions that runs
 * appended. */
sketchfuse_status package_reset(package_instance *instance, int64_t keep, sketchfuse_error *error);

/* Writes one tensor's extents, and its elements too unless `data` is NULL. */
sketchfuse_status package_get_state(package_instance *instance, size_t number, int64_t *shape, void *data,
                                    sketchfuse_error *error);

/* Replaces the whole state. `shapes` and `data` have an entry for each of its tensors. */
sketchfuse_status package_set_state(package_instance *instance, const int64_t *const *shapes, const void *const *data,
                                    sketchfuse_error *error);

/* Restarts the model's random numbers. A new instance has the seed 0. */
void package_seed(package_instance *instance, uint64_t seed);

/* While a model's loop runs, the calling thread asks `should_stop` every 20 ms. If that gives anything but 0, the run
 * ends with SKETCHFUSE_INTERRUPTED. It must not use the instance. Set it while no run is under way; NULL removes it. */
void package_set_interrupt(package_instance *instance, int (*should_stop)(void *context), void *context);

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

/* Queues a run on cl_mem buffers. It waits only for the conditions and sizes that the model computes from data, and,
 * in a package with state, to see that no index was out of range. */
sketchfuse_status package_enqueue(package_instance *instance, const int64_t *const *shapes, void *const *inputs,
                                  void *const *outputs, sketchfuse_error *error);
sketchfuse_status package_enqueue_shaped(package_instance *instance, const int64_t *const *shapes,
                                         void *const *inputs, void *const *outputs, int64_t *const *output_shapes,
                                         sketchfuse_error *error);
/* Waits for the queued runs, and reports any index out of range that they met. */
sketchfuse_status package_finish(package_instance *instance, sketchfuse_error *error);

/* The built programs, for the option `binaries`. Release `*binaries` with free(). */
sketchfuse_status package_binaries(package_instance *instance, void **binaries, size_t *bytes,
                                   sketchfuse_error *error);

#ifdef __cplusplus
}
#endif
#endif
