/* A program that checks and times a package on a board without Python. It is no part of the libraries. */
#include "opencl.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>

static const char USAGE[] =
    "Checks and times the model. Exit status: 0 success, 1 a mismatch, 2 bad input.\n"
    "  --input NAME=FILE.npy    give an input; without any, zeros are used\n"
    "  --expect NAME=FILE.npy   compare an output\n"
    "  --tolerance T            largest relative L2 error of floats (1e-4); other types must be equal\n"
    "  --runs N                 timed runs (25)\n"
    "  --profile                also time each kernel\n"
    "  --threads N, --device D  where to run\n"
    "  --weights FILE           by default, the weights beside this program\n"
    "  --cache FOLDER           keep built OpenCL programs there\n"
    "  --device-profile FILE    only write the OpenCL device's limits, for `sketchfuse compile --device-profile`\n";

#define MOST_AXES 64
#define MOST_LISTED_NAMES 4

typedef struct {
    const char *path;
    int64_t shape[MOST_AXES];
    void *data;
} Array;

typedef struct {
    sketchfuse_options options;
    Array *arrays; /* inputs, then expected outputs */
    double tolerance;
    int runs;
    bool profile;
    const char *device_profile;
} Request;

__attribute__((format(printf, 1, 2), noreturn)) static void quit(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(2);
}

static void check(sketchfuse_status status, const sketchfuse_error *error) {
    if (status != SKETCHFUSE_OK) quit("%s", error->message);
}

static void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    if (!memory) quit("out of memory");
    return memory;
}

static size_t elements(const int64_t *shape, size_t rank) { return rank ? *shape * elements(shape + 1, rank - 1) : 1; }

/* numpy.save keeps this order for a transposed array. */
static void from_fortran_order(Array *array, const sketchfuse_tensor *tensor) {
    size_t count = elements(array->shape, tensor->rank), size = tensor->element_bytes;
    char *rows = allocate(count * size);
    for (size_t from = 0; from < count; from++) {
        size_t to = 0, rest = from;
        for (size_t axis = 0; axis < tensor->rank; rest /= array->shape[axis++])
            to = to * array->shape[axis] + rest % array->shape[axis];
        memcpy(rows + to * size, (char *)array->data + from * size, size);
    }
    free(array->data);
    array->data = rows;
}

static void read_npy(Array *array, const sketchfuse_tensor *tensor, bool is_input) {
    static const char *const CODES[] = {"f2", "V2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1",
                                        "V1", "V1"};
    const char *path = array->path;
    FILE *file = fopen(path, "rb");
    if (!file) quit("cannot read %s: %s", path, strerror(errno));
    char start[8], header[4096] = "", order = 0, code[8] = "";
    uint32_t length = 0;
    if (fread(start, 8, 1, file) != 1 || memcmp(start, "\x93NUMPY", 6) ||
        fread(&length, start[6] == 1 ? 2 : 4, 1, file) != 1 || length >= sizeof header ||
        fread(header, length, 1, file) != 1 || !strstr(header, "'shape': ("))
        quit("%s is not a .npy file; write it with numpy.save", path);
    sscanf(header, "{'descr': '%c%7[^']", &order, code);
    if (order == '>' || strcmp(code, CODES[tensor->type]))
        quit("%s holds '%c%s', but '%s' is '<%s'", path, order ? order : '?', code, tensor->name, CODES[tensor->type]);

    size_t rank = 0;
    double bytes = tensor->element_bytes;
    for (char *rest = strstr(header, "'shape': (") + 10; *rest >= '0' && *rest <= '9' && rank < MOST_AXES; rank++) {
        bytes *= array->shape[rank] = strtoll(rest, &rest, 10);
        rest += strspn(rest, ", ");
    }
    if (rank != tensor->rank) quit("%s has rank %zu, but '%s' has rank %zu", path, rank, tensor->name, tensor->rank);
    if (bytes > tensor->largest_bytes) {
        if (!is_input) quit("%s is larger than '%s' can be", path, tensor->name);
        fclose(file);
        return; /* the package will refuse its shape, and name the axis */
    }
    array->data = allocate(bytes);
    if (fread(array->data, 1, bytes, file) != (size_t)bytes) quit("%s is truncated", path);
    fclose(file);
    if (strstr(header, "'fortran_order': True")) from_fortran_order(array, tensor);
}

static double float_at(const void *data, sketchfuse_type type, size_t at) {
    if (type == SKETCHFUSE_F64) return ((const double *)data)[at];
    if (type == SKETCHFUSE_F32) return ((const float *)data)[at];
    int bits = ((const uint16_t *)data)[at], width = type == SKETCHFUSE_F16 ? 10 : 7;
    int top = 0x7fff >> width, exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
    double size = exponent ? ldexp(fraction + (1 << width), exponent - top / 2 - width)
                           : ldexp(fraction, 1 - top / 2 - width);
    return (bits >> 15 ? -1 : 1) * (exponent < top ? size : fraction ? NAN : INFINITY);
}

static bool compare(const sketchfuse_tensor *tensor, const Array *actual, const Array *expected, double tolerance) {
    size_t count = elements(actual->shape, tensor->rank);
    bool agrees = false;
    if (memcmp(actual->shape, expected->shape, tensor->rank * sizeof(int64_t))) {
        printf("%s: the shapes differ", tensor->name);
    } else if (tensor->type > SKETCHFUSE_F64) {
        agrees = !memcmp(actual->data, expected->data, count * tensor->element_bytes);
        printf("%s: %s", tensor->name, agrees ? "equal" : "not equal");
    } else {
        double error = 0, norm = 0;
        for (size_t at = 0; at < count; at++) {
            double got = float_at(actual->data, tensor->type, at), wanted = float_at(expected->data, tensor->type, at);
            if (isfinite(wanted)) norm += wanted * wanted;
            if (got != wanted && !(isnan(got) && isnan(wanted))) error += (got - wanted) * (got - wanted);
        }
        error = sqrt(norm ? error / norm : error);
        agrees = error <= tolerance;
        printf("%s: relative error %.2g", tensor->name, error);
    }
    puts(agrees ? ", ok" : ", MISMATCH");
    return agrees;
}

static void write_string(FILE *file, const char *text) {
    fputc('"', file);
    for (text += strspn(text, " "); text[strspn(text, " ")]; text++)
        fprintf(file, (unsigned char)*text < ' ' || *text == '"' || *text == '\\' ? "\\u%04x" : "%c", *text);
    fputc('"', file);
}

typedef enum { TEXT, WORDS, SIZES, FLAG, NUMBER } Kind;

static void write_property(FILE *file, const char *name, Query *query, Handle object, uint32_t parameter, Kind kind) {
    fprintf(file, ",\n \"%s\": ", name);
    unsigned long long number = query_number(query, object, parameter);
    size_t bytes = 0;
    query(object, parameter, 0, NULL, &bytes);
    char *value = allocate(bytes);
    query(object, parameter, bytes, value, NULL);
    if (kind == TEXT) write_string(file, value);
    else if (kind == FLAG) fputs(number ? "true" : "false", file);
    else if (kind == NUMBER) fprintf(file, "%llu", number);
    else fputc('[', file);
    for (size_t at = 0; kind == SIZES && at < bytes / sizeof(size_t); at++)
        fprintf(file, at ? ", %zu" : "%zu", ((size_t *)value)[at]);
    for (char *word = kind == WORDS ? strtok(value, " ") : NULL; word;) {
        write_string(file, word);
        if ((word = strtok(NULL, " "))) fputs(", ", file);
    }
    if (kind == WORDS || kind == SIZES) fputc(']', file);
    free(value);
}

/* The same object as an entry of sketchfuse.runtime.devices(). */
static void write_device_profile(const Request *request) {
    OpenCl cl = {0};
    sketchfuse_error error;
    size_t number;
    check(opencl_open(&cl, &error), &error);
    check(opencl_choose(&cl, request->options.device, &number, &error), &error);
    FILE *file = fopen(request->device_profile, "w");
    if (!file) quit("cannot write %s: %s", request->device_profile, strerror(errno));
    uint64_t type = query_number(cl.GetDeviceInfo, cl.device, CL_DEVICE_TYPE);
    fprintf(file, "{\n \"index\": %zu,\n \"type\": \"%s\"", number,
            type & CL_DEVICE_TYPE_GPU ? "gpu" : type & CL_DEVICE_TYPE_CPU ? "cpu"
            : type & CL_DEVICE_TYPE_ACCELERATOR ? "accelerator" : "other");
    Handle platform = query_handle(cl.GetDeviceInfo, cl.device, CL_DEVICE_PLATFORM);
    write_property(file, "platform", cl.GetPlatformInfo, platform, CL_PLATFORM_NAME, TEXT);
#define X(name, parameter, kind) write_property(file, #name, cl.GetDeviceInfo, cl.device, parameter, kind);
#include "opencl_properties.h"
#undef X
    fputs("\n}\n", file);
    if (fclose(file)) quit("cannot write %s: %s", request->device_profile, strerror(errno));
    printf("wrote the profile of %s to %s\n", cl.device_name, request->device_profile);
}

/* Of the caller's tensors alone, numbered through the inputs and on through the outputs. */
static const sketchfuse_tensor *port(size_t number) {
    return tensor_at(number < tables.description.input_count ? number : number + tables.kept_count);
}

static void name_file(Array *arrays, size_t first, size_t count, const char *option, const char *value) {
    for (size_t at = first; at < first + count; at++) {
        size_t length = strlen(port(at)->name);
        if (strncmp(value, port(at)->name, length) || value[length] != '=') continue;
        arrays[at].path = value + length + 1;
        return;
    }
    sketchfuse_error names = {""};
    for (size_t at = 0; at < count && at < MOST_LISTED_NAMES; at++)
        add_to_message(&names, " '%s'", port(first + at)->name);
    if (count > MOST_LISTED_NAMES) add_to_message(&names, " and %zu more", count - MOST_LISTED_NAMES);
    quit("%s %s: write NAME=FILE.npy, where NAME is one of%s", option, value, names.message);
}

static double number_from(const char *option, const char *value, double lowest, bool whole) {
    char *end;
    double number = strtod(value, &end);
    if (*end || end == value || !(number >= lowest && number <= 1e8) || (whole && number != (int)number))
        quit("%s takes a%s number from %g, not '%s'", option, whole ? " whole" : "", lowest, value);
    return number;
}

static Request parse(char **arguments) {
    size_t inputs = tables.description.input_count, outputs = tables.description.output_count;
    Request request = {.arrays = allocate((inputs + outputs) * sizeof(Array)), .tolerance = 1e-4, .runs = 25};
    for (const char *option, *value; (option = *arguments++);) {
        if (!strcmp(option, "--help") || !strcmp(option, "-h")) fputs(USAGE, stdout), exit(0);
        else if (!strcmp(option, "--profile")) request.profile = true;
        else if (!(value = *arguments++)) quit("%s is not an option, or lacks its value; see --help", option);
        else if (!strcmp(option, "--input")) name_file(request.arrays, 0, inputs, option, value);
        else if (!strcmp(option, "--expect")) name_file(request.arrays, inputs, outputs, option, value);
        else if (!strcmp(option, "--tolerance")) request.tolerance = number_from(option, value, 0, false);
        else if (!strcmp(option, "--runs")) request.runs = number_from(option, value, 0, true);
        else if (!strcmp(option, "--threads")) request.options.threads = number_from(option, value, 1, true);
        else if (!strcmp(option, "--device")) request.options.device = value;
        else if (!strcmp(option, "--weights")) request.options.weights_path = value;
        else if (!strcmp(option, "--cache")) request.options.cache_folder = value;
        else if (!strcmp(option, "--device-profile")) request.device_profile = value;
        else quit("%s is not an option; see --help", option);
    }
    return request;
}

static const char *weights_beside_program(void) {
    char *path = allocate(PATH_MAX + strlen(tables.weights_path));
    if (readlink("/proc/self/exe", path, PATH_MAX - 1) > 0) strcpy(strrchr(path, '/') + 1, tables.weights_path);
    return *path ? path : NULL;
}

static void read_arrays(Array *arrays) {
    size_t inputs = tables.description.input_count, given = 0;
    for (size_t at = 0; at < inputs; at++) given += arrays[at].path != NULL;
    if (!given && inputs) puts("no --input was given, so the inputs are zeros");
    for (size_t at = 0; at < inputs + tables.description.output_count; at++) {
        const sketchfuse_tensor *tensor = port(at);
        if (arrays[at].path) read_npy(&arrays[at], tensor, at < inputs);
        if (arrays[at].path || at >= inputs) continue;
        if (given) quit("the input '%s' is missing; give it with --input", tensor->name);
        for (size_t axis = 0; axis < tensor->rank; axis++) arrays[at].shape[axis] = tensor->example_shape[axis];
        arrays[at].data = allocate(tensor->largest_bytes);
    }
}

static int by_value(const void *left, const void *right) {
    return (*(const int64_t *)left > *(const int64_t *)right) - (*(const int64_t *)left < *(const int64_t *)right);
}

int main(int count, char **arguments) {
    Request request = parse(arguments + (count > 0));
    if (request.device_profile) return write_device_profile(&request), 0;
    if (!request.options.weights_path && !tables.embedded_weights)
        request.options.weights_path = weights_beside_program();
    read_arrays(request.arrays);

    const sketchfuse_description *model = package_describe();
    const int64_t *shapes[model->input_count + 1];
    const void *inputs[model->input_count + 1];
    int64_t *output_shapes[model->output_count + 1];
    void *outputs[model->output_count + 1];
    Array *results = allocate(model->output_count * sizeof(Array)), *expected = request.arrays + model->input_count;
    for (size_t at = 0; at < model->input_count; at++)
        shapes[at] = request.arrays[at].shape, inputs[at] = request.arrays[at].data;
    for (size_t at = 0; at < model->output_count; at++) {
        output_shapes[at] = results[at].shape;
        outputs[at] = results[at].data = allocate(model->outputs[at].largest_bytes);
    }

    sketchfuse_error error;
    package_instance *instance;
    check(package_output_shapes(shapes, output_shapes, &error), &error); /* refuses bad shapes before loading */
    int64_t start = nanoseconds();
    check(package_create(&request.options, &instance, &error), &error);
    int64_t loaded = nanoseconds();
    check(package_run_shaped(instance, shapes, inputs, outputs, output_shapes, &error), &error);
    if (package_device(instance)) printf("%s on %s: ", model->name, package_device(instance));
    else printf("%s on %d thread(s): ", model->name, package_threads(instance));
    printf("loaded in %.1f ms, first run in %.3f ms\n", 1e-6 * (loaded - start), 1e-6 * (nanoseconds() - loaded));
    bool agrees = true;
    for (size_t at = 0; at < model->output_count; at++)
        if (expected[at].path) agrees &= compare(&model->outputs[at], &results[at], &expected[at], request.tolerance);

    int64_t *times = allocate(request.runs * sizeof *times);
    for (int run = 0; run < request.runs; run++) {
        check(package_reset(instance, 0, &error), &error);
        start = nanoseconds();
        check(package_run(instance, shapes, inputs, outputs, &error), &error);
        times[run] = nanoseconds() - start;
    }
    qsort(times, request.runs, sizeof *times, by_value);
    if (request.runs)
        printf("median of %d runs %.3f ms, fastest %.3f ms\n", request.runs, 1e-6 * times[request.runs / 2],
               1e-6 * times[0]);
    if (request.profile) {
        sketchfuse_timing *timings = allocate(model->most_kernels * sizeof *timings);
        check(package_reset(instance, 0, &error), &error);
        check(package_profile(instance, shapes, inputs, outputs, timings, NULL, &error), &error);
        for (size_t at = 0; at < model->most_kernels && timings[at].kernel; at++)
            printf("%10.3f ms  %s\n", 1e3 * timings[at].seconds, timings[at].kernel);
    }
    package_destroy(instance);
    return !agrees;
}
