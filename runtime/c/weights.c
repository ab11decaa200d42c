/* Finds, maps and checks the weights. docs/packages.md defines the file and its checksum. */
#include "internal.h"

#include <fcntl.h>
#include <sys/mman.h>

#define BLOCK_BYTES 1024
#define BLOCK_WORDS (BLOCK_BYTES / 8)
#define TASK_BLOCKS 2048

typedef struct {
    char magic[8];
    uint64_t format, bytes, checksum;
    char zeros[BLOCK_BYTES - 32];
} Header;

typedef struct {
    const unsigned char *source;
    unsigned char *copy;
    int64_t blocks;
    uint64_t keys[BLOCK_WORDS];
    _Atomic uint64_t checksum;
} Scan;

uint64_t mix(uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15u;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9u;
    value = (value ^ value >> 27) * 0x94d049bb133111ebu;
    return value ^ value >> 31;
}

/* A Caller, so that the pool can run it: sums some blocks, copying them first if asked. */
static void scan_blocks(Function *function, void *const *tensors, const int64_t *sizes, int64_t task,
                        int64_t previous, void *scratch, int64_t *status) {
    (void)function, (void)sizes, (void)previous, (void)scratch, (void)status;
    Scan *scan = tensors[0];
    uint64_t checksum = 0;
    for (int64_t block = task * TASK_BLOCKS; block < least((task + 1) * TASK_BLOCKS, scan->blocks); block++) {
        const void *start = scan->source + block * BLOCK_BYTES;
        if (scan->copy) start = memcpy(scan->copy + block * BLOCK_BYTES, start, BLOCK_BYTES);
        uint64_t sum = 0;
        for (int at = 0; at < BLOCK_WORDS; at++) {
            uint64_t word = ((const uint64_t *)start)[at] + scan->keys[at];
            sum += (word & 0xffffffffu) * (word >> 32);
        }
        if (block) checksum += mix(sum + mix(block));
    }
    atomic_fetch_add(&scan->checksum, checksum);
}

static uint64_t checksum_of(const unsigned char *source, unsigned char *copy, sketchfuse_pool *pool) {
    Scan scan = {source, copy, tables.description.weights_bytes / BLOCK_BYTES, {0}, 0};
    for (int at = 0; at < BLOCK_WORDS; at++) scan.keys[at] = mix(at);
    void *tensors[] = {&scan};
    Launch launch = {.caller = scan_blocks};
    Step step = {.launch = &launch, .tensors = tensors, .tasks = (scan.blocks + TASK_BLOCKS - 1) / TASK_BLOCKS};
    if (pool) {
        unsigned char no_scratch;
        pool_acquire(pool);
        pool_run(pool, &(Job){.steps = &step, .step_count = 1, .scratch = &no_scratch});
        pool_settle(pool);
        pool_release(pool);
    } else {
        for (int64_t task = 0; task < step.tasks; task++) scan_blocks(NULL, tensors, NULL, task, -1, NULL, NULL);
    }
    return scan.checksum;
}

static sketchfuse_status refuse(sketchfuse_error *error, const char *place, const char *problem) {
    return fail(error, SKETCHFUSE_BAD_WEIGHTS, "%s: %s; use the %s that was compiled with this library", place,
                problem, tables.weights_path);
}

static sketchfuse_status check_header(const void *start, size_t bytes, const char *place, sketchfuse_error *error) {
    Header header, expected = {"SFWEIGHT", SKETCHFUSE_FORMAT, tables.description.weights_bytes,
                               tables.weights_checksum, {0}};
    if (bytes < sizeof header) return refuse(error, place, "the weights are truncated");
    memcpy(&header, start, sizeof header);
    if (memcmp(header.magic, expected.magic, sizeof header.magic))
        return refuse(error, place, "these are not a package's weights");
    if (header.format != expected.format) return refuse(error, place, "the weights have another format");
    if (header.bytes != expected.bytes || header.checksum != expected.checksum)
        return refuse(error, place, "the weights belong to another package");
    if (bytes < expected.bytes) return refuse(error, place, "the weights are truncated");
    if (bytes > expected.bytes || memcmp(&header, &expected, sizeof header))
        return refuse(error, place, "the weights have been altered");
    return SKETCHFUSE_OK;
}

static sketchfuse_status map_file(const char *path, Mapping *mapping, sketchfuse_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    off_t bytes = file < 0 ? -1 : lseek(file, 0, SEEK_END);
    void *start = bytes > 0 ? mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0) : NULL;
    int problem = errno;
    if (file >= 0) close(file);
    if (bytes < 0 || start == MAP_FAILED)
        return fail(error, SKETCHFUSE_BAD_WEIGHTS, "%s: cannot read the weights (%s); set weights_path to the file",
                    path, strerror(problem));
    if (start) madvise(start, bytes, MADV_HUGEPAGE);
    *mapping = (Mapping){start, bytes};
    return SKETCHFUSE_OK;
}

sketchfuse_status weights_open(const sketchfuse_options *options, sketchfuse_pool *pool, Weights *weights,
                               sketchfuse_error *error) {
    const char *place = "the weights in memory";
    size_t bytes = options->weights_bytes;
    if (options->weights) {
        weights->start = options->weights;
    } else if (tables.embedded_weights && !options->weights_path) {
        place = "the embedded weights";
        weights->start = tables.embedded_weights;
        bytes = tables.description.weights_bytes;
    } else {
        place = options->weights_path ? options->weights_path : tables.weights_path;
        TRY(map_file(place, &weights->owned, error));
        weights->start = weights->owned.start;
        bytes = weights->owned.bytes;
    }
    TRY(check_header(weights->start, bytes, place, error));

    Mapping copy = {NULL, 0};
    if ((options->copy_weights || (uintptr_t)weights->start % ALIGNMENT) && !(copy = map_memory(bytes)).start)
        return out_of_memory(error);
    uint64_t checksum = checksum_of(weights->start, copy.start, pool);
    if (copy.start) {
        unmap(&weights->owned);
        *weights = (Weights){copy.start, copy};
    }
    return checksum == tables.weights_checksum ? SKETCHFUSE_OK : refuse(error, place, "the weights have been altered");
}
