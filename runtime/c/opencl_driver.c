/* Opens OpenCL, chooses a device, and names errors. */
#include "opencl.h"

#include <dlfcn.h>
#include <sys/mman.h>

#define MOST_PLATFORMS 32
#define MOST_DEVICES 128
#define ALL_DEVICE_TYPES 0xffffffffu
#define MARK "sketchfuse-opencl-"

static const char *error_name(int32_t code) {
    switch (code) {
#define X(name, number) case number: return #name;
#include "opencl_errors.h"
#undef X
    }
    return "an error of the driver's own";
}

sketchfuse_status opencl_check(const OpenCl *cl, int32_t code, const char *action, const char *subject,
                               sketchfuse_error *error) {
    if (!code) return SKETCHFUSE_OK;
    return fail(error, SKETCHFUSE_OPENCL_ERROR, "%s%s%s failed with %s (%d)%s%s", action, *subject ? " " : "", subject,
                error_name(code), (int)code, *cl->device_name ? " on " : "", cl->device_name);
}

uint64_t query_number(Query *query, Handle object, uint32_t parameter) {
    uint64_t value = 0; /* little-endian, so a narrower answer fits */
    size_t bytes = 0;
    if (query(object, parameter, 0, NULL, &bytes) || bytes > sizeof value) return 0;
    return query(object, parameter, bytes, &value, NULL) ? 0 : value;
}

Handle query_handle(Query *query, Handle object, uint32_t parameter) {
    return (Handle)(uintptr_t)query_number(query, object, parameter);
}

char *query_text(Query *query, Handle object, uint32_t parameter) {
    size_t bytes = 0;
    query(object, parameter, 0, NULL, &bytes);
    char *text = calloc(bytes + 1, 1);
    if (text) query(object, parameter, bytes, text, NULL);
    return text;
}

/* A driver that started in the parent has no threads in a child of fork(), and would hang there. Packages share no
 * variables, so the first to start it maps a page named after its process. Every package can see that mark, which
 * lasts as the driver does: through dlclose and fork(), but not through exec. */
static sketchfuse_status check_process(sketchfuse_error *error) {
    int starter = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    for (char line[256]; maps && !starter && fgets(line, sizeof line, maps);)
        sscanf(line, "%*[^/]/memfd:" MARK "%d", &starter);
    if (maps) fclose(maps);
    if (starter) return starter == getpid() ? SKETCHFUSE_OK : fail(error, SKETCHFUSE_UNSUPPORTED, AFTER_FORK);

    char name[sizeof MARK + 12];
    snprintf(name, sizeof name, MARK "%d", (int)getpid());
    int file = memfd_create(name, MFD_CLOEXEC);
    if (file >= 0) {
        mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, file, 0);
        close(file);
    }
    return SKETCHFUSE_OK;
}

sketchfuse_status opencl_open(OpenCl *cl, sketchfuse_error *error) {
    /* A program that already has OpenCL keeps its own. The library stays open: drivers do not survive dlclose. */
    void *library = RTLD_DEFAULT;
    if (!dlsym(library, "clGetPlatformIDs") && !(library = dlopen("libOpenCL.so.1", RTLD_NOW)) &&
        !(library = dlopen("libOpenCL.so", RTLD_NOW)))
        return fail(error, SKETCHFUSE_NO_DEVICE,
                    "no OpenCL device: libOpenCL.so.1 is not installed; install your GPU's driver, "
                    "or PoCL with `apt-get install pocl-opencl-icd`");
#define X(result, name, parameters)                                  \
    if (!(cl->name = (result(*) parameters)dlsym(library, "cl" #name))) \
        return fail(error, SKETCHFUSE_NO_DEVICE, "this OpenCL library lacks cl%s; install OpenCL 1.2 or later", #name);
    OPENCL_FUNCTIONS(X)
#undef X
    return check_process(error);
}

static size_t list_devices(const OpenCl *cl, Handle *devices) {
    Handle platforms[MOST_PLATFORMS];
    uint32_t platform_count = 0;
    if (cl->GetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count)) return 0;
    size_t total = 0;
    for (int at = 0; at < least(platform_count, MOST_PLATFORMS) && total < MOST_DEVICES; at++) {
        uint32_t count = 0;
        if (!cl->GetDeviceIDs(platforms[at], ALL_DEVICE_TYPES, MOST_DEVICES - total, devices + total, &count))
            total = least(total + count, MOST_DEVICES);
    }
    return total;
}

static void read_name(OpenCl *cl, Handle device) {
    char *name = query_text(cl->GetDeviceInfo, device, CL_DEVICE_NAME);
    snprintf(cl->device_name, sizeof cl->device_name, "%s", name ? name + strspn(name, " ") : "");
    for (size_t end = strlen(cl->device_name); end && cl->device_name[end - 1] == ' ';) cl->device_name[--end] = '\0';
    free(name);
}

static bool is_of_kind(const OpenCl *cl, Handle device, uint64_t types, bool needs_own_memory) {
    return (query_number(cl->GetDeviceInfo, device, CL_DEVICE_TYPE) & types) &&
           !(needs_own_memory && query_number(cl->GetDeviceInfo, device, CL_DEVICE_HOST_UNIFIED_MEMORY));
}

static bool is_wanted(OpenCl *cl, Handle device, size_t number, const char *wanted) {
    if (!wanted || !*wanted) return true;
    if (!wanted[strspn(wanted, "0123456789")] && strlen(wanted) < 3) return (size_t)atoi(wanted) == number;
    if (strcasecmp(wanted, "gpu") == 0) return is_of_kind(cl, device, CL_DEVICE_TYPE_GPU, false);
    if (strcasecmp(wanted, "cpu") == 0) return is_of_kind(cl, device, CL_DEVICE_TYPE_CPU, false);
    read_name(cl, device);
    return strcasestr(cl->device_name, wanted);
}

static const struct {
    uint64_t types;
    bool needs_own_memory;
} KINDS[] = {
#define X(types, needs_own_memory) {types, needs_own_memory},
#include "opencl_preference.h"
#undef X
};

sketchfuse_status opencl_choose(OpenCl *cl, const char *wanted, size_t *number, sketchfuse_error *error) {
    Handle devices[MOST_DEVICES];
    size_t count = list_devices(cl, devices);
    if (!count)
        return fail(error, SKETCHFUSE_NO_DEVICE,
                    "no OpenCL device was found; install your GPU's driver, "
                    "or PoCL with `apt-get install pocl-opencl-icd`");
    for (size_t kind = 0; kind < sizeof KINDS / sizeof *KINDS; kind++)
        for (size_t at = 0; at < count; at++)
            if (is_of_kind(cl, devices[at], KINDS[kind].types, KINDS[kind].needs_own_memory) &&
                is_wanted(cl, devices[at], at, wanted)) {
                read_name(cl, cl->device = devices[*number = at]);
                return SKETCHFUSE_OK;
            }
    fail(error, SKETCHFUSE_NO_DEVICE, "no OpenCL device matches '%s'; choose by number or name from", wanted);
    for (size_t at = 0; at < count; at++) {
        read_name(cl, devices[at]);
        add_to_message(error, "%s %zu: %s", at ? "," : "", at, cl->device_name);
    }
    return SKETCHFUSE_NO_DEVICE;
}

static sketchfuse_status borrow_queue(OpenCl *cl, Handle queue, sketchfuse_error *error) {
    TRY(opencl_check(cl, cl->RetainCommandQueue(queue), "taking the caller's queue", "", error));
    cl->queue = queue;
    cl->RetainContext(cl->context = query_handle(cl->GetCommandQueueInfo, queue, CL_QUEUE_CONTEXT));
    read_name(cl, cl->device = query_handle(cl->GetCommandQueueInfo, queue, CL_QUEUE_DEVICE));
    if (query_number(cl->GetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES) & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return fail(error, SKETCHFUSE_BAD_ARGUMENT, "the queue must run its commands in order");
    return SKETCHFUSE_OK;
}

sketchfuse_status opencl_connect(OpenCl *cl, const sketchfuse_options *options, sketchfuse_error *error) {
    TRY(opencl_open(cl, error));
    if (options->queue) return borrow_queue(cl, options->queue, error);
    size_t number;
    TRY(opencl_choose(cl, options->device, &number, error));
    Handle platform = query_handle(cl->GetDeviceInfo, cl->device, CL_DEVICE_PLATFORM);
    intptr_t properties[] = {CL_CONTEXT_PLATFORM, (intptr_t)platform, 0};
    int32_t code;
    cl->context = cl->CreateContext(properties, 1, &cl->device, NULL, NULL, &code);
    TRY(opencl_check(cl, code, "creating a context", "", error));
    cl->queue = cl->CreateCommandQueue(cl->context, cl->device, 0, &code);
    return opencl_check(cl, code, "creating a queue", "", error);
}

void opencl_disconnect(OpenCl *cl) {
    if (cl->queue) cl->ReleaseCommandQueue(cl->queue);
    if (cl->context) cl->ReleaseContext(cl->context);
}
