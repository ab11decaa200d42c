/* What a host program can do. codegen/package/host.py writes the programs, and each backend supplies the launches. */
#include "internal.h"

#define POLL_NANOSECONDS 20000000

sketchfuse_status host_run(Host *host) {
    const Selection *selection = &host->call->selection;
    const Variant *variant = &tables.variants[selection->variant];
    if (variant->program) return variant->program(host, selection->sizes, selection->values);
    return host->launch(host, variant->prepare_count, variant->launch_count);
}

sketchfuse_status host_launch(Host *host, size_t first, size_t end) { return host->launch(host, first, end); }

sketchfuse_status host_read(Host *host, Space space, uint32_t number, uint64_t offset, size_t bytes, int64_t *value) {
    *value = 0; /* A bool fills the lowest byte alone. */
    return host->read(host, &(Argument){space, number, offset, 0}, bytes, value);
}

sketchfuse_status host_within(Host *host, int64_t size, int64_t low, int64_t high, const char *node) {
    if (low <= size && size <= high) return SKETCHFUSE_OK;
    return fail(host->error, SKETCHFUSE_BAD_SHAPE,
                "node '%s' computes a size of %lld, but the package allows %lld to %lld; "
                "check the values of the inputs%s",
                node, (long long)size, (long long)low, (long long)high,
                size > high ? ", or raise --data-bound if that set the limit" : "");
}

sketchfuse_status host_agree(Host *host, int64_t actual, int64_t assumed, const char *node, const char *formulas) {
    if (actual == assumed) return SKETCHFUSE_OK;
    return fail(host->error, SKETCHFUSE_BAD_SHAPE,
                "node '%s' needs two sizes to agree, but for these inputs they are %lld and %lld (%s)", node,
                (long long)actual, (long long)assumed, formulas);
}

sketchfuse_status host_turn(Host *host, const char *node) {
    const package_instance *instance = host->instance;
    if (!instance->should_stop) return SKETCHFUSE_OK;
    int64_t now = nanoseconds();
    if (now < host->next_poll) return SKETCHFUSE_OK;
    bool is_first = !host->next_poll;
    host->next_poll = now + POLL_NANOSECONDS;
    if (is_first || !instance->should_stop(instance->stop_context)) return SKETCHFUSE_OK;
    return fail(host->error, SKETCHFUSE_INTERRUPTED, "the run was interrupted in the loop '%s'", node);
}

uint64_t host_draw(Host *host) { return mix(atomic_fetch_add(&host->instance->random, 1)); }
