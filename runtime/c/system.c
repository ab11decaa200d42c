/* Messages, time, memory, and what the machine offers. */
#include "internal.h"

#include <sched.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#else
#include <sys/auxv.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)

sketchfuse_status fail(sketchfuse_error *error, sketchfuse_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

void add_to_message(sketchfuse_error *error, const char *format, ...) {
    if (!error) return;
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

sketchfuse_status out_of_memory(sketchfuse_error *error) {
    size_t state_bytes = 0;
    for (size_t at = tables.description.input_count; at < input_count(); at++)
        state_bytes += tables.description.inputs[at].largest_bytes;
    fail(error, SKETCHFUSE_NO_RESOURCES, "out of memory; the workspace alone takes %zu bytes",
         tables.description.workspace_bytes);
    if (state_bytes) add_to_message(error, ", and the state %zu at its largest", state_bytes);
    return SKETCHFUSE_NO_RESOURCES;
}

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

Mapping map_memory(size_t bytes) {
    bool huge = bytes >= HUGE_PAGE / 8;
    bytes = round_up(bytes ? bytes : 1, huge ? HUGE_PAGE : ALIGNMENT);
    size_t slack = huge ? HUGE_PAGE : 0;
    unsigned char *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return (Mapping){NULL, 0};
    if (huge) {
        size_t before = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
        if (before) munmap(start, before);
        start += before;
        munmap(start + bytes, slack - before);
        madvise(start, bytes, MADV_HUGEPAGE);
    }
    return (Mapping){start, bytes};
}

void unmap(Mapping *mapping) {
    if (mapping->start) munmap(mapping->start, mapping->bytes);
    *mapping = (Mapping){NULL, 0};
}

/* Reads up to two numbers; "max", and a missing file, leave them as they were. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[1200];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%ld %ld", first, second) < 1) *first = -1;
    fclose(file);
}

/* A quota binds from any ancestor. Inside a container only the last of these folders may exist. */
static int limit_by_quota(int processors, const char *mount, const char *group) {
    char folder[1100];
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    while (strlen(folder) >= strlen(mount)) {
        long quota = -1, period = 0, unused;
        read_numbers(folder, "cpu.max", &quota, &period);
        read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
        read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
        if (quota > 0 && period > 0) processors = (int)least(processors, (quota + period - 1) / period);
        *strrchr(folder, '/') = '\0';
    }
    return processors;
}

int usable_processors(void) {
    cpu_set_t allowed;
    int processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                         : (int)sysconf(_SC_NPROCESSORS_ONLN);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    for (char line[1024]; groups && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = '\0';
        const char *group = strstr(line, ":/");
        if (group && strncmp(line, "0::", 3) == 0)
            processors = limit_by_quota(processors, "/sys/fs/cgroup", group + 1);
        else if (group && (strstr(line, ":cpu,") || strstr(line, ":cpu:") || strstr(line, ",cpu:")))
            processors = limit_by_quota(processors, "/sys/fs/cgroup/cpu", group + 1);
    }
    if (groups) fclose(groups);
    return processors > 1 ? processors : 1;
}

#ifdef __x86_64__
#define DEFAULT_FLOAT_MODE _MM_MASK_MASK
static uint64_t float_mode(void) { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#else
#define DEFAULT_FLOAT_MODE 0
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

uint64_t enter_default_float_mode(void) {
    uint64_t mode = float_mode();
    set_float_mode(DEFAULT_FLOAT_MODE);
    return mode;
}

#ifdef __x86_64__
static uint32_t saved_state(void) {
    uint32_t eax, ebx, ecx, edx;
    __cpuid(1, eax, ebx, ecx, edx);
    if (!(ecx & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return eax;
}

static bool has_feature(const Feature *feature) {
    uint32_t words[4];
    return __get_cpuid_count(feature->leaf, feature->subleaf, &words[0], &words[1], &words[2], &words[3]) &&
           (words[feature->word] >> feature->bit & 1) &&
           (!feature->saved_state || (saved_state() & feature->saved_state) == feature->saved_state);
}
#else
static bool has_feature(const Feature *feature) {
    return getauxval(feature->word ? AT_HWCAP2 : AT_HWCAP) >> feature->bit & 1;
}
#endif

const char *missing_feature(const Variant *variant) {
    for (size_t at = 0; at < variant->feature_count; at++)
        if (!has_feature(&variant->features[at])) return variant->features[at].name;
    return NULL;
}
