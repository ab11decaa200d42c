/* The public functions: they check what the caller gave, choose a variant, and hand over to the backend. */
#include "internal.h"

#define MOST_THREADS 4096

const sketchfuse_description *package_describe(void) { return &tables.description; }

const char *package_status_text(sketchfuse_status status) {
    if (status == SKETCHFUSE_INTERRUPTED) return "the run was interrupted";
    switch (status) {
    case SKETCHFUSE_OK: return "success";
    case SKETCHFUSE_BAD_ARGUMENT: return "an argument is missing or not valid";
    case SKETCHFUSE_BAD_SHAPE: return "the package does not take these shapes";
    case SKETCHFUSE_BAD_INDEX: return "an index is out of range";
    case SKETCHFUSE_BAD_WEIGHTS: return "the weights are missing, damaged or another package's";
    case SKETCHFUSE_NO_RESOURCES: return "out of memory or threads";
    case SKETCHFUSE_UNSUPPORTED: return "this processor or device cannot run the package";
    case SKETCHFUSE_NO_DEVICE: return "no such OpenCL device";
    case SKETCHFUSE_OPENCL_ERROR: return "an OpenCL call failed";
    }
    return "unknown status";
}

void report_time(const Call *call, const Launch *launch, int64_t elapsed_nanoseconds) {
    const Variant *variant = &tables.variants[call->selection.variant];
    size_t position = launch - variant->launches - variant->prepare_count;
    double seconds = 1e-9 * elapsed_nanoseconds;
    if (call->timings) call->timings[launch->kernel].seconds += seconds;
    if (position >= call->launch_room) return;
    call->launches[position].tasks = task_count(&call->selection, launch);
    call->launches[position].seconds += seconds;
}

sketchfuse_status bad_index(size_t lookup, int64_t status, sketchfuse_error *error) {
    long long extent = status - 1;
    fail(error, SKETCHFUSE_BAD_INDEX, "an index is out of range in node '%s': the axis has size %lld",
         tables.lookups[lookup], extent);
    if (extent) add_to_message(error, ", so it must be from %lld to %lld", -extent, extent - 1);
    add_to_message(error, "; check the values of the inputs");
    return SKETCHFUSE_BAD_INDEX;
}

static sketchfuse_status check_room_for_shapes(int64_t *const *output_shapes, sketchfuse_error *error) {
    for (size_t output = 0; output < tables.description.output_count; output++) {
        const sketchfuse_tensor *tensor = &tables.description.outputs[output];
        if (tensor->rank && (!output_shapes || !output_shapes[output]))
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "no room was given for the shape of '%s'", tensor->name);
    }
    return SKETCHFUSE_OK;
}

static void write_output_shapes(const Selection *selection, int64_t *const *output_shapes) {
    const Value *extent = extents_of(selection->variant, input_count());
    for (size_t output = 0; output < tables.description.output_count; output++)
        for (size_t axis = 0; axis < tables.description.outputs[output].rank; axis++)
            output_shapes[output][axis] = selection->values[*extent++];
}

static sketchfuse_status find_output_shapes(const package_instance *instance, const int64_t *const *shapes,
                                            int64_t *const *output_shapes, sketchfuse_error *error) {
    SELECTION(selection);
    TRY(select_variant(instance, shapes, &selection, error));
    TRY(check_room_for_shapes(output_shapes, error));
    write_output_shapes(&selection, output_shapes);
    return SKETCHFUSE_OK;
}

sketchfuse_status package_output_shapes(const int64_t *const *shapes, int64_t *const *output_shapes,
                                        sketchfuse_error *error) {
    return find_output_shapes(NULL, shapes, output_shapes, error);
}

sketchfuse_status package_next_output_shapes(package_instance *instance, const int64_t *const *shapes,
                                             int64_t *const *output_shapes, sketchfuse_error *error) {
    TRY(acquire_instance(instance, error));
    return released(instance, find_output_shapes(instance, shapes, output_shapes, error));
}

static sketchfuse_status choose_levels(bool *usable, sketchfuse_error *error) {
    for (size_t set = 0; set < tables.variant_count; set++) {
        const Variant *lowest = NULL;
        const char *missing = NULL;
        for (size_t rank = 0; rank < tables.variant_count; rank++) {
            size_t number = tables.preference[rank];
            if (tables.variants[number].shape_set != set) continue;
            missing = missing_feature(lowest = &tables.variants[number]);
            if ((usable[number] = !missing)) break;
        }
        if (missing)
            return fail(error, SKETCHFUSE_UNSUPPORTED,
                        "this CPU lacks %s, which a package compiled for %s needs; compile with an --arch that it has",
                        missing, lowest->target);
    }
    return SKETCHFUSE_OK;
}

sketchfuse_status package_create(const sketchfuse_options *options, package_instance **result,
                                 sketchfuse_error *error) {
    static const sketchfuse_options defaults;
    if (!result) return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the place for the instance is NULL");
    *result = NULL;
    if (!options) options = &defaults;
    if (options->threads < 0 || options->threads > MOST_THREADS)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "threads must be from 1 to %d, or 0 for the default", MOST_THREADS);
    if (memcmp(options->reserved, defaults.reserved, sizeof defaults.reserved))
        return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                    "an option is set that this package does not know; start from zeros");
    package_instance *instance = calloc(1, sizeof *instance + tables.variant_count * sizeof(bool));
    if (!instance) return out_of_memory(error);
    instance->usable = (bool *)(instance + 1);
    sketchfuse_status status = choose_levels(instance->usable, error);
    if (status == SKETCHFUSE_OK) status = kept_create(instance, error);
    if (status == SKETCHFUSE_OK) status = tables.backend->create(instance, options, error);
    if (status == SKETCHFUSE_OK) status = kept_clear(instance, error);
    if (status == SKETCHFUSE_OK) *result = instance;
    else package_destroy(instance);
    return status;
}

void package_destroy(package_instance *instance) {
    if (instance && instance->setup) tables.backend->destroy(instance);
    if (instance) free(instance->kept);
    free(instance);
}

static sketchfuse_status check_buffers(const Call *call, sketchfuse_error *error) {
    size_t inputs = input_count();
    for (size_t number = 0; number < inputs + output_count(); number++) {
        if (!is_callers(number)) continue;
        const sketchfuse_tensor *tensor = tensor_at(number);
        const void *const *buffers = number < inputs ? call->inputs : (const void *const *)call->outputs;
        const void *buffer = buffers ? buffers[number < inputs ? number : number - inputs] : NULL;
        if (!buffers || (!buffer && tensor_bytes(&call->selection, number)))
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the buffer for '%s' is NULL", tensor->name);
        if (!call->on_device && (uintptr_t)buffer % tensor->element_bytes)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the buffer for '%s' must be aligned to %zu bytes",
                        tensor->name, tensor->element_bytes);
    }
    return SKETCHFUSE_OK;
}

sketchfuse_status acquire_instance(package_instance *instance, sketchfuse_error *error) {
    if (!instance) return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the instance is NULL");
    return tables.backend->acquire(instance, error);
}

sketchfuse_status released(package_instance *instance, sketchfuse_status status) {
    tables.backend->release(instance);
    return status;
}

static sketchfuse_status acquire_device(package_instance *instance, sketchfuse_error *error) {
    if (instance && !instance->queue)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "this package runs on the CPU; compile it with --target opencl");
    return acquire_instance(instance, error);
}

/* Hands the backend the caller's buffers, and after them those of the state. */
static sketchfuse_status run_with_state(package_instance *instance, Call call, sketchfuse_error *error) {
    const sketchfuse_description *model = &tables.description;
    const void *inputs[input_count() + 1];
    void *outputs[output_count() + 1];
    for (size_t at = 0; at < input_count(); at++)
        inputs[at] = at < model->input_count ? call.inputs[at] : instance->kept[at - model->input_count].current;
    for (size_t at = 0; at < output_count(); at++)
        outputs[at] = at < model->output_count ? call.outputs[at] : instance->kept[at - model->output_count].next;
    call.inputs = inputs, call.outputs = outputs;
    TRY(tables.backend->run(instance, &call, error));
    kept_advance(instance, &call.selection);
    return SKETCHFUSE_OK;
}

static sketchfuse_status run_acquired(package_instance *instance, const int64_t *const *shapes, Call call,
                                      size_t *variant, sketchfuse_error *error) {
    SELECTION(selection);
    TRY(select_variant(instance, shapes, &selection, error));
    call.selection = selection;
    TRY(check_buffers(&call, error));
    if (variant) *variant = selection.variant;
    const Variant *chosen = &tables.variants[selection.variant];
    for (size_t at = 0; call.timings && at < tables.description.most_kernels; at++)
        call.timings[at] = (sketchfuse_timing){at < chosen->kernel_count ? chosen->kernel_names[at] : NULL, 0};
    for (size_t at = 0; at < call.launch_room && chosen->prepare_count + at < chosen->launch_count; at++)
        call.launches[at] = (package_launch_timing){chosen->launches[chosen->prepare_count + at].kernel, 0, 0};
    TRY(run_with_state(instance, call, error));
    if (call.output_shapes) write_output_shapes(&selection, call.output_shapes);
    return SKETCHFUSE_OK;
}

static sketchfuse_status start(package_instance *instance, const int64_t *const *shapes, Call call, size_t *variant,
                               sketchfuse_error *error) {
    TRY(call.on_device ? acquire_device(instance, error) : acquire_instance(instance, error));
    return released(instance, run_acquired(instance, shapes, call, variant, error));
}

sketchfuse_status package_run(package_instance *instance, const int64_t *const *shapes, const void *const *inputs,
                              void *const *outputs, sketchfuse_error *error) {
    return start(instance, shapes, (Call){.inputs = inputs, .outputs = outputs}, NULL, error);
}

sketchfuse_status package_run_shaped(package_instance *instance, const int64_t *const *shapes,
                                     const void *const *inputs, void *const *outputs, int64_t *const *output_shapes,
                                     sketchfuse_error *error) {
    TRY(check_room_for_shapes(output_shapes, error));
    Call call = {.inputs = inputs, .outputs = outputs, .output_shapes = output_shapes};
    return start(instance, shapes, call, NULL, error);
}

void package_seed(package_instance *instance, uint64_t seed) {
    /* Mixed, so that neighbouring seeds do not give one sequence a step apart. */
    if (instance) instance->random = mix(seed) - mix(0);
}

void package_set_interrupt(package_instance *instance, int (*should_stop)(void *), void *context) {
    if (instance) instance->should_stop = should_stop, instance->stop_context = context;
}

sketchfuse_status package_profile(package_instance *instance, const int64_t *const *shapes,
                                  const void *const *inputs, void *const *outputs, sketchfuse_timing *timings,
                                  size_t *variant, sketchfuse_error *error) {
    Call call = {.inputs = inputs, .outputs = outputs, .timed = timings != NULL, .timings = timings};
    return start(instance, shapes, call, variant, error);
}

sketchfuse_status package_profile_launches(package_instance *instance, const int64_t *const *shapes,
                                           const void *const *inputs, void *const *outputs,
                                           package_launch_timing *launches, size_t *count, size_t *variant,
                                           sketchfuse_error *error) {
    if (!count || (*count && !launches))
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the place for the launches or their count is NULL");
    Call call = {.inputs = inputs, .outputs = outputs, .timed = true, .launches = launches, .launch_room = *count};
    size_t chosen;
    TRY(start(instance, shapes, call, &chosen, error));
    *count = tables.variants[chosen].launch_count - tables.variants[chosen].prepare_count;
    if (variant) *variant = chosen;
    return SKETCHFUSE_OK;
}

sketchfuse_status package_enqueue(package_instance *instance, const int64_t *const *shapes, void *const *inputs,
                                  void *const *outputs, sketchfuse_error *error) {
    Call call = {.inputs = (const void *const *)inputs, .outputs = outputs, .on_device = true};
    return start(instance, shapes, call, NULL, error);
}

sketchfuse_status package_enqueue_shaped(package_instance *instance, const int64_t *const *shapes,
                                         void *const *inputs, void *const *outputs, int64_t *const *output_shapes,
                                         sketchfuse_error *error) {
    TRY(check_room_for_shapes(output_shapes, error));
    Call call = {
        .inputs = (const void *const *)inputs, .outputs = outputs, .output_shapes = output_shapes, .on_device = true};
    return start(instance, shapes, call, NULL, error);
}

sketchfuse_status package_finish(package_instance *instance, sketchfuse_error *error) {
    TRY(acquire_device(instance, error));
    return released(instance, tables.backend->finish(instance, error));
}

sketchfuse_status package_binaries(package_instance *instance, void **binaries, size_t *bytes,
                                   sketchfuse_error *error) {
    if (!binaries || !bytes) return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the place for the binaries is NULL");
    *binaries = NULL, *bytes = 0;
    TRY(acquire_device(instance, error));
    return released(instance, tables.backend->binaries(instance, binaries, bytes, error));
}

int package_threads(const package_instance *instance) { return instance ? instance->threads : 0; }
sketchfuse_pool *package_pool(const package_instance *instance) { return instance ? instance->pool : NULL; }
const char *package_device(const package_instance *instance) { return instance ? instance->device : NULL; }
void *package_queue(const package_instance *instance) { return instance ? instance->queue : NULL; }
