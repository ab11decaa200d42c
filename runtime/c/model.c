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

const sketchfuse_tensor *tensor_at(size_t number) {
    const sketchfuse_description *model = &tables.description;
    return number < model->input_count ? &model->inputs[number] : &model->outputs[number - model->input_count];
}

static const Value *extents_of(size_t variant, size_t number) {
    const Value *extents = tables.variants[variant].extents;
    for (size_t before = 0; before < number; before++) extents += tensor_at(before)->rank;
    return extents;
}

size_t tensor_bytes(const Selection *selection, size_t number) {
    const Value *extents = extents_of(selection->variant, number);
    size_t bytes = tensor_at(number)->element_bytes;
    for (size_t axis = 0; axis < tensor_at(number)->rank; axis++) bytes *= selection->values[extents[axis]];
    return bytes;
}

int64_t task_count(const Selection *selection, const Launch *launch) {
    int64_t tasks = 1;
    for (uint32_t axis = 0; axis < (launch->rank ? launch->rank : 1); axis++) {
        int64_t count = selection->values[launch->counts[axis]];
        tasks *= count > 0 ? count : 0;
    }
    return tasks;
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

void select_largest(size_t number, Selection *selection) {
    const Variant *variant = &tables.variants[selection->variant = number];
    for (size_t at = 0; at < variant->symbol_count; at++) selection->sizes[at] = variant->symbols[at].high;
    variant->evaluate(selection->sizes, selection->values);
}

static bool takes_shapes(size_t number, const int64_t *const *shapes, Selection *selection) {
    const Variant *variant = &tables.variants[selection->variant = number];
    for (size_t at = 0; at < variant->symbol_count; at++) {
        const Symbol *symbol = &variant->symbols[at];
        int64_t size = symbol->low;
        if (symbol->factor && shapes[symbol->input][symbol->axis] < 0) return false;
        if (symbol->factor) size = floor_divide(shapes[symbol->input][symbol->axis] - symbol->constant, symbol->factor);
        if (size < symbol->low || size > symbol->high) return false;
        selection->sizes[at] = size;
    }
    variant->evaluate(selection->sizes, selection->values);
    const Value *extent = variant->extents;
    for (size_t input = 0; shapes && input < tables.description.input_count; input++)
        for (size_t axis = 0; axis < tensor_at(input)->rank; axis++)
            if (shapes[input][axis] != selection->values[*extent++]) return false;
    return true;
}

/* An axis of an input. `number` counts through those of all inputs. Past the last, `input` is their count. */
typedef struct {
    size_t input, axis, number;
} Axis;

static bool exists(Axis at) { return at.input < tables.description.input_count; }

static Axis skip_ended_inputs(Axis at) {
    while (exists(at) && at.axis == tensor_at(at.input)->rank) at.input++, at.axis = 0;
    return at;
}

static Axis first_axis(void) { return skip_ended_inputs((Axis){0, 0, 0}); }
static Axis next_axis(Axis at) { return skip_ended_inputs((Axis){at.input, at.axis + 1, at.number + 1}); }

static bool is_within_bounds(size_t variant, const int64_t *const *shapes, Axis at) {
    const InputAxis *allowed = &tables.variants[variant].input_axes[at.number];
    int64_t size = shapes[at.input][at.axis];
    return allowed->low <= size && size <= allowed->high && (size - allowed->low) % allowed->step == 0;
}

static Axis first_out_of_bounds(size_t variant, const int64_t *const *shapes) {
    Axis at = first_axis();
    while (exists(at) && is_within_bounds(variant, shapes, at)) at = next_axis(at);
    return at;
}

static bool any_variant_allows(const int64_t *const *shapes, Axis at) {
    for (size_t variant = 0; variant < tables.variant_count; variant++)
        if (is_within_bounds(variant, shapes, at)) return true;
    return false;
}

/* The variant that allows the most axes in a row; if `required` is given, among those that allow that axis. */
static size_t closest_variant(const int64_t *const *shapes, const Axis *required) {
    size_t closest = 0, longest = 0;
    for (size_t variant = 0; variant < tables.variant_count; variant++) {
        size_t length = first_out_of_bounds(variant, shapes).number;
        if (length >= longest && (!required || is_within_bounds(variant, shapes, *required)))
            closest = variant, longest = length;
    }
    return closest;
}

static void add_shape(const int64_t *shape, size_t rank, sketchfuse_error *error) {
    for (size_t axis = 0; axis < rank; axis++) add_to_message(error, axis ? ", %lld" : "[%lld", (long long)shape[axis]);
    add_to_message(error, "]");
}

static void blame(const int64_t *const *shapes, Axis at, sketchfuse_error *error) {
    fail(error, SKETCHFUSE_BAD_SHAPE, "input '%s' has shape ", tensor_at(at.input)->name);
    add_shape(shapes[at.input], tensor_at(at.input)->rank, error);
    add_to_message(error, ", but axis %zu must be ", at.axis);
}

/* Lists the sizes that `at` may have in the variants that allow the first `agreed` axes as they are. */
static void list_sizes(const int64_t *const *shapes, Axis at, size_t agreed, sketchfuse_error *error) {
    InputAxis sizes[tables.variant_count];
    size_t count = 0;
    for (size_t variant = 0; variant < tables.variant_count; variant++) {
        InputAxis allowed = tables.variants[variant].input_axes[at.number];
        bool is_new = first_out_of_bounds(variant, shapes).number >= agreed;
        for (size_t seen = 0; seen < count; seen++)
            is_new &= sizes[seen].low != allowed.low || sizes[seen].high != allowed.high;
        if (is_new) sizes[count++] = allowed;
    }
    for (size_t number = 0; number < count; number++) {
        long long low = sizes[number].low, high = sizes[number].high;
        add_to_message(error, "%s", !number ? "" : number + 1 < count ? ", " : " or ");
        if (low == high) add_to_message(error, "%lld", low);
        else add_to_message(error, "from %lld to %lld", low, high);
        if (sizes[number].step > 1) add_to_message(error, " in steps of %lld", (long long)sizes[number].step);
    }
}

/* Blames one axis: one whose size no variant allows, or else one that disagrees with another. */
static void explain_shapes(const int64_t *const *shapes, Selection *selection, sketchfuse_error *error) {
    for (Axis at = first_axis(); exists(at); at = next_axis(at)) {
        if (any_variant_allows(shapes, at)) continue;
        blame(shapes, at, error);
        list_sizes(shapes, at, 0, error);
        add_to_message(error, ", as in ");
        add_shape(tensor_at(at.input)->example_shape, tensor_at(at.input)->rank, error);
        add_to_message(error, "; compile with --shape or --dim for other sizes");
        return;
    }
    size_t closest = closest_variant(shapes, NULL);
    Axis at = first_out_of_bounds(closest, shapes);
    if (exists(at)) {
        /* The variants that allow this size were ruled out by an earlier axis. */
        Axis other = first_out_of_bounds(closest_variant(shapes, &at), shapes);
        blame(shapes, at, error);
        list_sizes(shapes, at, at.number, error);
        add_to_message(error, " to agree with axis %zu of '%s'", other.axis, tensor_at(other.input)->name);
        return;
    }
    const Variant *variant = &tables.variants[closest];
    takes_shapes(closest, shapes, selection); /* evaluates its extents */
    at = first_axis();
    while (shapes[at.input][at.axis] == selection->values[variant->extents[at.number]]) at = next_axis(at);
    blame(shapes, at, error);
    add_to_message(error, "%lld to agree with %s", (long long)selection->values[variant->extents[at.number]],
                   variant->input_axes[at.number].tied_to);
}

static sketchfuse_status select_variant(const bool *usable, const int64_t *const *shapes, Selection *selection,
                                        sketchfuse_error *error) {
    const sketchfuse_description *model = &tables.description;
    if (!shapes && tables.shapes_vary)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "this package takes several shapes, so pass that of each input");
    for (size_t input = 0; shapes && input < model->input_count; input++)
        if (!shapes[input] && model->inputs[input].rank)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the shape of '%s' is NULL", model->inputs[input].name);
    for (size_t number = 0; number < tables.variant_count; number++)
        if ((!usable || usable[number]) && takes_shapes(number, shapes, selection)) return SKETCHFUSE_OK;
    explain_shapes(shapes, selection, error);
    return SKETCHFUSE_BAD_SHAPE;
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
    const Value *extent = extents_of(selection->variant, tables.description.input_count);
    for (size_t output = 0; output < tables.description.output_count; output++)
        for (size_t axis = 0; axis < tables.description.outputs[output].rank; axis++)
            output_shapes[output][axis] = selection->values[*extent++];
}

sketchfuse_status package_output_shapes(const int64_t *const *shapes, int64_t *const *output_shapes,
                                        sketchfuse_error *error) {
    SELECTION(selection);
    TRY(select_variant(NULL, shapes, &selection, error));
    TRY(check_room_for_shapes(output_shapes, error));
    write_output_shapes(&selection, output_shapes);
    return SKETCHFUSE_OK;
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
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "an option is set that this package does not know; start from zeros");
    package_instance *instance = calloc(1, sizeof *instance + tables.variant_count * sizeof(bool));
    if (!instance) return out_of_memory(error);
    instance->usable = (bool *)(instance + 1);
    sketchfuse_status status = choose_levels(instance->usable, error);
    if (status == SKETCHFUSE_OK) status = tables.backend->create(instance, options, error);
    if (status == SKETCHFUSE_OK) *result = instance;
    else package_destroy(instance);
    return status;
}

void package_destroy(package_instance *instance) {
    if (instance && instance->state) tables.backend->destroy(instance);
    free(instance);
}

static sketchfuse_status check_buffers(const Call *call, sketchfuse_error *error) {
    size_t inputs = tables.description.input_count;
    for (size_t number = 0; number < inputs + tables.description.output_count; number++) {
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

static sketchfuse_status check_instance(const package_instance *instance, bool needs_device, sketchfuse_error *error) {
    if (!instance) return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the instance is NULL");
    if (needs_device && !instance->queue)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "this package runs on the CPU; compile it with --target opencl");
    return SKETCHFUSE_OK;
}

static sketchfuse_status start(package_instance *instance, const int64_t *const *shapes, Call call, size_t *variant,
                               sketchfuse_error *error) {
    TRY(check_instance(instance, call.on_device, error));
    SELECTION(selection);
    TRY(select_variant(instance->usable, shapes, &selection, error));
    call.selection = selection;
    TRY(check_buffers(&call, error));
    if (variant) *variant = selection.variant;
    const Variant *chosen = &tables.variants[selection.variant];
    for (size_t at = 0; call.timings && at < tables.description.most_kernels; at++)
        call.timings[at] = (sketchfuse_timing){at < chosen->kernel_count ? chosen->kernel_names[at] : NULL, 0};
    for (size_t at = 0; at < call.launch_room && chosen->prepare_count + at < chosen->launch_count; at++)
        call.launches[at] = (package_launch_timing){chosen->launches[chosen->prepare_count + at].kernel, 0, 0};
    TRY(tables.backend->run(instance, &call, error));
    if (call.output_shapes) write_output_shapes(&selection, call.output_shapes);
    return SKETCHFUSE_OK;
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
    TRY(check_instance(instance, true, error));
    return tables.backend->finish(instance, error);
}

sketchfuse_status package_binaries(package_instance *instance, void **binaries, size_t *bytes,
                                   sketchfuse_error *error) {
    TRY(check_instance(instance, true, error));
    if (!binaries || !bytes) return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the place for the binaries is NULL");
    return tables.backend->binaries(instance, binaries, bytes, error);
}

int package_threads(const package_instance *instance) { return instance ? instance->threads : 0; }
sketchfuse_pool *package_pool(const package_instance *instance) { return instance ? instance->pool : NULL; }
const char *package_device(const package_instance *instance) { return instance ? instance->device : NULL; }
void *package_queue(const package_instance *instance) { return instance ? instance->queue : NULL; }
