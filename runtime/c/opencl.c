/* The OpenCL backend: creates and destroys an instance, and moves a run's tensors to and from the device. */
#include "opencl.h"

static size_t tensor_count(void) { return input_count() + output_count(); }

static Handle *handles(size_t count) { return calloc(count + 1, sizeof(Handle)); }

static size_t most_launches(void) {
    size_t most = 0;
    for (size_t at = 0; at < tables.variant_count; at++)
        if (tables.variants[at].launch_count > most) most = tables.variants[at].launch_count;
    return most;
}

/* The state's buffers stand among the transfers, so that kernels stay bound to them. */
static void place_kept(Setup *setup) {
    for (size_t at = 0; at < tables.kept_count; at++) {
        const Held *held = &setup->instance->kept[at];
        Handle *input = &setup->transfers[tables.description.input_count + at];
        if (*input == held->current) continue;
        *input = held->current;
        setup->transfers[input_count() + tables.description.output_count + at] = held->next;
        for (size_t variant = 0; variant < tables.variant_count; variant++)
            setup->variants[variant].uses_transfers = false;
    }
}

static sketchfuse_status allocate_transfers(Setup *setup, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    for (size_t at = 0; at < tensor_count(); at++)
        if (is_callers(at))
            TRY(need_buffer(cl, &setup->transfers[at], CL_MEM_READ_WRITE, tensor_at(at)->largest_bytes, NULL, error));
    for (size_t at = 0; at < tables.kept_count; at++) {
        Held *held = &setup->instance->kept[at];
        TRY(need_buffer(cl, &held->current, CL_MEM_READ_WRITE, kept_tensor(at)->largest_bytes, NULL, error));
        if (tables.kept[at].axis >= 0) held->next = held->current;
        TRY(need_buffer(cl, &held->next, CL_MEM_READ_WRITE, kept_tensor(at)->largest_bytes, NULL, error));
    }
    place_kept(setup);
    return SKETCHFUSE_OK;
}

static sketchfuse_status create(package_instance *instance, const sketchfuse_options *options,
                                sketchfuse_error *error) {
    if (options->threads || options->pool || options->workspace || options->copy_weights)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                    "this package runs on OpenCL, so threads, a pool, a workspace and copy_weights do not apply");
    if (options->queue && options->device)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "give either a device or a queue to share, not both");
    Setup *setup = instance->setup = calloc(1, sizeof(Setup) + tables.variant_count * sizeof(Bound));
    if (!setup) return out_of_memory(error);
    OpenCl *cl = &setup->cl;
    pthread_mutex_init(&setup->lock, NULL);
    setup->process = getpid();
    setup->instance = instance;
    if (!(setup->programs = handles(tables.source_count)) || !(setup->weights = handles(tables.weight_count)) ||
        !(setup->images = handles(tables.image_count)) || !(setup->transfers = handles(tensor_count())) ||
        !(setup->events = handles(most_launches())) || !(setup->host_status = malloc(status_bytes())))
        return out_of_memory(error);

    TRY(weights_open(options, NULL, &setup->host_weights, error));
    TRY(opencl_connect(cl, options, error));
    instance->device = cl->device_name;
    instance->queue = cl->queue;
    TRY(check_limits(cl, error));
    for (size_t at = 0; at < tables.source_count; at++)
        TRY(build_program(cl, &tables.sources[at], options, &setup->programs[at], error));
    TRY(need_buffer(cl, &setup->status, CL_MEM_READ_WRITE, status_bytes(), NULL, error));
    TRY(allocate_transfers(setup, error));
    for (size_t at = 0; at < tables.variant_count; at++) {
        const Variant *variant = &tables.variants[at];
        Bound *bound = &setup->variants[at];
        *bound = (Bound){.kernels = handles(variant->launch_count), .prepared = handles(variant->prepared_count),
                         .sizes = calloc(variant->symbol_count + 1, sizeof(int64_t)), .uses_transfers = true};
        if (!bound->kernels || !bound->prepared || !bound->sizes) return out_of_memory(error);
    }
    TRY(gather_constants(setup, error));
    for (size_t at = 0; at < tables.variant_count; at++)
        if (instance->usable[at]) TRY(load_variant(setup, at, error));
    unmap(&setup->host_weights.owned);
    return SKETCHFUSE_OK;
}

static void release_objects(Setup *setup) {
    OpenCl *cl = &setup->cl;
    if (cl->queue) cl->Finish(cl->queue);
    for (size_t at = 0; at < tables.variant_count; at++) {
        release_handles(cl->ReleaseKernel, setup->variants[at].kernels, tables.variants[at].launch_count);
        release_handles(cl->ReleaseMemObject, setup->variants[at].prepared, tables.variants[at].prepared_count);
        release_stretches(setup, at);
    }
    release_handles(cl->ReleaseProgram, setup->programs, tables.source_count);
    release_handles(cl->ReleaseMemObject, setup->weights, tables.weight_count);
    release_handles(cl->ReleaseMemObject, setup->images, tables.image_count);
    for (size_t at = 0; setup->transfers && at < tensor_count(); at++)
        if (is_callers(at)) release_handles(cl->ReleaseMemObject, &setup->transfers[at], 1);
    for (Held *held = setup->instance->kept; held < setup->instance->kept + tables.kept_count; held++) {
        if (held->next != held->current) release_handles(cl->ReleaseMemObject, &held->next, 1);
        release_handles(cl->ReleaseMemObject, &held->current, 1);
    }
    release_handles(cl->ReleaseMemObject, &setup->constants, 1);
    release_handles(cl->ReleaseMemObject, &setup->arena, 1);
    release_handles(cl->ReleaseMemObject, &setup->status, 1);
    release_handles(cl->ReleaseCommandQueue, &setup->timed_queue, 1);
    opencl_disconnect(cl);
    pthread_mutex_destroy(&setup->lock);
}

static void destroy(package_instance *instance) {
    Setup *setup = instance->setup;
    if (setup->process == getpid()) release_objects(setup);
    for (Bound *bound = setup->variants; bound < setup->variants + tables.variant_count; bound++)
        free(bound->kernels), free(bound->prepared), free(bound->sizes), free(bound->stretches), free(bound->buffers);
    free(setup->programs), free(setup->weights), free(setup->images), free(setup->transfers), free(setup->events);
    free(setup->host_status), free(setup->constant_places);
    unmap(&setup->host_weights.owned);
    free(setup);
}

static sketchfuse_status acquire(package_instance *instance, sketchfuse_error *error) {
    Setup *setup = instance->setup;
    if (setup->process != getpid()) return fail(error, SKETCHFUSE_UNSUPPORTED, AFTER_FORK);
    pthread_mutex_lock(&setup->lock);
    return SKETCHFUSE_OK;
}

static void release(package_instance *instance) { pthread_mutex_unlock(&((Setup *)instance->setup)->lock); }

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

static sketchfuse_status run_on_device(Setup *setup, const Call *call, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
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
        if (!is_aligned(cl, buffer, tensor_at(at))) aligned[at] = setup->transfers[at];
    }
    for (size_t at = 0; at < inputs; at++) TRY(copy_tensor(cl, call, at, (Handle)call->inputs[at], aligned[at], error));
    Call staged = *call;
    staged.inputs = (const void *const *)aligned, staged.outputs = aligned + inputs;
    TRY(enqueue_run(setup, cl->queue, &staged, error));
    for (size_t at = inputs; at < tensor_count(); at++)
        TRY(copy_tensor(cl, call, at, aligned[at], call->outputs[at - inputs], error));
    /* The state must not take in what follows from an index out of range. */
    if (tables.kept_count && setup->must_read_status) return wait_for(setup, cl->queue, error);
    return opencl_check(cl, cl->Flush(cl->queue), "running the kernels", "", error);
}

static sketchfuse_status run_from_host(Setup *setup, Handle queue, const Call *call, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    size_t inputs = input_count();
    for (size_t at = 0; at < tables.description.input_count; at++) {
        size_t bytes = tensor_bytes(&call->selection, at);
        if (!bytes) continue;
        const void *input = call->inputs[at];
        int32_t code = cl->EnqueueWriteBuffer(queue, setup->transfers[at], 0, 0, bytes, input, 0, NULL, NULL);
        TRY(opencl_check(cl, code, "uploading", tensor_at(at)->name, error));
    }
    TRY(enqueue_run(setup, queue, call, error));
    for (size_t at = inputs; at < inputs + tables.description.output_count; at++) {
        size_t bytes = tensor_bytes(&call->selection, at);
        if (!bytes) continue;
        void *output = call->outputs[at - inputs];
        int32_t code = cl->EnqueueReadBuffer(queue, setup->transfers[at], 0, 0, bytes, output, 0, NULL, NULL);
        TRY(opencl_check(cl, code, "downloading", tensor_at(at)->name, error));
    }
    return wait_for(setup, queue, error);
}

/* Profiling can slow a queue down, and the caller's may not allow it, so timed runs have their own. */
static sketchfuse_status need_timed_queue(Setup *setup, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    int32_t code = cl->Finish(cl->queue);
    if (!code && !setup->timed_queue)
        setup->timed_queue = cl->CreateCommandQueue(cl->context, cl->device, CL_QUEUE_PROFILING_ENABLE, &code);
    return opencl_check(cl, code, "creating a queue for profiling", "", error);
}

static sketchfuse_status run(package_instance *instance, const Call *call, sketchfuse_error *error) {
    Setup *setup = instance->setup;
    place_kept(setup);
    if (call->on_device) return run_on_device(setup, call, error);
    if (call->timed) TRY(need_timed_queue(setup, error));
    Handle queue = call->timed ? setup->timed_queue : setup->cl.queue;
    sketchfuse_status status = run_from_host(setup, queue, call, error);
    /* Nothing may still refer to the caller's memory. */
    if (status != SKETCHFUSE_OK) setup->cl.Finish(queue);
    return status;
}

static sketchfuse_status transfer(package_instance *instance, void *buffer, void *host, size_t bytes, bool stores,
                                  sketchfuse_error *error) {
    const OpenCl *cl = &((Setup *)instance->setup)->cl;
    int32_t code = stores ? cl->EnqueueWriteBuffer(cl->queue, buffer, 1, 0, bytes, host, 0, NULL, NULL)
                          : cl->EnqueueReadBuffer(cl->queue, buffer, 1, 0, bytes, host, 0, NULL, NULL);
    return opencl_check(cl, code, "copying the state", "", error);
}

static sketchfuse_status finish(package_instance *instance, sketchfuse_error *error) {
    Setup *setup = instance->setup;
    return wait_for(setup, setup->cl.queue, error);
}

static sketchfuse_status binaries(package_instance *instance, void **entries, size_t *bytes, sketchfuse_error *error) {
    Setup *setup = instance->setup;
    sketchfuse_status status = SKETCHFUSE_OK;
    for (size_t at = 0; at < tables.source_count && status == SKETCHFUSE_OK; at++)
        status = append_binary(&setup->cl, &tables.sources[at], setup->programs[at], entries, bytes, error);
    if (status != SKETCHFUSE_OK) free(*entries), *entries = NULL, *bytes = 0;
    return status;
}

const Backend opencl_backend = {create, destroy, acquire, release, run, transfer, finish, binaries};
