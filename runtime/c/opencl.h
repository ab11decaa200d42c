/* The part of OpenCL 1.2 that the runtime uses. It is opened at run time, so building needs no OpenCL SDK. */
#ifndef OPENCL_H
#define OPENCL_H

#include "internal.h"

typedef void *Handle; /* to any OpenCL object */

#define AFTER_FORK "OpenCL does not survive fork(); load the package in a new process, or fork before any is loaded"

enum {
    CL_DEVICE_TYPE_CPU = 2, CL_DEVICE_TYPE_GPU = 4, CL_DEVICE_TYPE_ACCELERATOR = 8,
    CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1, CL_QUEUE_PROFILING_ENABLE = 2,
    CL_MEM_READ_WRITE = 1, CL_MEM_READ_ONLY = 4, CL_MEM_COPY_HOST_PTR = 32,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 128,
    CL_PLATFORM_VERSION = 0x0901, CL_PLATFORM_NAME = 0x0902,
    CL_DEVICE_TYPE = 0x1000, CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005, CL_DEVICE_ADDRESS_BITS = 0x100D, CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_IMAGE2D_MAX_WIDTH = 0x1011, CL_DEVICE_IMAGE2D_MAX_HEIGHT = 0x1012, CL_DEVICE_IMAGE_SUPPORT = 0x1016,
    CL_DEVICE_MAX_PARAMETER_SIZE = 0x1017, CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023, CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D, CL_DEVICE_VERSION = 0x102F, CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_PLATFORM = 0x1031, CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002, CL_DEVICE_MEM_BASE_ADDR_ALIGN = 0x1019,
    CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV = 0x4000, CL_BUFFER_CREATE_TYPE_REGION = 0x1220,
    CL_CONTEXT_PLATFORM = 0x1084, CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091, CL_QUEUE_PROPERTIES = 0x1093,
    CL_RGBA = 0x10B5, CL_HALF_FLOAT = 0x10DD, CL_FLOAT = 0x10DE, CL_MEM_OBJECT_IMAGE2D_ARRAY = 0x10F3,
    CL_MEM_SIZE = 0x1102, CL_MEM_HOST_PTR = 0x1103, CL_MEM_CONTEXT = 0x1106,
    CL_PROGRAM_NUM_DEVICES = 0x1162, CL_PROGRAM_DEVICES = 0x1163, CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166, CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0, CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2,
    CL_PROFILING_COMMAND_START = 0x1282, CL_PROFILING_COMMAND_END = 0x1283
};

typedef struct {
    uint32_t channel_order, channel_type;
} ImageFormat;

typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    Handle buffer;
} ImageDescriptor;

typedef int32_t Query(Handle object, uint32_t parameter, size_t room, void *value, size_t *bytes);

#define QUERY (Handle, uint32_t, size_t, void *, size_t *)
#define EVENTS uint32_t, const Handle *, Handle *
#define OPENCL_FUNCTIONS(X)                                                                                          \
    X(int32_t, GetPlatformIDs, (uint32_t, Handle *, uint32_t *))                                                     \
    X(int32_t, GetDeviceIDs, (Handle, uint64_t, uint32_t, Handle *, uint32_t *))                                     \
    X(int32_t, GetPlatformInfo, QUERY)                                                                               \
    X(int32_t, GetDeviceInfo, QUERY)                                                                                 \
    X(int32_t, GetCommandQueueInfo, QUERY)                                                                           \
    X(int32_t, GetMemObjectInfo, QUERY)                                                                              \
    X(int32_t, GetProgramInfo, QUERY)                                                                                \
    X(int32_t, GetEventProfilingInfo, QUERY)                                                                         \
    X(int32_t, GetProgramBuildInfo, (Handle, Handle, uint32_t, size_t, void *, size_t *))                            \
    X(int32_t, GetKernelWorkGroupInfo, (Handle, Handle, uint32_t, size_t, void *, size_t *))                         \
    X(Handle, CreateContext, (const intptr_t *, uint32_t, const Handle *, void *, void *, int32_t *))                \
    X(Handle, CreateCommandQueue, (Handle, Handle, uint64_t, int32_t *))                                             \
    X(Handle, CreateBuffer, (Handle, uint64_t, size_t, void *, int32_t *))                                           \
    X(Handle, CreateSubBuffer, (Handle, uint64_t, uint32_t, const void *, int32_t *))                                \
    X(Handle, CreateImage, (Handle, uint64_t, const ImageFormat *, const ImageDescriptor *, void *, int32_t *))      \
    X(Handle, CreateProgramWithSource, (Handle, uint32_t, const char *const *, const size_t *, int32_t *))           \
    X(Handle, CreateProgramWithBinary,                                                                               \
      (Handle, uint32_t, const Handle *, const size_t *, const unsigned char **, int32_t *, int32_t *))              \
    X(int32_t, BuildProgram, (Handle, uint32_t, const Handle *, const char *, void *, void *))                       \
    X(Handle, CreateKernel, (Handle, const char *, int32_t *))                                                       \
    X(int32_t, SetKernelArg, (Handle, uint32_t, size_t, const void *))                                               \
    X(int32_t, EnqueueNDRangeKernel,                                                                                 \
      (Handle, Handle, uint32_t, const size_t *, const size_t *, const size_t *, EVENTS))                            \
    X(int32_t, EnqueueWriteBuffer, (Handle, Handle, uint32_t, size_t, size_t, const void *, EVENTS))                 \
    X(int32_t, EnqueueReadBuffer, (Handle, Handle, uint32_t, size_t, size_t, void *, EVENTS))                        \
    X(int32_t, EnqueueCopyBuffer, (Handle, Handle, Handle, size_t, size_t, size_t, EVENTS))                          \
    X(int32_t, EnqueueCopyBufferToImage, (Handle, Handle, Handle, size_t, const size_t *, const size_t *, EVENTS))   \
    X(int32_t, Flush, (Handle))                                                                                      \
    X(int32_t, Finish, (Handle))                                                                                     \
    X(int32_t, RetainCommandQueue, (Handle))                                                                         \
    X(int32_t, RetainContext, (Handle))                                                                              \
    X(int32_t, ReleaseCommandQueue, (Handle))                                                                        \
    X(int32_t, ReleaseContext, (Handle))                                                                             \
    X(int32_t, ReleaseMemObject, (Handle))                                                                           \
    X(int32_t, ReleaseProgram, (Handle))                                                                             \
    X(int32_t, ReleaseKernel, (Handle))                                                                              \
    X(int32_t, ReleaseEvent, (Handle))

typedef struct {
#define X(result, name, parameters) result(*name) parameters;
    OPENCL_FUNCTIONS(X)
#undef X
    Handle device, context, queue;
    char device_name[256];
} OpenCl;

/* Neighbouring launches that are enqueued as one. Only the first of them has this, and a kernel object. */
typedef struct {
    size_t count, groups;
    Handle table, progress;
    bool has_lookups;
} Stretch;

/* A variant's own objects. */
typedef struct {
    Handle *kernels, *prepared;
    int64_t *sizes;     /* as last set on the kernels; -1 at first */
    bool uses_transfers; /* whether inputs and outputs are bound to the instance's own buffers */
    Stretch *stretches;  /* for each launch */
    size_t buffer_count;
    const Argument **buffers; /* one in each buffer that stretches use, other than `constants` */
} Bound;

/* What the backend sets up for an instance. */
typedef struct {
    OpenCl cl;
    pthread_mutex_t lock;
    pid_t process;
    Weights host_weights; /* only while loading */
    Handle timed_queue, arena, status;
    Handle *programs, *weights, *images, *events;
    Handle *transfers; /* a buffer for each input and output, in place of host memory or an unaligned buffer */
    Handle constants;  /* one buffer with all the weights and prepared tensors that stretches read */
    uint64_t *constant_places;
    int32_t *host_status; /* a word for each lookup and one for stretches, as `status` has on the device */
    bool must_read_status;
    package_instance *instance;
    Bound variants[];
} Setup;

static inline size_t status_bytes(void) { return (tables.lookup_count + 1) * sizeof(int32_t); }

#define FOR_EACH_ARGUMENT(argument, variant, launch)                                 \
    for (const Argument *argument = (variant)->arguments + (launch)->first_argument; \
         argument < (variant)->arguments + (launch)->first_argument + (launch)->argument_count; argument++)

/* opencl_launches.c */

/* Passes over handles that are NULL, and leaves them all so. */
void release_handles(int32_t (*function)(Handle), Handle *objects, size_t count);
/* Makes the buffer unless it is there already. `content` must stay until the queue has finished. */
sketchfuse_status need_buffer(const OpenCl *cl, Handle *buffer, uint64_t flags, size_t bytes, const void *content,
                              sketchfuse_error *error);
/* The memory object behind an argument, made on first use. */
sketchfuse_status locate(Setup *setup, size_t variant, const Argument *argument, Handle **memory,
                         sketchfuse_error *error);
sketchfuse_status set_argument(const OpenCl *cl, const Launch *launch, Handle kernel, uint32_t position, size_t bytes,
                               const void *value, sketchfuse_error *error);
/* Gives the call's sizes to the kernel of launch `at`, whose parameters for them start at `position`. The computed ones
 * are those that a host program sets. */
sketchfuse_status set_sizes(Setup *setup, const Call *call, size_t at, uint32_t position, bool only_computed,
                            sketchfuse_error *error);
/* Creates and checks the variant's kernels, and runs its prepare stage. */
sketchfuse_status load_variant(Setup *setup, size_t number, sketchfuse_error *error);
/* Enqueues all but the prepare stage. It waits only for what a host program reads. */
sketchfuse_status enqueue_run(Setup *setup, Handle queue, const Call *call, sketchfuse_error *error);
/* Waits for the queue, and reports what its kernels wrote to the status words. */
sketchfuse_status wait_for(Setup *setup, Handle queue, sketchfuse_error *error);

/* opencl_stretches.c. `first` is the position of a stretch's first launch. */

/* Fills `constants`. This comes before any launch is bound. */
sketchfuse_status gather_constants(Setup *setup, sketchfuse_error *error);
sketchfuse_status bind_stretches(Setup *setup, size_t variant, sketchfuse_error *error);
sketchfuse_status rebind_stretch(Setup *setup, const Call *call, size_t first, const void *const *inputs,
                                 void *const *outputs, sketchfuse_error *error);
sketchfuse_status enqueue_stretch(Setup *setup, Handle queue, const Call *call, size_t first, sketchfuse_error *error);
/* Gives the number of launches that it reported; 0 if no stretch starts here, or if its launches have events. */
size_t report_stretch_times(Setup *setup, const Call *call, size_t first);
/* After one has given up: makes them ready to run again, and gives the error. */
sketchfuse_status recover_stretches(Setup *setup, Handle queue, sketchfuse_error *error);
void release_stretches(Setup *setup, size_t variant);

/* opencl_driver.c */

sketchfuse_status opencl_open(OpenCl *cl, sketchfuse_error *error);
/* Sets `cl->device` by the option `device`, and gives its number. */
sketchfuse_status opencl_choose(OpenCl *cl, const char *wanted, size_t *number, sketchfuse_error *error);
/* Opens the library, and takes or makes a context and a queue. */
sketchfuse_status opencl_connect(OpenCl *cl, const sketchfuse_options *options, sketchfuse_error *error);
void opencl_disconnect(OpenCl *cl);
/* Turns OpenCL's error code into ours, and names it. `subject` may be empty. */
sketchfuse_status opencl_check(const OpenCl *cl, int32_t code, const char *action, const char *subject,
                               sketchfuse_error *error);
/* Zero if the driver does not know of the parameter. */
uint64_t query_number(Query *query, Handle object, uint32_t parameter);
Handle query_handle(Query *query, Handle object, uint32_t parameter);
/* To be freed; NULL only when memory runs out. */
char *query_text(Query *query, Handle object, uint32_t parameter);

/* opencl_limits.c */

sketchfuse_status check_limits(const OpenCl *cl, sketchfuse_error *error);
/* A built kernel has limits of its own. This may run it, so its arguments must be set. */
sketchfuse_status check_kernel(const OpenCl *cl, const Launch *launch, Handle kernel, sketchfuse_error *error);

/* opencl_programs.c */

sketchfuse_status build_program(const OpenCl *cl, const Source *source, const sketchfuse_options *options,
                                Handle *program, sketchfuse_error *error);
/* Adds a built program to a growing, malloc'd list of cache entries. */
sketchfuse_status append_binary(const OpenCl *cl, const Source *source, Handle program, void **entries, size_t *bytes,
                                sketchfuse_error *error);

#endif
