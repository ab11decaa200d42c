/* The OpenCL backend. Each launch has a kernel object of its own, so that a run only has to enqueue them. */
#include "opencl.h"

static size_t tensor_count(void) { return input_count() + output_count(); }

static Handle *handles(size_t count) { return calloc(count + 1, sizeof(Handle)); }

static void release(int32_t (*function)(Handle), Handle *objects, size_t count) {
    for (size_t at = 0; objects && at < count; at++) {
        if (objects[at]) function(objects[at]);
        objects[at] = NULL;
    }
}

sketchfuse_status need_buffer(const OpenCl *cl, Handle *buffer, uint64_t flags, size_t bytes, const void *content,
                              sketchfuse_error *error) {
    if (*buffer) return SKETCHFUSE_OK;
    int32_t code;
    *buffer = cl->CreateBuffer(cl->context, flags, bytes ? bytes : 1, NULL, &code);
    if (!code && content && bytes)
        code = cl->EnqueueWriteBuffer(cl->queue, *buffer, 0, 0, bytes, content, 0, NULL, NULL);
    return opencl_check(cl, code, "creating a buffer", "", error);
}

static const void *host_weight(const State *state, size_t number) {
    return state->host_weights.start + tables.weights[number].offset;
}

static sketchfuse_status need_image(State *state, size_t number, sketchfuse_error *error) {
    if (state->images[number]) return SKETCHFUSE_OK;
    const Image *image = &tables.images[number];
    ImageFormat format = {CL_RGBA, image->half ? CL_HALF_FLOAT : CL_FLOAT};
    ImageDescriptor shape = {
        .type = CL_MEM_OBJECT_IMAGE2D_ARRAY, .width = image->width, .height = image->height, .array_size = 1};
    void *content = image->space == SPACE_WEIGHT ? (void *)host_weight(state, image->number) : NULL;
    uint64_t flags = content ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
    int32_t code;
    state->images[number] = state->cl.CreateImage(state->cl.context, flags, &format, &shape, content, &code);
    return opencl_check(&state->cl, code, "creating an image", "", error);
}

sketchfuse_status locate(State *state, size_t variant, const Argument *argument, Handle **memory,
                         sketchfuse_error *error) {
    size_t number = argument->number;
    if (argument->image) {
        *memory = &state->images[argument->image - 1];
        return need_image(state, argument->image - 1, error);
    }
    switch (argument->space) {
    case SPACE_WEIGHT:
        return need_buffer(&state->cl, *memory = &state->weights[number], CL_MEM_READ_ONLY,
                           tables.weights[number].bytes, host_weight(state, number), error);
    case SPACE_PREPARED:
        return need_buffer(&state->cl, *memory = &state->variants[variant].prepared[number], CL_MEM_READ_WRITE,
                           tables.variants[variant].prepared_bytes[number], NULL, error);
    case SPACE_ARENA:
        return need_buffer(&state->cl, *memory = &state->arena, CL_MEM_READ_WRITE, tables.description.workspace_bytes,
                           NULL, error);
    case SPACE_OUTPUT: number += input_count(); break;
    case SPACE_INPUT: break;
    }
    *memory = &state->transfers[number];
    return SKETCHFUSE_OK;
}

sketchfuse_status set_argument(const OpenCl *cl, const Launch *launch, Handle kernel, uint32_t position, size_t bytes,
                               const void *value, sketchfuse_error *error) {
    return opencl_check(cl, cl->SetKernelArg(kernel, position, bytes, value), "setting an argument of", launch->name,
                        error);
}

static sketchfuse_status bind_launch(State *state, size_t number, size_t at, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    const Variant *variant = &tables.variants[number];
    const Launch *launch = &variant->launches[at];
    int32_t code;
    Handle kernel = cl->CreateKernel(state->programs[launch->source], launch->name, &code);
    state->variants[number].kernels[at] = kernel;
    TRY(opencl_check(cl, code, "creating the kernel", launch->name, error));
    uint32_t position = 0;
    for (uint32_t each = 0; each < launch->argument_count; each++) {
        const Argument *argument = &variant->arguments[launch->first_argument + each];
        Handle *memory;
        int32_t offset = (int32_t)argument->offset;
        TRY(locate(state, number, argument, &memory, error));
        TRY(set_argument(cl, launch, kernel, position++, sizeof *memory, memory, error));
        if (!argument->image) TRY(set_argument(cl, launch, kernel, position++, sizeof offset, &offset, error));
    }
    position += variant->symbol_count;
    TRY(set_argument(cl, launch, kernel, position, sizeof(Handle), &state->status, error));
    return set_argument(cl, launch, kernel, position + 1, sizeof launch->first_lookup, &launch->first_lookup, error);
}

/* Sets the arguments that can differ between runs, when they do: sizes, and the caller's own buffers. */
static sketchfuse_status rebind(State *state, const Call *call, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    Bound *bound = &state->variants[call->selection.variant];
    size_t size_bytes = variant->symbol_count * sizeof(int64_t);
    bool new_sizes = memcmp(bound->sizes, call->selection.sizes, size_bytes);
    bool new_buffers = call->on_device || !bound->uses_transfers;
    if (!new_sizes && !new_buffers) return SKETCHFUSE_OK;
    memset(bound->sizes, -1, size_bytes); /* in case this fails half-way */
    bound->uses_transfers = false;
    const void *const *inputs = call->on_device ? call->inputs : (const void *const *)state->transfers;
    void *const *outputs = call->on_device ? call->outputs : state->transfers + input_count();
    for (size_t at = 0; at < variant->launch_count; at++) {
        const Launch *launch = &variant->launches[at];
        if (bound->stretches[at].count) TRY(rebind_stretch(state, call, at, inputs, outputs, error));
        if (launch->part) continue;
        uint32_t position = 0;
        for (uint32_t each = 0; each < launch->argument_count; each++) {
            const Argument *argument = &variant->arguments[launch->first_argument + each];
            if (new_buffers && (argument->space == SPACE_INPUT || argument->space == SPACE_OUTPUT)) {
                size_t number = argument->number;
                const void *memory = argument->space == SPACE_INPUT ? inputs[number] : outputs[number];
                TRY(set_argument(&state->cl, launch, bound->kernels[at], position, sizeof memory, &memory, error));
            }
            position += argument->image ? 1 : 2;
        }
        for (size_t symbol = 0; new_sizes && symbol < variant->symbol_count; symbol++) {
            int32_t size = (int32_t)call->selection.sizes[symbol];
            TRY(set_argument(&state->cl, launch, bound->kernels[at], position++, sizeof size, &size, error));
        }
    }
    memcpy(bound->sizes, call->selection.sizes, size_bytes);
    bound->uses_transfers = !call->on_device;
    return SKETCHFUSE_OK;
}

static sketchfuse_status enqueue_stage(State *state, Handle queue, const Call *call, size_t first, size_t end,
                                       sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    for (size_t at = first; at < end; at++) {
        const Launch *launch = &variant->launches[at];
        if (state->variants[call->selection.variant].stretches[at].count)
            TRY(enqueue_stretch(state, queue, call, at, error));
        if (launch->part) continue;
        size_t items[3], group[3];
        bool is_empty = false;
        for (uint32_t axis = 0; axis < launch->rank; axis++) {
            int64_t groups = call->selection.values[launch->counts[axis]];
            items[axis] = groups * (group[axis] = launch->group_size[axis]);
            is_empty |= groups <= 0;
        }
        if (is_empty) continue;
        state->must_read_status |= launch->lookup_count > 0;
        Handle kernel = state->variants[call->selection.variant].kernels[at];
        Handle *event = call->timed ? &state->events[at] : NULL;
        int32_t code = state->cl.EnqueueNDRangeKernel(queue, kernel, launch->rank, NULL, items, group, 0, NULL, event);
        TRY(opencl_check(&state->cl, code, "launching", launch->name, error));
    }
    return SKETCHFUSE_OK;
}

static size_t status_bytes(void) { return (tables.lookup_count + 1) * sizeof(int32_t); }

static sketchfuse_status clear_status(State *state, Handle queue, sketchfuse_error *error) {
    const void *zeros = memset(state->host_status, 0, status_bytes());
    int32_t code = state->cl.EnqueueWriteBuffer(queue, state->status, 1, 0, status_bytes(), zeros, 0, NULL, NULL);
    return opencl_check(&state->cl, code, "running the kernels", "", error);
}

static sketchfuse_status wait_for(State *state, Handle queue, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    /* The queue is in order, so a blocking read waits for all of it too. */
    int32_t code = state->must_read_status ? cl->EnqueueReadBuffer(queue, state->status, 1, 0, status_bytes(),
                                                                   state->host_status, 0, NULL, NULL)
                                           : cl->Finish(queue);
    state->must_read_status = false;
    TRY(opencl_check(cl, code, "running the kernels", "", error));
    if (state->host_status[tables.lookup_count]) {
        TRY(clear_status(state, queue, error));
        return recover_stretches(state, queue, error);
    }
    for (size_t at = 0; at < tables.lookup_count; at++) {
        int32_t status = state->host_status[at];
        if (!status) continue;
        TRY(clear_status(state, queue, error));
        return bad_index(at, status, error);
    }
    return SKETCHFUSE_OK;
}

#include "opencl_host.h"

static sketchfuse_status load_variant(State *state, size_t number, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[number];
    Bound *bound = &state->variants[number];
    memset(bound->sizes, -1, variant->symbol_count * sizeof(int64_t));
    for (size_t at = 0; at < variant->launch_count; at++)
        if (!variant->launches[at].part) TRY(bind_launch(state, number, at, error));
    TRY(bind_stretches(state, number, error));

    SELECTION(selection);
    select_largest(number, &selection);
    Call call = {.selection = selection};
    TRY(rebind(state, &call, error));
    for (size_t at = 0; at < variant->launch_count; at++)
        if (bound->kernels[at]) TRY(check_kernel(&state->cl, &variant->launches[at], bound->kernels[at], error));
    TRY(clear_status(state, state->cl.queue, error)); /* the checks may have run kernels on undefined inputs */
    TRY(enqueue_stage(state, state->cl.queue, &call, 0, variant->prepare_count, error));
    /* What the prepare stage wrote as a buffer, later kernels may read as an image. */
    for (size_t at = 0; at < tables.image_count; at++) {
        const Image *image = &tables.images[at];
        if (image->space != SPACE_PREPARED || image->variant != number || !bound->prepared[image->number]) continue;
        size_t origin[3] = {0}, region[3] = {image->width, image->height, 1};
        int32_t code = state->cl.EnqueueCopyBufferToImage(state->cl.queue, bound->prepared[image->number],
                                                          state->images[at], 0, origin, region, 0, NULL, NULL);
        TRY(opencl_check(&state->cl, code, "filling an image", "", error));
    }
    return wait_for(state, state->cl.queue, error);
}

static size_t most_launches(void) {
    size_t most = 0;
    for (size_t at = 0; at < tables.variant_count; at++)
        if (tables.variants[at].launch_count > most) most = tables.variants[at].launch_count;
    return most;
}

/* The state's buffers stand among the transfers, so that kernels stay bound to them. */
static void place_kept(State *state) {
    for (size_t at = 0; at < tables.kept_count; at++) {
        const Held *held = &state->instance->kept[at];
        Handle *input = &state->transfers[tables.description.input_count + at];
        if (*input == held->current) continue;
        *input = held->current;
        state->transfers[input_count() + tables.description.output_count + at] = held->next;
        for (size_t variant = 0; variant < tables.variant_count; variant++)
            state->variants[variant].uses_transfers = false;
    }
}

static sketchfuse_status allocate_transfers(State *state, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    for (size_t at = 0; at < tensor_count(); at++)
        if (is_callers(at))
            TRY(need_buffer(cl, &state->transfers[at], CL_MEM_READ_WRITE, tensor_at(at)->largest_bytes, NULL, error));
    for (size_t at = 0; at < tables.kept_count; at++) {
        Held *held = &state->instance->kept[at];
        TRY(need_buffer(cl, &held->current, CL_MEM_READ_WRITE, kept_tensor(at)->largest_bytes, NULL, error));
        if (tables.kept[at].axis >= 0) held->next = held->current;
        TRY(need_buffer(cl, &held->next, CL_MEM_READ_WRITE, kept_tensor(at)->largest_bytes, NULL, error));
    }
    place_kept(state);
    return SKETCHFUSE_OK;
}

static sketchfuse_status create(package_instance *instance, const sketchfuse_options *options,
                                sketchfuse_error *error) {
    if (options->threads || options->pool || options->workspace || options->copy_weights)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                    "this package runs on OpenCL, so threads, a pool, a workspace and copy_weights do not apply");
    if (options->queue && options->device)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "give either a device or a queue to share, not both");
    State *state = instance->state = calloc(1, sizeof(State) + tables.variant_count * sizeof(Bound));
    if (!state) return out_of_memory(error);
    OpenCl *cl = &state->cl;
    pthread_mutex_init(&state->lock, NULL);
    state->process = getpid();
    state->instance = instance;
    if (!(state->programs = handles(tables.source_count)) || !(state->weights = handles(tables.weight_count)) ||
        !(state->images = handles(tables.image_count)) || !(state->transfers = handles(tensor_count())) ||
        !(state->events = handles(most_launches())) || !(state->host_status = malloc(status_bytes())))
        return out_of_memory(error);

    TRY(weights_open(options, NULL, &state->host_weights, error));
    TRY(opencl_connect(cl, options, error));
    instance->device = cl->device_name;
    instance->queue = cl->queue;
    TRY(check_limits(cl, error));
    for (size_t at = 0; at < tables.source_count; at++)
        TRY(build_program(cl, &tables.sources[at], options, &state->programs[at], error));
    TRY(need_buffer(cl, &state->status, CL_MEM_READ_WRITE, status_bytes(), NULL, error));
    TRY(allocate_transfers(state, error));
    for (size_t at = 0; at < tables.variant_count; at++) {
        const Variant *variant = &tables.variants[at];
        Bound *bound = &state->variants[at];
        *bound = (Bound){.kernels = handles(variant->launch_count), .prepared = handles(variant->prepared_count),
                         .sizes = calloc(variant->symbol_count + 1, sizeof(int64_t)), .uses_transfers = true};
        if (!bound->kernels || !bound->prepared || !bound->sizes) return out_of_memory(error);
    }
    TRY(pool_constants(state, instance, error));
    for (size_t at = 0; at < tables.variant_count; at++)
        if (instance->usable[at]) TRY(load_variant(state, at, error));
    unmap(&state->host_weights.owned);
    return SKETCHFUSE_OK;
}

static void release_objects(State *state) {
    OpenCl *cl = &state->cl;
    if (cl->queue) cl->Finish(cl->queue);
    for (size_t at = 0; at < tables.variant_count; at++) {
        release(cl->ReleaseKernel, state->variants[at].kernels, tables.variants[at].launch_count);
        release(cl->ReleaseMemObject, state->variants[at].prepared, tables.variants[at].prepared_count);
        release_stretches(state, at);
    }
    release(cl->ReleaseProgram, state->programs, tables.source_count);
    release(cl->ReleaseMemObject, state->weights, tables.weight_count);
    release(cl->ReleaseMemObject, state->images, tables.image_count);
    for (size_t at = 0; state->transfers && at < tensor_count(); at++)
        if (is_callers(at)) release(cl->ReleaseMemObject, &state->transfers[at], 1);
    for (Held *held = state->instance->kept; held < state->instance->kept + tables.kept_count; held++) {
        if (held->next != held->current) release(cl->ReleaseMemObject, &held->next, 1);
        release(cl->ReleaseMemObject, &held->current, 1);
    }
    release(cl->ReleaseMemObject, &state->pool, 1);
    release(cl->ReleaseMemObject, &state->arena, 1);
    release(cl->ReleaseMemObject, &state->status, 1);
    release(cl->ReleaseCommandQueue, &state->timed_queue, 1);
    opencl_disconnect(cl);
    pthread_mutex_destroy(&state->lock);
}

static void destroy(package_instance *instance) {
    State *state = instance->state;
    if (state->process == getpid()) release_objects(state);
    for (Bound *bound = state->variants; bound < state->variants + tables.variant_count; bound++)
        free(bound->kernels), free(bound->prepared), free(bound->sizes), free(bound->stretches), free(bound->buffers);
    free(state->programs), free(state->weights), free(state->images), free(state->transfers), free(state->events);
    free(state->host_status), free(state->pool_places);
    unmap(&state->host_weights.owned);
    free(state);
}

static sketchfuse_status lock(package_instance *instance, sketchfuse_error *error) {
    State *state = instance->state;
    if (state->process != getpid()) return fail(error, SKETCHFUSE_UNSUPPORTED, AFTER_FORK);
    pthread_mutex_lock(&state->lock);
    return SKETCHFUSE_OK;
}

static void unlock(package_instance *instance) { pthread_mutex_unlock(&((State *)instance->state)->lock); }

/* Kernels move vectors of four elements, or of 16 bytes, through pointers. The driver aligns its own memory for that,
 * but a buffer made with CL_MEM_USE_HOST_PTR may be the caller's memory itself. */
static bool is_aligned(const OpenCl *cl, Handle buffer, const sketchfuse_tensor *tensor) {
    size_t vector_bytes = tensor->element_bytes < 4 ? 16 : 4 * tensor->element_bytes;
    return query_number(cl->GetMemObjectInfo, buffer, CL_MEM_HOST_PTR) % vector_bytes == 0;
}

static sketchfuse_status copy_tensor(const OpenCl *cl, const Call *call, size_t number, Handle from, Handle to,
                                     sketchfuse_error *error) {
    size_t bytes = tensor_bytes(&call->selection, number);
    int32_t code = from != to && bytes ? cl->EnqueueCopyBuffer(cl->queue, from, to, 0, 0, bytes, 0, NULL, NULL) : 0;
    return opencl_check(cl, code, "copying", tensor_at(number)->name, error);
}

static sketchfuse_status run_on_device(State *state, const Call *call, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    size_t inputs = input_count();
    Handle aligned[tensor_count() + 1]; /* the caller's buffers, or ours in their place */
    for (size_t at = 0; at < tensor_count(); at++) {
        Handle buffer = at < inputs ? (Handle)call->inputs[at] : call->outputs[at - inputs];
        aligned[at] = buffer;
        if (!buffer || !is_callers(at)) continue;
        size_t bytes = tensor_bytes(&call->selection, at);
        if (query_handle(cl->GetMemObjectInfo, buffer, CL_MEM_CONTEXT) != cl->context ||
            query_number(cl->GetMemObjectInfo, buffer, CL_MEM_SIZE) < bytes)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                        "the buffer for '%s' must have %zu bytes, and share the model's OpenCL context",
                        tensor_at(at)->name, bytes);
        if (!is_aligned(cl, buffer, tensor_at(at))) aligned[at] = state->transfers[at];
    }
    for (size_t at = 0; at < inputs; at++) TRY(copy_tensor(cl, call, at, (Handle)call->inputs[at], aligned[at], error));
    Call staged = *call;
    staged.inputs = (const void *const *)aligned, staged.outputs = aligned + inputs;
    TRY(enqueue_run(state, cl->queue, &staged, error));
    for (size_t at = inputs; at < tensor_count(); at++)
        TRY(copy_tensor(cl, call, at, aligned[at], call->outputs[at - inputs], error));
    /* The state must not take in what follows from an index out of range. */
    if (tables.kept_count && state->must_read_status) return wait_for(state, cl->queue, error);
    return opencl_check(cl, cl->Flush(cl->queue), "running the kernels", "", error);
}

static sketchfuse_status run_from_host(State *state, Handle queue, const Call *call, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    size_t inputs = input_count();
    for (size_t at = 0; at < tables.description.input_count; at++) {
        size_t bytes = tensor_bytes(&call->selection, at);
        if (!bytes) continue;
        const void *input = call->inputs[at];
        int32_t code = cl->EnqueueWriteBuffer(queue, state->transfers[at], 0, 0, bytes, input, 0, NULL, NULL);
        TRY(opencl_check(cl, code, "uploading", tensor_at(at)->name, error));
    }
    TRY(enqueue_run(state, queue, call, error));
    for (size_t at = inputs; at < inputs + tables.description.output_count; at++) {
        size_t bytes = tensor_bytes(&call->selection, at);
        if (!bytes) continue;
        void *output = call->outputs[at - inputs];
        int32_t code = cl->EnqueueReadBuffer(queue, state->transfers[at], 0, 0, bytes, output, 0, NULL, NULL);
        TRY(opencl_check(cl, code, "downloading", tensor_at(at)->name, error));
    }
    return wait_for(state, queue, error);
}

/* Profiling can slow a queue down, and the caller's may not allow it, so timed runs have their own. */
static sketchfuse_status need_timed_queue(State *state, sketchfuse_error *error) {
    const OpenCl *cl = &state->cl;
    int32_t code = cl->Finish(cl->queue);
    if (!code && !state->timed_queue)
        state->timed_queue = cl->CreateCommandQueue(cl->context, cl->device, CL_QUEUE_PROFILING_ENABLE, &code);
    return opencl_check(cl, code, "creating a queue for profiling", "", error);
}

static void collect_times(State *state, const Call *call, size_t first, size_t last) {
    const Variant *variant = &tables.variants[call->selection.variant];
    for (size_t at = first; at < last; at++) {
        size_t reported = report_stretch_times(state, call, at);
        if (reported) {
            at += reported - 1;
            continue;
        }
        Handle event = state->events[at]; /* NULL for an empty launch */
        uint64_t start = event ? query_number(state->cl.GetEventProfilingInfo, event, CL_PROFILING_COMMAND_START) : 0;
        uint64_t end = event ? query_number(state->cl.GetEventProfilingInfo, event, CL_PROFILING_COMMAND_END) : 0;
        report_time(call, &variant->launches[at], (int64_t)(end - start));
    }
    release(state->cl.ReleaseEvent, state->events + first, last - first);
}

static sketchfuse_status run(package_instance *instance, const Call *call, sketchfuse_error *error) {
    State *state = instance->state;
    place_kept(state);
    if (call->on_device) return run_on_device(state, call, error);
    if (call->timed) TRY(need_timed_queue(state, error));
    Handle queue = call->timed ? state->timed_queue : state->cl.queue;
    sketchfuse_status status = run_from_host(state, queue, call, error);
    /* Nothing may still refer to the caller's memory. */
    if (status != SKETCHFUSE_OK) state->cl.Finish(queue);
    return status;
}

static sketchfuse_status transfer(package_instance *instance, void *buffer, void *host, size_t bytes, bool stores,
                                  sketchfuse_error *error) {
    const OpenCl *cl = &((State *)instance->state)->cl;
    int32_t code = stores ? cl->EnqueueWriteBuffer(cl->queue, buffer, 1, 0, bytes, host, 0, NULL, NULL)
                          : cl->EnqueueReadBuffer(cl->queue, buffer, 1, 0, bytes, host, 0, NULL, NULL);
    return opencl_check(cl, code, "copying the state", "", error);
}

static sketchfuse_status finish(package_instance *instance, sketchfuse_error *error) {
    State *state = instance->state;
    return wait_for(state, state->cl.queue, error);
}

static sketchfuse_status binaries(package_instance *instance, void **entries, size_t *bytes, sketchfuse_error *error) {
    State *state = instance->state;
    sketchfuse_status status = SKETCHFUSE_OK;
    for (size_t at = 0; at < tables.source_count && status == SKETCHFUSE_OK; at++)
        status = append_binary(&state->cl, &tables.sources[at], state->programs[at], entries, bytes, error);
    if (status != SKETCHFUSE_OK) free(*entries), *entries = NULL, *bytes = 0;
    return status;
}

const Backend opencl_backend = {create, destroy, lock, unlock, run, transfer, finish, binaries};
