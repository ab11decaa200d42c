/* Chooses the variant for a call's shapes, or explains why there is none. */
#include "internal.h"

const sketchfuse_tensor *tensor_at(size_t number) {
    const sketchfuse_description *model = &tables.description;
    return number < input_count() ? &model->inputs[number] : &model->outputs[number - input_count()];
}

bool is_callers(size_t number) {
    return number < input_count() ? number < tables.description.input_count
                                  : number - input_count() < tables.description.output_count;
}

const Value *extents_of(size_t variant, size_t number) {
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

void select_largest(size_t number, Selection *selection) {
    const Variant *variant = &tables.variants[selection->variant = number];
    for (size_t at = 0; at < variant->symbol_count; at++) selection->sizes[at] = variant->symbols[at].high;
    variant->evaluate(selection->sizes, selection->values);
}

static bool is_open(const int64_t *const *shapes, size_t input, size_t axis) {
    return !is_callers(input) && shapes[input][axis] == OPEN_EXTENT;
}

static bool takes_shapes(size_t number, const int64_t *const *shapes, Selection *selection) {
    const Variant *variant = &tables.variants[selection->variant = number];
    for (size_t at = 0; at < variant->symbol_count; at++) {
        const Symbol *symbol = &variant->symbols[at];
        int64_t size = symbol->low;
        if (symbol->factor && !is_open(shapes, symbol->input, symbol->axis)) {
            if (shapes[symbol->input][symbol->axis] < 0) return false;
            size = floor_divide(shapes[symbol->input][symbol->axis] - symbol->constant, symbol->factor);
        }
        if (size < symbol->low || size > symbol->high) return false;
        selection->sizes[at] = size;
    }
    variant->evaluate(selection->sizes, selection->values);
    const Value *extent = variant->extents;
    for (size_t input = 0; input < input_count(); input++)
        for (size_t axis = 0; axis < tensor_at(input)->rank; axis++, extent++)
            if (shapes[input][axis] != selection->values[*extent] && !is_open(shapes, input, axis)) return false;
    return true;
}

/* An axis of an input. `number` counts through those of all inputs. Past the last, `input` is their count. */
typedef struct {
    size_t input, axis, number;
} Axis;

static bool exists(Axis at) { return at.input < input_count(); }

static Axis skip_ended_inputs(Axis at) {
    while (exists(at) && at.axis == tensor_at(at.input)->rank) at.input++, at.axis = 0;
    return at;
}

static Axis first_axis(void) { return skip_ended_inputs((Axis){0, 0, 0}); }
static Axis next_axis(Axis at) { return skip_ended_inputs((Axis){at.input, at.axis + 1, at.number + 1}); }

static bool is_within_bounds(size_t variant, const int64_t *const *shapes, Axis at) {
    const InputAxis *allowed = &tables.variants[variant].input_axes[at.number];
    int64_t size = shapes[at.input][at.axis];
    if (is_open(shapes, at.input, at.axis)) return true;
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

void add_shape(const int64_t *shape, size_t rank, sketchfuse_error *error) {
    for (size_t axis = 0; axis < rank; axis++) add_to_message(error, axis ? ", %lld" : "[%lld", (long long)shape[axis]);
    add_to_message(error, "]");
}

static void blame(const int64_t *const *shapes, Axis at, sketchfuse_error *error) {
    const char *kind = is_callers(at.input) ? "input" : "the state";
    fail(error, SKETCHFUSE_BAD_SHAPE, "%s '%s' has shape ", kind, tensor_at(at.input)->name);
    add_shape(shapes[at.input], tensor_at(at.input)->rank, error);
    add_to_message(error, ", but axis %zu must be ", at.axis);
}

/* Lists the sizes that `at` may have in the variants that allow the first `agreed` axes as they are. */
static void list_sizes(const int64_t *const *shapes, Axis at, size_t agreed, sketchfuse_error *error) {
    InputAxis sizes[tables.variant_count];
    size_t count = 0;
    for (size_t variant = 0; variant < tables.variant_count; variant++) {
        InputAxis allowed = tables.variants[variant].input_axes[at.number];
        bool applies = first_out_of_bounds(variant, shapes).number >= agreed;
        size_t place = 0;
        /* A narrower variant comes before the range that it is a part of, which then takes its place. */
        while (place < count && (sizes[place].low < allowed.low || sizes[place].high > allowed.high)) place++;
        if (applies) sizes[place] = allowed, count += place == count;
    }
    for (size_t number = 0; number < count; number++) {
        long long low = sizes[number].low, high = sizes[number].high;
        add_to_message(error, "%s", !number ? "" : number + 1 < count ? ", " : " or ");
        if (low == high) add_to_message(error, "%lld", low);
        else add_to_message(error, "from %lld to %lld", low, high);
        if (sizes[number].step > 1) add_to_message(error, " in steps of %lld", (long long)sizes[number].step);
    }
}

static void blame_full_state(const int64_t *const *shapes, Axis at, sketchfuse_error *error) {
    fail(error, SKETCHFUSE_BAD_SHAPE, "the state is full: '%s' has reached %lld along axis %zu, but at the start of a "
         "run that must be ", tensor_at(at.input)->name, (long long)shapes[at.input][at.axis], at.axis);
    list_sizes(shapes, at, 0, error);
    add_to_message(error, "; reset the state, or compile with --dim for a greater capacity");
}

/* Blames one axis: one whose size no variant allows, or else one that disagrees with another. */
static void explain_shapes(const int64_t *const *shapes, Selection *selection, sketchfuse_error *error) {
    /* The state comes first, since an input such as a mask grows with it. */
    for (Axis at = first_axis(); exists(at); at = next_axis(at)) {
        if (is_callers(at.input) || any_variant_allows(shapes, at)) continue;
        blame_full_state(shapes, at, error);
        return;
    }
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
    while (shapes[at.input][at.axis] == selection->values[variant->extents[at.number]] ||
           is_open(shapes, at.input, at.axis))
        at = next_axis(at);
    blame(shapes, at, error);
    add_to_message(error, "%lld to agree with %s", (long long)selection->values[variant->extents[at.number]],
                   variant->input_axes[at.number].tied_to);
}

sketchfuse_status select_variant(const package_instance *instance, const int64_t *const *given, Selection *selection,
                                 sketchfuse_error *error) {
    const sketchfuse_description *model = &tables.description;
    if (!given && tables.shapes_vary)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "this package takes several shapes, so pass that of each input");
    const int64_t *shapes[input_count() + 1];
    for (size_t input = 0; input < model->input_count; input++) {
        shapes[input] = given ? given[input] : model->inputs[input].example_shape;
        if (!shapes[input] && model->inputs[input].rank)
            return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the shape of '%s' is NULL", model->inputs[input].name);
    }
    for (size_t at = 0; at < tables.kept_count; at++)
        shapes[model->input_count + at] = instance ? instance->kept[at].shape : tables.kept[at].first_shape;
    for (size_t number = 0; number < tables.variant_count; number++)
        if ((!instance || instance->usable[number]) && takes_shapes(number, shapes, selection)) return SKETCHFUSE_OK;
    explain_shapes(shapes, selection, error);
    return SKETCHFUSE_BAD_SHAPE;
}
