/* Preloaded before the real OpenCL library, this makes its devices act like others. Macros say how:
 *
 *     INEXACT_DIVISION   they cannot round division correctly
 *     KERNEL_ITEMS       each built kernel reports this limit on its work-group
 *     KERNEL_LOCAL_BYTES each built kernel reports using this much local memory
 *     REFUSES_LAUNCHES   the error code of every launch
 *     DEVICES            a {type, shares the host's memory, name} for each device */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum { TYPE = 0x1000, SINGLE_FP_CONFIG = 0x101B, NAME = 0x102B, PLATFORM = 0x1031, HOST_UNIFIED_MEMORY = 0x1035 };
enum { WORK_GROUP_SIZE = 0x11B0, LOCAL_MEM_SIZE = 0x11B2, CORRECTLY_ROUNDED = 1 << 7, INVALID_BUILD_OPTIONS = -43 };

int clGetDeviceIDs(void *platform, uint64_t types, unsigned room, void **devices, unsigned *count);

int clGetDeviceInfo(void *device, unsigned parameter, size_t room, void *value, size_t *bytes) {
    int code = REAL(clGetDeviceInfo)(device, parameter, room, value, bytes);
    if (code || !value) return code;
#ifdef INEXACT_DIVISION
    if (parameter == SINGLE_FP_CONFIG) *(uint64_t *)value &= ~CORRECTLY_ROUNDED;
#endif
#ifdef DEVICES
    static const struct {
        uint64_t type;
        uint32_t is_unified;
        const char *name;
    } disguises[] = {DEVICES};
    void *platform, *devices[8];
    REAL(clGetDeviceInfo)(device, PLATFORM, sizeof platform, &platform, NULL);
    clGetDeviceIDs(platform, 0xFFFFFFFF, 8, devices, NULL);
    int number = 0;
    while (devices[number] != device) number++;
    if (parameter == TYPE) *(uint64_t *)value = disguises[number].type;
    if (parameter == HOST_UNIFIED_MEMORY) *(uint32_t *)value = disguises[number].is_unified;
    if (parameter == NAME) strncpy(value, disguises[number].name, room);
#endif
    return 0;
}

#ifdef INEXACT_DIVISION
int clBuildProgram(void *program, unsigned count, void *devices, const char *options, void *notify, void *data) {
    if (strstr(options, "divide-sqrt")) return INVALID_BUILD_OPTIONS;
    return REAL(clBuildProgram)(program, count, devices, options, notify, data);
}
#endif

int clGetKernelWorkGroupInfo(void *kernel, void *device, unsigned parameter, size_t room, void *value, size_t *bytes) {
    int code = REAL(clGetKernelWorkGroupInfo)(kernel, device, parameter, room, value, bytes);
#ifdef KERNEL_ITEMS
    if (value && parameter == WORK_GROUP_SIZE) *(size_t *)value = KERNEL_ITEMS;
#endif
#ifdef KERNEL_LOCAL_BYTES
    if (value && parameter == LOCAL_MEM_SIZE) *(uint64_t *)value = KERNEL_LOCAL_BYTES;
#endif
    return code;
}

#ifdef REFUSES_LAUNCHES
int clEnqueueNDRangeKernel() { return REFUSES_LAUNCHES; }
#endif
