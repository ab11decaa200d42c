/* The model's state: tensors that an instance keeps from one run to the next. docs/state.md describes them. */
#include "internal.h"

const sketchfuse_tensor *kept_tensor(size_t number) { return tensor_at(tables.description.input_count + number); }

static size_t product(const int64_t *extents, size_t first, size_t end) {
    size_t result = 1;
    for (size_t axis = first; axis < end; axis++) result *= extents[axis];
    return result;
}

size_t package_state_count(void) { return tables.kept_count; }

const sketchfuse_tensor *package_describe_state(size_t number) {
    return number < tables.kept_count ? kept_tensor(number) : NULL;
}

sketchfuse_status kept_create(package_instance *instance, sketchfuse_error *error) {
    size_t axes = 0;
    for (size_t at = 0; at < tables.kept_count; at++) axes += kept_tensor(at)->rank;
    instance->kept = calloc(1, (tables.kept_count + 1) * sizeof(Held) + axes * sizeof(int64_t));
    if (!instance->kept) return out_of_memory(error);
    int64_t *shape = (int64_t *)(instance->kept + tables.kept_count);
    for (size_t at = 0; at < tables.kept_count; shape += kept_tensor(at++)->rank) instance->kept[at].shape = shape;
    return SKETCHFUSE_OK;
}

void kept_advance(package_instance *instance, const Selection *selection) {
    const Value *extent = extents_of(selection->variant, input_count() + tables.description.output_count);
    for (size_t at = 0; at < tables.kept_count; at++) {
        Held *held = &instance->kept[at];
        for (size_t axis = 0; axis < kept_tensor(at)->rank; axis++) held->shape[axis] = selection->values[*extent++];
        *held = (Held){.current = held->next, .next = held->current, .shape = held->shape};
    }
}

/* Between the caller's order of axes and the stored one, which has the growing axis first. */
static void rearrange(size_t number, const int64_t *shape, unsigned char *callers, unsigned char *stored, bool stores) {
    const sketchfuse_tensor *tensor = kept_tensor(number);
    size_t axis = tables.kept[number].axis, outer = product(shape, 0, axis), length = shape[axis];
    size_t bytes = product(shape, axis + 1, tensor->rank) * tensor->element_bytes;
    for (size_t before = 0; before < outer; before++)
        for (size_t position = 0; position < length; position++, callers += bytes) {
            unsigned char *place = stored + (position * outer + before) * bytes;
            memcpy(stores ? place : callers, stores ? callers : place, bytes);
        }
}

static size_t bytes_of(size_t number, const int64_t *shape) {
    return product(shape, 0, kept_tensor(number)->rank) * kept_tensor(number)->element_bytes;
}

/* `staging` has room for the tensor. */
static sketchfuse_status transfer(package_instance *instance, size_t number, const int64_t *shape, void *callers,
                                  void *staging, bool stores, sketchfuse_error *error) {
    size_t bytes = bytes_of(number, shape);
    bool is_transposed = tables.kept[number].axis > 0;
    if (!bytes) return SKETCHFUSE_OK;
    if (is_transposed && stores) rearrange(number, shape, callers, staging, true);
    void *buffer = instance->kept[number].current;
    TRY(tables.backend->transfer(instance, buffer, is_transposed ? staging : callers, bytes, stores, error));
    if (is_transposed && !stores) rearrange(number, shape, callers, staging, false);
    return SKETCHFUSE_OK;
}

static bool starts_empty(size_t number) { return !bytes_of(number, kept_tensor(number)->example_shape); }

/* Of any one tensor of the state. */
static size_t largest_bytes(void) {
    size_t most = 1;
    for (size_t at = 0; at < tables.kept_count; at++)
        if (kept_tensor(at)->largest_bytes > most) most = kept_tensor(at)->largest_bytes;
    return most;
}

sketchfuse_status kept_clear(package_instance *instance, sketchfuse_error *error) {
    void *zeros = NULL;
    sketchfuse_status status = SKETCHFUSE_OK;
    for (size_t at = 0; at < tables.kept_count && status == SKETCHFUSE_OK; at++) {
        if (starts_empty(at)) continue;
        if (!zeros && !(zeros = calloc(largest_bytes(), 1))) return out_of_memory(error);
        size_t bytes = kept_tensor(at)->largest_bytes;
        status = tables.backend->transfer(instance, instance->kept[at].current, zeros, bytes, true, error);
    }
    free(zeros);
    for (size_t at = 0; at < tables.kept_count; at++)
        for (size_t axis = 0; axis < kept_tensor(at)->rank; axis++)
            instance->kept[at].shape[axis] = tables.kept[at].first_shape[axis];
    return status;
}

static sketchfuse_status shorten(package_instance *instance, int64_t keep, sketchfuse_error *error) {
    for (size_t at = 0; at < tables.kept_count; at++) {
        int axis = tables.kept[at].axis;
        const char *name = kept_tensor(at)->name;
        if (axis < 0)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT,
                        "each run replaces the state '%s', so it has no earlier positions to keep; save the state "
                        "beforehand, and set it again", name);
        long long fewest = tables.kept[at].first_shape[axis], length = instance->kept[at].shape[axis];
        if (keep < fewest || keep > length)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the state '%s' can keep %lld to %lld positions, not %lld",
                        name, fewest, length, (long long)keep);
    }
    for (size_t at = 0; at < tables.kept_count; at++) instance->kept[at].shape[tables.kept[at].axis] = keep;
    return SKETCHFUSE_OK;
}

sketchfuse_status package_reset(package_instance *instance, int64_t keep, sketchfuse_error *error) {
    TRY(acquire_instance(instance, error));
    if (keep && !tables.kept_count)
        return released(instance, fail(error, SKETCHFUSE_BAD_ARGUMENT,
                                       "this package has no state, so it has no positions to keep; see --state"));
    return released(instance, keep ? shorten(instance, keep, error) : kept_clear(instance, error));
}

static sketchfuse_status get(package_instance *instance, size_t number, int64_t *shape, void *data,
                             sketchfuse_error *error) {
    for (size_t axis = 0; axis < kept_tensor(number)->rank; axis++) {
        int64_t extent = instance->kept[number].shape[axis];
        shape[axis] = extent == OPEN_EXTENT ? kept_tensor(number)->example_shape[axis] : extent;
    }
    if (!data) return SKETCHFUSE_OK;
    void *staging = malloc(bytes_of(number, shape) + 1);
    sketchfuse_status status = staging ? transfer(instance, number, shape, data, staging, false, error)
                                       : out_of_memory(error);
    free(staging);
    return status;
}

sketchfuse_status package_get_state(package_instance *instance, size_t number, int64_t *shape, void *data,
                                    sketchfuse_error *error) {
    if (number >= tables.kept_count)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the state has %zu tensors, so there is no number %zu",
                    tables.kept_count, number);
    if (!shape && kept_tensor(number)->rank)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "no room was given for the shape of '%s'",
                    kept_tensor(number)->name);
    TRY(acquire_instance(instance, error));
    return released(instance, get(instance, number, shape, data, error));
}

/* The first tensor whose shape this variant could neither start from nor leave; their count if there is none. */
static size_t first_misfit(size_t variant, const int64_t *const *shapes) {
    const Value *first = extents_of(variant, tables.description.input_count), *extent = first;
    const InputAxis *allowed = tables.variants[variant].input_axes + (first - extents_of(variant, 0));
    /* Axes that the compiler knows to be equal have one value between them. */
    int64_t seen[tables.most_values + 1];
    for (size_t at = 0; at < tables.most_values; at++) seen[at] = OPEN_EXTENT;
    for (size_t at = 0; at < tables.kept_count; at++)
        for (size_t axis = 0; axis < kept_tensor(at)->rank; axis++, extent++, allowed++) {
            int64_t size = shapes[at][axis];
            if (size < allowed->low || size > tables.kept[at].largest_shape[axis]) return at;
            if (size > allowed->high && allowed->low == allowed->high) return at;
            if (seen[*extent] != OPEN_EXTENT && seen[*extent] != size) return at;
            seen[*extent] = size;
        }
    return tables.kept_count;
}

static sketchfuse_status check_shapes(const int64_t *const *shapes, sketchfuse_error *error) {
    size_t misfit = 0;
    for (size_t variant = 0; variant < tables.variant_count; variant++) {
        size_t found = first_misfit(variant, shapes);
        if (found > misfit) misfit = found;
    }
    if (misfit == tables.kept_count) return SKETCHFUSE_OK;
    fail(error, SKETCHFUSE_BAD_SHAPE, "the state '%s' cannot have the shape ", kept_tensor(misfit)->name);
    add_shape(shapes[misfit], kept_tensor(misfit)->rank, error);
    add_to_message(error, ": it must agree with the rest of the state, and lie between ");
    add_shape(kept_tensor(misfit)->example_shape, kept_tensor(misfit)->rank, error);
    add_to_message(error, " and ");
    add_shape(tables.kept[misfit].largest_shape, kept_tensor(misfit)->rank, error);
    return SKETCHFUSE_BAD_SHAPE;
}

static sketchfuse_status set(package_instance *instance, const int64_t *const *shapes, const void *const *data,
                             sketchfuse_error *error) {
    void *staging = malloc(largest_bytes());
    sketchfuse_status status = staging ? SKETCHFUSE_OK : out_of_memory(error);
    for (size_t at = 0; at < tables.kept_count && status == SKETCHFUSE_OK; at++) {
        status = transfer(instance, at, shapes[at], (void *)data[at], staging, true, error);
        for (size_t axis = 0; axis < kept_tensor(at)->rank; axis++) instance->kept[at].shape[axis] = shapes[at][axis];
    }
    free(staging);
    return status;
}

sketchfuse_status package_set_state(package_instance *instance, const int64_t *const *shapes, const void *const *data,
                                    sketchfuse_error *error) {
    for (size_t at = 0; at < tables.kept_count; at++)
        if (!shapes || (!shapes[at] && kept_tensor(at)->rank))
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the shape of '%s' is NULL", kept_tensor(at)->name);
    TRY(check_shapes(shapes, error));
    for (size_t at = 0; at < tables.kept_count; at++)
        if (!data || (!data[at] && bytes_of(at, shapes[at])))
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the buffer for '%s' is NULL", kept_tensor(at)->name);
    TRY(acquire_instance(instance, error));
    return released(instance, set(instance, shapes, data, error));
}
