/* Stretches: neighbouring launches that one kernel runs, from a table of their arguments.
 *
 * The compiler's codegen/opencl/stretch.cl defines the table and the kernel's parameters. Those are a few of its own,
 * the sizes, and then the buffers: that of the constants, and the others in the order in which launches name them. */
#include "opencl.h"

enum { TABLE, FIRST, END, ONE_AT_A_TIME, PROGRESS, STATUS, FAILURE, OWN_PARAMETERS };
enum { LINE_BYTES = 128, TABLE_BYTES = 48 << 10, COUNTER_BYTES = 256, MOST_LINES_OF_A_SHARE = 512 };
/* More would push out of the cache what the present step needs. */
#define MOST_PREFETCHED_BYTES (12 << 20)
#define WIDEST_PREFETCHED_GAP (64 << 10)

typedef struct {
    int32_t first_share, shares, awaited, part, first_lookup, first_argument;
    uint32_t ahead, ahead_lines;
} StretchStep;

typedef struct {
    int32_t buffer;
    uint32_t line;
    int32_t offset;
} StretchArgument;

static bool is_constant(const Argument *argument) {
    return argument->space == SPACE_WEIGHT || argument->space == SPACE_PREPARED;
}

static uint64_t constant_bytes(size_t variant, const Argument *argument) {
    if (argument->space == SPACE_WEIGHT) return tables.weights[argument->number].bytes;
    return tables.variants[variant].prepared_bytes[argument->number];
}

static Handle *constant_buffer(Setup *setup, size_t variant, const Argument *argument) {
    return (argument->space == SPACE_WEIGHT ? setup->weights : setup->variants[variant].prepared) + argument->number;
}

/* Where the constant starts in `constants`, plus one; 0 if it is not there. */
static uint64_t *constant_place(Setup *setup, size_t variant, const Argument *argument) {
    size_t before = 0;
    if (argument->space == SPACE_PREPARED) {
        before = tables.weight_count;
        for (size_t at = 0; at < variant; at++) before += tables.variants[at].prepared_count;
    }
    return &setup->constant_places[before + argument->number];
}

#define FOR_EACH_PART(launch, variant)                                     \
    for (const Launch *launch = (variant)->launches;                       \
         launch < (variant)->launches + (variant)->launch_count; launch++) \
        if (launch->part)

/* Gives other launches the constant as a buffer of its own, and uploads it if it is a weight. */
static sketchfuse_status carve_constant(Setup *setup, size_t variant, const Argument *argument,
                                        sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    Handle *buffer = constant_buffer(setup, variant, argument);
    if (*buffer) return SKETCHFUSE_OK;
    size_t region[] = {*constant_place(setup, variant, argument) - 1, constant_bytes(variant, argument)};
    int32_t code;
    *buffer = cl->CreateSubBuffer(setup->constants, 0, CL_BUFFER_CREATE_TYPE_REGION, region, &code);
    if (!code && argument->space == SPACE_WEIGHT) {
        const void *weight = setup->host_weights.start + tables.weights[argument->number].offset;
        code = cl->EnqueueWriteBuffer(cl->queue, setup->constants, 0, region[0], region[1], weight, 0, NULL, NULL);
    }
    return opencl_check(cl, code, "creating a buffer", "", error);
}

sketchfuse_status gather_constants(Setup *setup, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    const bool *usable = setup->instance->usable;
    size_t count = tables.weight_count;
    for (size_t at = 0; at < tables.variant_count; at++) count += tables.variants[at].prepared_count;
    if (!(setup->constant_places = calloc(count + 1, sizeof(uint64_t)))) return out_of_memory(error);
    uint64_t alignment = query_number(cl->GetDeviceInfo, cl->device, CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8, bytes = 0;
    if (alignment < LINE_BYTES) alignment = LINE_BYTES;
    for (size_t number = 0; number < tables.variant_count; number++) {
        const Variant *variant = &tables.variants[number];
        FOR_EACH_PART(launch, variant) FOR_EACH_ARGUMENT(argument, variant, launch) {
            if (!usable[number] || !is_constant(argument) || *constant_place(setup, number, argument)) continue;
            *constant_place(setup, number, argument) = bytes + 1;
            bytes += round_up(constant_bytes(number, argument), alignment);
        }
    }
    if (!bytes) return SKETCHFUSE_OK;
    TRY(need_buffer(cl, &setup->constants, CL_MEM_READ_WRITE, bytes, NULL, error));
    for (size_t number = 0; number < tables.variant_count; number++) {
        const Variant *variant = &tables.variants[number];
        FOR_EACH_PART(launch, variant) FOR_EACH_ARGUMENT(argument, variant, launch) {
            if (usable[number] && is_constant(argument)) TRY(carve_constant(setup, number, argument, error));
        }
    }
    return SKETCHFUSE_OK;
}

/* Which of the kernel's buffers an argument lies in. One that is new is added. */
static int32_t buffer_number(Bound *bound, const Argument *argument) {
    if (is_constant(argument)) return 0;
    size_t at = 0;
    while (at < bound->buffer_count &&
           (bound->buffers[at]->space != argument->space || bound->buffers[at]->number != argument->number))
        at++;
    if (at == bound->buffer_count) bound->buffers[bound->buffer_count++] = argument;
    return at + 1;
}

/* Has the earlier step prefetch the launch's constants, unless the launch only looks up a few rows in them. */
static void plan_prefetch(Setup *setup, size_t number, const Launch *launch, StretchStep *earlier) {
    const Variant *variant = &tables.variants[number];
    uint64_t start = UINT64_MAX, end = 0, total = 0;
    FOR_EACH_ARGUMENT(argument, variant, launch) {
        if (!is_constant(argument)) continue;
        uint64_t place = *constant_place(setup, number, argument) - 1, bytes = constant_bytes(number, argument);
        /* A constant that an earlier launch reads too lies far from the rest. Of the two, the larger is kept. */
        if (place > end + WIDEST_PREFETCHED_GAP || place + bytes + WIDEST_PREFETCHED_GAP < start) {
            if (bytes <= total) continue;
            start = end = place, total = 0;
        }
        if (place < start) start = place;
        if (place + bytes > end) end = place + bytes;
        total += bytes;
    }
    if (!total || launch->lookup_count || end - start > MOST_PREFETCHED_BYTES) return;
    earlier->ahead = start / LINE_BYTES;
    earlier->ahead_lines = least((end - start + LINE_BYTES - 1) / LINE_BYTES, earlier->shares * MOST_LINES_OF_A_SHARE);
}

static size_t table_bytes(size_t steps, size_t arguments) {
    return (steps + 1) * sizeof(StretchStep) + arguments * sizeof(StretchArgument);
}

static sketchfuse_status write_table(Setup *setup, size_t number, size_t first, const Selection *largest,
                                     sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    const Variant *variant = &tables.variants[number];
    const Launch *launches = variant->launches + first;
    Bound *bound = &setup->variants[number];
    Stretch *stretch = &bound->stretches[first];
    size_t count = 0, arguments = 0;
    while (first + count < variant->launch_count && launches[count].part &&
           table_bytes(count + 1, arguments + launches[count].argument_count) <= TABLE_BYTES)
        arguments += launches[count++].argument_count;
    size_t bytes = table_bytes(count, arguments), progress_bytes = COUNTER_BYTES + (count + 1) * sizeof(uint64_t);
    StretchStep *steps = calloc(1, bytes + progress_bytes);
    if (!steps) return out_of_memory(error);
    StretchArgument *next = (StretchArgument *)(steps + count + 1);
    int64_t units = query_number(cl->GetDeviceInfo, cl->device, CL_DEVICE_MAX_COMPUTE_UNITS);
    *stretch = (Stretch){.count = count};
    for (size_t at = 0; at < count; at++) {
        const Launch *launch = &launches[at];
        int64_t groups = largest->values[launch->counts[0]];
        steps[at].shares = groups < 1 ? 1 : least(groups, units);
        steps[at].awaited = at && launch->overlaps ? steps[at - 1].awaited : steps[at].first_share;
        steps[at].part = launch->part;
        steps[at].first_lookup = launch->first_lookup;
        steps[at].first_argument = (int32_t *)next - (int32_t *)steps;
        steps[at + 1].first_share = steps[at].first_share + steps[at].shares;
        if (at) plan_prefetch(setup, number, launch, &steps[at - 1]);
        FOR_EACH_ARGUMENT(argument, variant, launch) {
            uint32_t line = is_constant(argument) ? (*constant_place(setup, number, argument) - 1) / LINE_BYTES : 0;
            *next++ = (StretchArgument){buffer_number(bound, argument), line, (int32_t)argument->offset};
        }
        stretch->has_lookups |= launch->lookup_count > 0;
    }
    stretch->groups = least(steps[count].first_share, units);
    int32_t code, other_code;
    stretch->table = cl->CreateBuffer(cl->context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, bytes, steps, &code);
    stretch->progress = cl->CreateBuffer(cl->context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, progress_bytes,
                                         (char *)steps + bytes, &other_code);
    free(steps);
    return opencl_check(cl, code ? code : other_code, "creating a buffer", "", error);
}

/* In a timed run, even independent steps wait for one another. */
static sketchfuse_status set_range(Setup *setup, size_t number, size_t first, int32_t from, int32_t end,
                                   int32_t is_timed, sketchfuse_error *error) {
    const Launch *launch = &tables.variants[number].launches[first];
    Handle kernel = setup->variants[number].kernels[first];
    TRY(set_argument(&setup->cl, launch, kernel, FIRST, sizeof from, &from, error));
    TRY(set_argument(&setup->cl, launch, kernel, ONE_AT_A_TIME, sizeof is_timed, &is_timed, error));
    return set_argument(&setup->cl, launch, kernel, END, sizeof end, &end, error);
}

sketchfuse_status bind_stretches(Setup *setup, size_t number, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    const Variant *variant = &tables.variants[number];
    Bound *bound = &setup->variants[number];
    if (!(bound->stretches = calloc(variant->launch_count + 1, sizeof(Stretch))) ||
        !(bound->buffers = calloc(variant->argument_count + 1, sizeof *bound->buffers)))
        return out_of_memory(error);
    SELECTION(largest);
    select_largest(number, &largest);
    for (size_t at = 0; at < variant->launch_count; at += bound->stretches[at].count ? bound->stretches[at].count : 1)
        if (variant->launches[at].part) TRY(write_table(setup, number, at, &largest, error));
    for (size_t at = 0; at < variant->launch_count; at++) {
        const Launch *launch = &variant->launches[at];
        const Stretch *stretch = &bound->stretches[at];
        if (!stretch->count) continue;
        int32_t code, failure = tables.lookup_count;
        Handle kernel = bound->kernels[at] = cl->CreateKernel(setup->programs[launch->source], launch->name, &code);
        TRY(opencl_check(cl, code, "creating the kernel", launch->name, error));
        TRY(set_argument(cl, launch, kernel, TABLE, sizeof(Handle), &stretch->table, error));
        TRY(set_range(setup, number, at, 0, stretch->count, false, error));
        TRY(set_argument(cl, launch, kernel, PROGRESS, sizeof(Handle), &stretch->progress, error));
        TRY(set_argument(cl, launch, kernel, STATUS, sizeof(Handle), &setup->status, error));
        TRY(set_argument(cl, launch, kernel, FAILURE, sizeof failure, &failure, error));
        uint32_t position = OWN_PARAMETERS + variant->symbol_count;
        Handle constants = setup->constants ? setup->constants : setup->status; /* with none, any buffer will do */
        TRY(set_argument(cl, launch, kernel, position++, sizeof constants, &constants, error));
        for (size_t buffer = 0; buffer < bound->buffer_count; buffer++) {
            Handle *memory;
            TRY(locate(setup, number, bound->buffers[buffer], &memory, error));
            TRY(set_argument(cl, launch, kernel, position++, sizeof *memory, memory, error));
        }
    }
    return SKETCHFUSE_OK;
}

sketchfuse_status rebind_stretch(Setup *setup, const Call *call, size_t first, const void *const *inputs,
                                 void *const *outputs, sketchfuse_error *error) {
    const Variant *variant = &tables.variants[call->selection.variant];
    const Bound *bound = &setup->variants[call->selection.variant];
    const Launch *launch = &variant->launches[first];
    TRY(set_sizes(setup, call, first, OWN_PARAMETERS, false, error));
    uint32_t position = OWN_PARAMETERS + variant->symbol_count + 1; /* past the constants */
    for (size_t at = 0; at < bound->buffer_count; at++) {
        const Argument *argument = bound->buffers[at];
        if (argument->space == SPACE_ARENA) continue;
        const void *memory = argument->space == SPACE_INPUT ? inputs[argument->number] : outputs[argument->number];
        TRY(set_argument(&setup->cl, launch, bound->kernels[first], position + at, sizeof memory, &memory, error));
    }
    return SKETCHFUSE_OK;
}

/* NVIDIA's kernels read a clock, and stop the device if they give up. Their twins can do neither. */
static bool holds_ptx(const Launch *launch) { return strstr(tables.sources[launch->source].extensions, "sm_"); }

sketchfuse_status enqueue_stretch(Setup *setup, Handle queue, const Call *call, size_t first, sketchfuse_error *error) {
    const OpenCl *cl = &setup->cl;
    size_t number = call->selection.variant;
    const Launch *launch = &tables.variants[number].launches[first];
    const Stretch *stretch = &setup->variants[number].stretches[first];
    size_t group = launch->group_size[0], items = group * stretch->groups;
    setup->must_read_status |= stretch->has_lookups || !holds_ptx(launch);
    /* With no clock in the kernel, a timed run launches each step by itself. */
    bool is_stepped = call->timed && !holds_ptx(launch);
    sketchfuse_status status = SKETCHFUSE_OK;
    for (size_t at = 0; at < (is_stepped ? stretch->count : 1) && status == SKETCHFUSE_OK; at++) {
        if (call->timed) TRY(set_range(setup, number, first, at, is_stepped ? at + 1 : stretch->count, true, error));
        Handle kernel = setup->variants[number].kernels[first], *event = is_stepped ? &setup->events[first + at] : NULL;
        int32_t code = cl->EnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, &group, 0, NULL, event);
        if (call->timed) TRY(set_range(setup, number, first, 0, stretch->count, false, error));
        status = opencl_check(cl, code, "launching", launch->name, error);
    }
    return status;
}

size_t report_stretch_times(Setup *setup, const Call *call, size_t first) {
    const Launch *launches = &tables.variants[call->selection.variant].launches[first];
    const Stretch *stretch = &setup->variants[call->selection.variant].stretches[first];
    if (!stretch->count || !holds_ptx(launches)) return 0;
    uint64_t starts[stretch->count + 1];
    bool is_read = !setup->cl.EnqueueReadBuffer(setup->timed_queue, stretch->progress, 1, COUNTER_BYTES, sizeof starts,
                                                starts, 0, NULL, NULL);
    for (size_t at = 0; at < stretch->count; at++)
        report_time(call, &launches[at], is_read ? (int64_t)(starts[at + 1] - starts[at]) : 0);
    return stretch->count;
}

sketchfuse_status recover_stretches(Setup *setup, Handle queue, sketchfuse_error *error) {
    static const char zeros[COUNTER_BYTES];
    for (size_t number = 0; number < tables.variant_count; number++) {
        const Stretch *stretches = setup->variants[number].stretches;
        for (size_t at = 0; stretches && at < tables.variants[number].launch_count; at++)
            if (stretches[at].count)
                setup->cl.EnqueueWriteBuffer(queue, stretches[at].progress, 1, 0, sizeof zeros, zeros, 0, NULL, NULL);
    }
    return fail(error, SKETCHFUSE_OPENCL_ERROR,
                "on %s, work-groups that share a launch gave up waiting for one another; "
                "compile with --disable stretches",
                setup->cl.device_name);
}

void release_stretches(Setup *setup, size_t number) {
    Stretch *stretches = setup->variants[number].stretches;
    for (size_t at = 0; stretches && at < tables.variants[number].launch_count; at++) {
        release_handles(setup->cl.ReleaseMemObject, &stretches[at].table, 1);
        release_handles(setup->cl.ReleaseMemObject, &stretches[at].progress, 1);
    }
}
