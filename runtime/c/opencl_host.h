/* The OpenCL backend's part in a host program. opencl.c includes it, since it works on that file's State. */

static void collect_times(State *state, const Call *call, size_t first, size_t last);

/* The program has changed symbols since `rebind`, and only these launches need to know. */
static sketchfuse_status set_sizes(State *state, const Call *call, size_t first, size_t end, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    for (size_t at = first; at < end; at++) {
        const Launch *launch = &variant->launches[at];
        Handle kernel = state->variants[call->selection.variant].kernels[at];
        uint32_t position = 0;
        for (uint32_t each = 0; each < launch->argument_count; each++)
            position += variant->arguments[launch->first_argument + each].image ? 1 : 2;
        for (size_t symbol = 0; symbol < variant->symbol_count; symbol++, position++) {
            int32_t size = (int32_t)call->selection.sizes[symbol];
            if (!variant->symbols[symbol].factor)
                TRY(set_argument(&state->cl, launch, kernel, position, sizeof size, &size, error));
        }
    }
    return SKETCHFUSE_OK;
}

static sketchfuse_status launch_for(Host *host, size_t first, size_t end) {
    State *state = host->instance->state;
    if (tables.variants[host->call->selection.variant].program)
        TRY(set_sizes(state, host->call, first, end, host->error));
    sketchfuse_status status = enqueue_stage(state, host->queue, host->call, first, end, host->error);
    if (!host->call->timed) return status;
    /* A loop's next turn takes the same places for its events. */
    state->cl.Finish(host->queue);
    collect_times(state, host->call, first, end);
    return status;
}

static sketchfuse_status read_for(Host *host, const Argument *from, size_t bytes, void *to) {
    State *state = host->instance->state;
    const Call *call = host->call;
    Handle *own;
    TRY(locate(state, call->selection.variant, from, &own, host->error));
    Handle buffer = !call->on_device || from->space == SPACE_ARENA ? *own
                    : from->space == SPACE_INPUT                   ? (Handle)call->inputs[from->number]
                                                                   : call->outputs[from->number];
    int32_t code = state->cl.EnqueueReadBuffer(host->queue, buffer, 1, from->offset, bytes, to, 0, NULL, NULL);
    TRY(opencl_check(&state->cl, code, "reading a size or a condition", "", host->error));
    /* What follows from an index out of range must not steer the run. */
    return state->must_read_status ? wait_for(state, host->queue, host->error) : SKETCHFUSE_OK;
}

static sketchfuse_status enqueue_run(State *state, Handle queue, const Call *call, sketchfuse_error *error) {
    TRY(rebind(state, call, error));
    sketchfuse_status status = host_run(&(Host){state->instance, call, error, queue, launch_for, read_for, 0});
    /* An index out of range in a run that stopped is not left over to be blamed on the next. */
    if (status != SKETCHFUSE_OK && state->must_read_status) TRY(wait_for(state, queue, error));
    return status;
}
