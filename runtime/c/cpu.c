/* The CPU backend: turns a variant's launches into steps for the pool. */
#include "internal.h"

#define PAGE_BYTES 4096

/* A variant with its addresses worked out. Only those of inputs and outputs change from run to run. */
typedef struct {
    Step *steps;
    void **tensors;
    uint32_t *movable; /* the arguments that lie in an input or output */
    size_t movable_count;
    Mapping prepared;
} Bound;

/* What the backend sets up for an instance. */
typedef struct {
    sketchfuse_pool *own_pool;
    Weights weights;
    Mapping own_arena, scratch, kept;
    unsigned char *arena;
    size_t scratch_stride;
    int64_t *status; /* a word for each lookup */
    Bound variants[];
} Setup;

static size_t prepared_offset(const Variant *variant, size_t number) {
    size_t offset = 0;
    for (size_t before = 0; before < number; before++) offset += round_up(variant->prepared_bytes[before], ALIGNMENT);
    return offset;
}

static sketchfuse_status bind_variant(Setup *setup, size_t number, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[number];
    Bound *bound = &setup->variants[number];
    bound->steps = calloc(variant->launch_count + 1, sizeof(Step));
    bound->tensors = calloc(variant->argument_count + 1, sizeof(void *));
    bound->movable = calloc(variant->argument_count + 1, sizeof(uint32_t));
    bound->prepared = map_memory(prepared_offset(variant, variant->prepared_count));
    if (!bound->steps || !bound->tensors || !bound->movable || !bound->prepared.start) return out_of_memory(error);
    for (uint32_t at = 0; at < variant->argument_count; at++) {
        const Argument *argument = &variant->arguments[at];
        const unsigned char *start = setup->arena;
        if (argument->space == SPACE_WEIGHT)
            start = setup->weights.start + tables.weights[argument->number].offset;
        else if (argument->space == SPACE_PREPARED)
            start = bound->prepared.start + prepared_offset(variant, argument->number);
        else if (argument->space != SPACE_ARENA)
            bound->movable[bound->movable_count++] = at;
        bound->tensors[at] = (void *)((uintptr_t)start + argument->offset);
    }
    for (size_t at = 0; at < variant->launch_count; at++) {
        const Launch *launch = &variant->launches[at];
        bound->steps[at] = (Step){.launch = launch,
                                  .tensors = bound->tensors + launch->first_argument,
                                  .status = setup->status + launch->first_lookup};
    }
    return SKETCHFUSE_OK;
}

/* Runs some of the variant's launches. The caller holds the pool. */
static sketchfuse_status run_stage(package_instance *instance, const Call *call, size_t first, size_t end,
                                   sketchfuse_error *error) {
    Setup *setup = instance->setup;
    Step *steps = setup->variants[call->selection.variant].steps + first;
    size_t count = end - first;
    pool_settle(instance->pool);
    for (Step *step = steps; step < steps + count; step++) {
        int64_t tasks = task_count(&call->selection, step->launch);
        /* Storing only what changed leaves the steps in the workers' caches. */
        if (step->tasks != tasks) step->tasks = tasks;
        for (uint32_t at = 0; at < step->launch->lookup_count; at++) step->status[at] = 0;
        if (call->timed) step->started_at = step->finished_at = 0;
    }
    pool_run(instance->pool, &(Job){steps, count, call->selection.sizes, setup->scratch.start, setup->scratch_stride,
                                    call->timed});
    for (Step *step = steps; step < steps + count; step++) {
        for (uint32_t at = 0; at < step->launch->lookup_count; at++)
            if (step->status[at]) return bad_index(step->launch->first_lookup + at, step->status[at], error);
        if (call->timed) report_time(call, step->launch, step->finished_at - step->started_at);
    }
    return SKETCHFUSE_OK;
}

static sketchfuse_status check_options(const sketchfuse_options *options, sketchfuse_error *error) {
    size_t needed = tables.description.workspace_bytes;
    if (options->device || options->queue)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                    "this package runs on the CPU and takes no device; compile it with --target opencl for one");
    if (options->workspace && ((uintptr_t)options->workspace % ALIGNMENT || options->workspace_bytes < needed))
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the workspace must have %zu bytes and be aligned to %d", needed,
                    ALIGNMENT);
    if (options->pool && !pool_threads(options->pool))
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "to share threads, compile both packages with one release");
    if (options->pool && options->threads && options->threads != pool_threads(options->pool))
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the shared pool has %d threads, not %d",
                    pool_threads(options->pool), options->threads);
    return SKETCHFUSE_OK;
}

static sketchfuse_status allocate_kept(package_instance *instance, Mapping *memory, sketchfuse_error *error) {
    /* A tensor that runs replace needs two buffers, and one that they append to needs one. */
    size_t bytes = 0;
    for (size_t at = 0; at < tables.kept_count; at++)
        bytes += round_up(kept_tensor(at)->largest_bytes, ALIGNMENT) * (tables.kept[at].axis < 0 ? 2 : 1);
    unsigned char *free_from = (*memory = map_memory(bytes)).start;
    if (!free_from) return out_of_memory(error);
    for (size_t at = 0; at < tables.kept_count; at++) {
        size_t room = round_up(kept_tensor(at)->largest_bytes, ALIGNMENT);
        instance->kept[at].current = free_from;
        if (tables.kept[at].axis < 0) free_from += room;
        instance->kept[at].next = free_from;
        free_from += room;
    }
    return SKETCHFUSE_OK;
}

static sketchfuse_status create(package_instance *instance, const sketchfuse_options *options,
                                sketchfuse_error *error) {
    TRY(check_options(options, error));
    Setup *setup = instance->setup = calloc(1, sizeof(Setup) + tables.variant_count * sizeof(Bound));
    if (!setup) return out_of_memory(error);
    if (!options->pool) TRY(pool_create(options->threads, &setup->own_pool, error));
    instance->pool = options->pool ? options->pool : setup->own_pool;
    instance->threads = pool_threads(instance->pool);
    TRY(weights_open(options, instance->pool, &setup->weights, error));

    if (!options->workspace) setup->own_arena = map_memory(tables.description.workspace_bytes);
    setup->arena = options->workspace ? options->workspace : setup->own_arena.start;
    /* A page between threads keeps one's prefetches out of the next one's scratch. */
    setup->scratch_stride = round_up(tables.scratch_bytes, PAGE_BYTES) + PAGE_BYTES;
    setup->scratch = map_memory(setup->scratch_stride * instance->threads);
    setup->status = calloc(tables.lookup_count + 1, sizeof *setup->status);
    if (!setup->arena || !setup->scratch.start || !setup->status) return out_of_memory(error);
    if (tables.kept_count) TRY(allocate_kept(instance, &setup->kept, error));

    SELECTION(selection);
    for (size_t number = 0; number < tables.variant_count; number++) {
        if (!instance->usable[number]) continue;
        TRY(bind_variant(setup, number, error));
        select_largest(number, &selection);
        pool_acquire(instance->pool);
        size_t end = tables.variants[number].prepare_count;
        sketchfuse_status status = run_stage(instance, &(Call){.selection = selection}, 0, end, error);
        pool_release(instance->pool);
        TRY(status);
    }
    return SKETCHFUSE_OK;
}

static void destroy(package_instance *instance) {
    Setup *setup = instance->setup;
    if (instance->pool && !setup->own_pool) {
        pool_acquire(instance->pool); /* settles it: its workers outlive our steps */
        pool_release(instance->pool);
    }
    pool_destroy(setup->own_pool);
    for (Bound *bound = setup->variants; bound < setup->variants + tables.variant_count; bound++) {
        free(bound->steps);
        free(bound->tensors);
        free(bound->movable);
        unmap(&bound->prepared);
    }
    unmap(&setup->weights.owned);
    unmap(&setup->own_arena);
    unmap(&setup->scratch);
    unmap(&setup->kept);
    free(setup->status);
    free(setup);
}

static sketchfuse_status launch_for(Host *host, size_t first, size_t end) {
    return run_stage(host->instance, host->call, first, end, host->error);
}

static sketchfuse_status read_for(Host *host, const Argument *from, size_t bytes, void *to) {
    const unsigned char *start = from->space == SPACE_INPUT    ? host->call->inputs[from->number]
                                 : from->space == SPACE_OUTPUT ? host->call->outputs[from->number]
                                                               : ((Setup *)host->instance->setup)->arena;
    memcpy(to, start + from->offset, bytes);
    return SKETCHFUSE_OK;
}

static sketchfuse_status run(package_instance *instance, const Call *call, sketchfuse_error *error) {
    Bound *bound = &((Setup *)instance->setup)->variants[call->selection.variant];
    for (size_t at = 0; at < bound->movable_count; at++) {
        const Argument *argument = &tables.variants[call->selection.variant].arguments[bound->movable[at]];
        const void *start =
            argument->space == SPACE_INPUT ? call->inputs[argument->number] : call->outputs[argument->number];
        bound->tensors[bound->movable[at]] = (void *)((uintptr_t)start + argument->offset);
    }
    return host_run(&(Host){instance, call, error, .launch = launch_for, .read = read_for});
}

static sketchfuse_status acquire(package_instance *instance, sketchfuse_error *error) {
    (void)error;
    pool_acquire(instance->pool);
    return SKETCHFUSE_OK;
}

static void release(package_instance *instance) { pool_release(instance->pool); }

static sketchfuse_status transfer(package_instance *instance, void *buffer, void *host, size_t bytes, bool stores,
                                  sketchfuse_error *error) {
    (void)instance, (void)error;
    memcpy(stores ? buffer : host, stores ? host : buffer, bytes);
    return SKETCHFUSE_OK;
}

const Backend cpu_backend = {create, destroy, acquire, release, run, transfer, NULL, NULL};
