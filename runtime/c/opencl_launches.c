/* Binds launches to their memory, and enqueues them. Each has a kernel object of its own, so that a run sets only the
 * arguments that have changed. */
#include "opencl.h"

void release_handles(int32_t (*function)(Handle), Handle *objects, size_t count) {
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

static const void *host_weight(const Setup *setup, size_t number) {
    return setup->host_weights.start + tables.weights[number].offset;
}

static sketchfuse_status need_image(Setup *setup, size_t number, sketchfuse_error *error) {
    if (setup->images[number]) return SKETCHFUSE_OK;
    const Image *image = &tables.images[number];
    ImageFormat format = {CL_RGBA, image->half ? CL_HALF_FLOAT : CL_FLOAT};
    ImageDescriptor shape = {
        .type = CL_MEM_OBJECT_IMAGE2D_ARRAY, .width = image->width, .height = image->height, .array_size = 1};
    void *content = image->space == SPACE_WEIGHT ? (void *)host_weight(setup, image->number) : NULL;
    uint64_t flags = content ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
    int32_t code;
    setup->images[number] = setup->cl.CreateImage(setup->cl.context, flags, &format, &shape, content, &code);
    return opencl_check(&setup->cl, code, "creating an image", "", error);
}

sketchfuse_status locate(Setup *setup, size_t variant, const Argument *argument, Handle **memory,
                         sketchfuse_error *error) {
    size_t number = argument->number;
    if (argument->image) {
        *memory = &setup->images[argument->image - 1];
        return need_image(setup, argument->image - 1, error);
    }
    switch (argument->space) {
    case SPACE_WEIGHT:
        return need_buffer(&setup->cl, *memory = &setup->weights[number], CL_MEM_READ_ONLY,
                           tables.weights[number].bytes, host_weight(setup, number), error);
    case SPACE_PREPARED:
        return need_buffer(&setup->cl, *memory = &setup->variants[variant].prepared[number], CL_MEM_READ_WRITE,
                           tables.variants[variant].prepared_bytes[number], NULL, error);
    case SPACE_ARENA:
        return need_buffer(&setup->cl, *memory = &setup->arena, CL_MEM_READ_WRITE, tables.description.workspace_bytes,
                           NULL, error);
    case SPACE_OUTPUT: number += input_count(); break;
    case SPACE_INPUT: break;
    }
    *memory = &setup->transfers[number];
    return SKETCHFUSE_OK;
}

sketchfuse_status set_argument(const OpenCl *cl, const Launch *launch, Handle kernel, uint32_t position, size_t bytes,
                               const void *value, sketchfuse_error *error) {
    return opencl_check(cl, cl->SetKernelArg(kernel, position, bytes, value), "setting an argument of", launch->name,
                        error);
}

static sketchfuse_status bind_launch(Setup *setup, size_t number, size_t at, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    const Variant *variant = &tables.variants[number];
    const Launch *launch = &variant->launches[at];
    int32_t code;
    Handle kernel = cl->CreateKernel(setup->programs[launch->source], launch->name, &code);
    setup->variants[number].kernels[at] = kernel;
    TRY(opencl_check(cl, code, "creating the kernel", launch->name, error));
    uint32_t position = 0;
    FOR_EACH_ARGUMENT(argument, variant, launch) {
        Handle *memory;
        int32_t offset = (int32_t)argument->offset;
        TRY(locate(setup, number, argument, &memory, error));
        TRY(set_argument(cl, launch, kernel, position++, sizeof *memory, memory, error));
        if (!argument->image) TRY(set_argument(cl, launch, kernel, position++, sizeof offset, &offset, error));
    }
    position += variant->symbol_count;
    TRY(set_argument(cl, launch, kernel, position, sizeof(Handle), &setup->status, error));
    return set_argument(cl, launch, kernel, position + 1, sizeof launch->first_lookup, &launch->first_lookup, error);
}

/* An image is one parameter, and any other tensor is a buffer and an offset. */
static uint32_t parameter_count(const Argument *argument) { return argument->image ? 1 : 2; }

sketchfuse_status set_sizes(Setup *setup, const Call *call, size_t at, uint32_t position, bool only_computed,
                            sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    Handle kernel = setup->variants[call->selection.variant].kernels[at];
    for (size_t symbol = 0; symbol < variant->symbol_count; symbol++, position++) {
        if (only_computed && variant->symbols[symbol].factor) continue;
        int32_t size = (int32_t)call->selection.sizes[symbol];
        TRY(set_argument(&setup->cl, &variant->launches[at], kernel, position, sizeof size, &size, error));
    }
    return SKETCHFUSE_OK;
}

/* Sets the arguments that can differ between runs, when they do: sizes, and the caller's own buffers. */
static sketchfuse_status rebind(Setup *setup, const Call *call, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    Bound *bound = &setup->variants[call->selection.variant];
    size_t size_bytes = variant->symbol_count * sizeof(int64_t);
    bool new_sizes = memcmp(bound->sizes, call->selection.sizes, size_bytes);
    bool new_buffers = call->on_device || !bound->uses_transfers;
    if (!new_sizes && !new_buffers) return SKETCHFUSE_OK;
    memset(bound->sizes, -1, size_bytes); /* in case this fails half-way */
    bound->uses_transfers = false;
    const void *const *inputs = call->on_device ? call->inputs : (const void *const *)setup->transfers;
    void *const *outputs = call->on_device ? call->outputs : setup->transfers + input_count();
    for (size_t at = 0; at < variant->launch_count; at++) {
        const Launch *launch = &variant->launches[at];
        if (bound->stretches[at].count) TRY(rebind_stretch(setup, call, at, inputs, outputs, error));
        if (launch->part) continue;
        uint32_t position = 0;
        FOR_EACH_ARGUMENT(argument, variant, launch) {
            if (new_buffers && (argument->space == SPACE_INPUT || argument->space == SPACE_OUTPUT)) {
                size_t number = argument->number;
                const void *memory = argument->space == SPACE_INPUT ? inputs[number] : outputs[number];
                TRY(set_argument(&setup->cl, launch, bound->kernels[at], position, sizeof memory, &memory, error));
            }
            position += parameter_count(argument);
        }
        if (new_sizes) TRY(set_sizes(setup, call, at, position, false, error));
    }
    memcpy(bound->sizes, call->selection.sizes, size_bytes);
    bound->uses_transfers = !call->on_device;
    return SKETCHFUSE_OK;
}

static sketchfuse_status enqueue_stage(Setup *setup, Handle queue, const Call *call, size_t first, size_t end,
                                       sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    for (size_t at = first; at < end; at++) {
        const Launch *launch = &variant->launches[at];
        if (setup->variants[call->selection.variant].stretches[at].count)
            TRY(enqueue_stretch(setup, queue, call, at, error));
        if (launch->part) continue;
        size_t items[3], group[3];
        bool is_empty = false;
        for (uint32_t axis = 0; axis < launch->rank; axis++) {
            int64_t groups = call->selection.values[launch->counts[axis]];
            items[axis] = groups * (group[axis] = launch->group_size[axis]);
            is_empty |= groups <= 0;
        }
        if (is_empty) continue;
        setup->must_read_status |= launch->lookup_count > 0;
        Handle kernel = setup->variants[call->selection.variant].kernels[at];
        Handle *event = call->timed ? &setup->events[at] : NULL;
        int32_t code = setup->cl.EnqueueNDRangeKernel(queue, kernel, launch->rank, NULL, items, group, 0, NULL, event);
        TRY(opencl_check(&setup->cl, code, "launching", launch->name, error));
    }
    return SKETCHFUSE_OK;
}

static sketchfuse_status clear_status(Setup *setup, Handle queue, sketchfuse_error *error) {
    const void *zeros = memset(setup->host_status, 0, status_bytes());
    int32_t code = setup->cl.EnqueueWriteBuffer(queue, setup->status, 1, 0, status_bytes(), zeros, 0, NULL, NULL);
    return opencl_check(&setup->cl, code, "running the kernels", "", error);
}

sketchfuse_status wait_for(Setup *setup, Handle queue, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    /* The queue is in order, so a blocking read waits for all of it too. */
    int32_t code = setup->must_read_status ? cl->EnqueueReadBuffer(queue, setup->status, 1, 0, status_bytes(),
                                                                   setup->host_status, 0, NULL, NULL)
                                           : cl->Finish(queue);
    setup->must_read_status = false;
    TRY(opencl_check(cl, code, "running the kernels", "", error));
    if (setup->host_status[tables.lookup_count]) { /* a stretch has given up */
        TRY(clear_status(setup, queue, error));
        return recover_stretches(setup, queue, error);
    }
    for (size_t at = 0; at < tables.lookup_count; at++) {
        int32_t status = setup->host_status[at];
        if (!status) continue;
        TRY(clear_status(setup, queue, error));
        return bad_index(at, status, error);
    }
    return SKETCHFUSE_OK;
}

static void collect_times(Setup *setup, const Call *call, size_t first, size_t end) {
    const Variant *variant = &tables.variants[call->selection.variant];
    for (size_t at = first; at < end; at++) {
        size_t reported = report_stretch_times(setup, call, at);
        if (reported) {
            at += reported - 1;
            continue;
        }
        Handle event = setup->events[at]; /* NULL for an empty launch */
        uint64_t start = event ? query_number(setup->cl.GetEventProfilingInfo, event, CL_PROFILING_COMMAND_START) : 0;
        uint64_t stop = event ? query_number(setup->cl.GetEventProfilingInfo, event, CL_PROFILING_COMMAND_END) : 0;
        report_time(call, &variant->launches[at], (int64_t)(stop - start));
    }
    release_handles(setup->cl.ReleaseEvent, setup->events + first, end - first);
}

static sketchfuse_status launch_for(Host *host, size_t first, size_t end) {
    Setup *setup = host->instance->setup;
    const Variant *variant = &tables.variants[host->call->selection.variant];
    /* A host program may have changed symbols since `rebind`, and only these launches need to know. */
    for (size_t at = first; variant->program && at < end; at++) {
        uint32_t position = 0;
        FOR_EACH_ARGUMENT(argument, variant, &variant->launches[at]) position += parameter_count(argument);
        TRY(set_sizes(setup, host->call, at, position, true, host->error));
    }
    sketchfuse_status status = enqueue_stage(setup, host->queue, host->call, first, end, host->error);
    if (!host->call->timed) return status;
    /* A loop's next turn takes the same places for its events. */
    setup->cl.Finish(host->queue);
    collect_times(setup, host->call, first, end);
    return status;
}

static sketchfuse_status read_for(Host *host, const Argument *from, size_t bytes, void *to) {
    Setup *setup = host->instance->setup;
    const Call *call = host->call;
    Handle *own;
    TRY(locate(setup, call->selection.variant, from, &own, host->error));
    Handle buffer = !call->on_device || from->space == SPACE_ARENA ? *own
                    : from->space == SPACE_INPUT                   ? (Handle)call->inputs[from->number]
                                                                   : call->outputs[from->number];
    int32_t code = setup->cl.EnqueueReadBuffer(host->queue, buffer, 1, from->offset, bytes, to, 0, NULL, NULL);
    TRY(opencl_check(&setup->cl, code, "reading a size or a condition", "", host->error));
    /* What follows from an index out of range must not steer the run. */
    return setup->must_read_status ? wait_for(setup, host->queue, host->error) : SKETCHFUSE_OK;
}

sketchfuse_status enqueue_run(Setup *setup, Handle queue, const Call *call, sketchfuse_error *error) {
    TRY(rebind(setup, call, error));
    Host host = {setup->instance, call, error, .queue = queue, .launch = launch_for, .read = read_for};
    sketchfuse_status status = host_run(&host);
    /* An index out of range in a run that stopped is not left over to be blamed on the next. */
    if (status != SKETCHFUSE_OK && setup->must_read_status) TRY(wait_for(setup, queue, error));
    return status;
}

sketchfuse_status load_variant(Setup *setup, size_t number, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[number];
    Bound *bound = &setup->variants[number];
    memset(bound->sizes, -1, variant->symbol_count * sizeof(int64_t));
    for (size_t at = 0; at < variant->launch_count; at++)
        if (!variant->launches[at].part) TRY(bind_launch(setup, number, at, error));
    TRY(bind_stretches(setup, number, error));

    SELECTION(selection);
    select_largest(number, &selection);
    Call call = {.selection = selection};
    TRY(rebind(setup, &call, error));
    for (size_t at = 0; at < variant->launch_count; at++)
        if (bound->kernels[at]) TRY(check_kernel(&setup->cl, &variant->launches[at], bound->kernels[at], error));
    TRY(clear_status(setup, setup->cl.queue, error)); /* the checks may have run kernels on undefined inputs */
    TRY(enqueue_stage(setup, setup->cl.queue, &call, 0, variant->prepare_count, error));
    /* What the prepare stage wrote as a buffer, later kernels may read as an image. */
    for (size_t at = 0; at < tables.image_count; at++) {
        const Image *image = &tables.images[at];
        if (image->space != SPACE_PREPARED || image->variant != number || !bound->prepared[image->number]) continue;
        size_t origin[3] = {0}, region[3] = {image->width, image->height, 1};
        int32_t code = setup->cl.EnqueueCopyBufferToImage(setup->cl.queue, bound->prepared[image->number],
                                                          setup->images[at], 0, origin, region, 0, NULL, NULL);
        TRY(opencl_check(&setup->cl, code, "filling an image", "", error));
    }
    return wait_for(setup, setup->cl.queue, error);
}
