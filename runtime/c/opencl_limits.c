/* Checks what the package asks for against the real device, which may not be the one that it was compiled for. */
#include "opencl.h"

#define REMEDY "compile with a --device-profile for this device, as `sketchfuse devices` writes"

static sketchfuse_status within(const OpenCl *cl, const char *who, uint64_t needed, const char *unit, uint64_t limit,
                                sketchfuse_error *error) {
    if (needed <= limit) return SKETCHFUSE_OK;
    return fail(error, SKETCHFUSE_UNSUPPORTED, "%s needs %llu %s, but %s allows %llu; " REMEDY, who,
                (unsigned long long)needed, unit, cl->device_name, (unsigned long long)limit);
}

static uint64_t limit(const OpenCl *cl, uint32_t parameter) {
    return query_number(cl->GetDeviceInfo, cl->device, parameter);
}

/* 0 for another maker's device, of which it is an error to ask. */
static uint64_t nvidia_capability(const OpenCl *cl) {
    char *offered = query_text(cl->GetDeviceInfo, cl->device, CL_DEVICE_EXTENSIONS);
    bool answers = offered && strstr(offered, "cl_nv_device_attribute_query");
    free(offered);
    return answers ? limit(cl, CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV) : 0;
}

/* Hopper's driver reports 48 KiB, but gives a kernel what the hardware has. */
static uint64_t local_limit(const OpenCl *cl) {
    return nvidia_capability(cl) == 9 ? 227 << 10 : limit(cl, CL_DEVICE_LOCAL_MEM_SIZE);
}

static uint64_t work_items(const Launch *launch) {
    uint64_t items = 1;
    for (uint32_t axis = 0; axis < launch->rank; axis++) items *= launch->group_size[axis];
    return items;
}

static sketchfuse_status check_launches(const OpenCl *cl, const Variant *variant, sketchfuse_error *error) {
    size_t item_sizes[16] = {0};
    cl->GetDeviceInfo(cl->device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof item_sizes, item_sizes, NULL);
    uint64_t group_size = limit(cl, CL_DEVICE_MAX_WORK_GROUP_SIZE), local_bytes = local_limit(cl);
    uint64_t parameter_bytes = limit(cl, CL_DEVICE_MAX_PARAMETER_SIZE), pointer = limit(cl, CL_DEVICE_ADDRESS_BITS) / 8;
    for (const Launch *launch = variant->launches; launch != variant->launches + variant->launch_count; launch++) {
        TRY(within(cl, launch->name, work_items(launch), "work-items in a group", group_size, error));
        for (uint32_t axis = 0; axis < launch->rank; axis++)
            TRY(within(cl, launch->name, launch->group_size[axis], "work-items on an axis", item_sizes[axis], error));
        TRY(within(cl, launch->name, launch->local_bytes, "bytes of local memory", local_bytes, error));
        /* The sizes and the status with its offset, and then the tensors. */
        uint64_t bytes = variant->symbol_count * sizeof(int32_t) + pointer + sizeof(int32_t);
        FOR_EACH_ARGUMENT(argument, variant, launch) bytes += pointer + (argument->image ? 0 : sizeof(int32_t));
        TRY(within(cl, launch->name, bytes, "bytes of arguments", parameter_bytes, error));
    }
    return SKETCHFUSE_OK;
}

static sketchfuse_status check_memory(const OpenCl *cl, sketchfuse_error *error) {
    const char *unit = "bytes in one buffer";
    uint64_t most = limit(cl, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    TRY(within(cl, "the workspace", tables.description.workspace_bytes, unit, most, error));
    for (size_t at = 0; at < input_count() + output_count(); at++)
        TRY(within(cl, tensor_at(at)->name, tensor_at(at)->largest_bytes, unit, most, error));
    for (size_t at = 0; at < tables.weight_count; at++)
        TRY(within(cl, "a weight", tables.weights[at].bytes, unit, most, error));
    for (const Variant *variant = tables.variants; variant < tables.variants + tables.variant_count; variant++)
        for (size_t at = 0; at < variant->prepared_count; at++)
            TRY(within(cl, "a packed weight", variant->prepared_bytes[at], unit, most, error));

    if (tables.image_count && !limit(cl, CL_DEVICE_IMAGE_SUPPORT))
        return fail(error, SKETCHFUSE_UNSUPPORTED, "the package uses images, but %s has none; " REMEDY,
                    cl->device_name);
    for (size_t at = 0; at < tables.image_count; at++) {
        const Image *image = &tables.images[at];
        TRY(within(cl, "an image", image->width, "pixels of width", limit(cl, CL_DEVICE_IMAGE2D_MAX_WIDTH), error));
        TRY(within(cl, "an image", image->height, "pixels of height", limit(cl, CL_DEVICE_IMAGE2D_MAX_HEIGHT), error));
    }
    return SKETCHFUSE_OK;
}

/* Moves past the next word, and gives its length; 0 at the end. */
static size_t next_word(const char **rest, const char **word) {
    *word = *rest + strspn(*rest, " ");
    *rest = *word + strcspn(*word, " ");
    return *rest - *word;
}

/* `sm_80` stands for PTX that NVIDIA's GPUs run from Ampere on, and `sm_90a` for what only Hopper runs. */
static sketchfuse_status check_architecture(const OpenCl *cl, const char *needed, sketchfuse_error *error) {
    uint64_t major = nvidia_capability(cl);
    bool is_for_hopper = !strncmp(needed, "sm_90a", 6);
    if (is_for_hopper ? major == 9 : major >= 8) return SKETCHFUSE_OK;
    return fail(error, SKETCHFUSE_UNSUPPORTED,
                "the package needs an NVIDIA GPU of compute capability %s, which %s is not; choose another device, or "
                "compile with --device-profile %s",
                is_for_hopper ? "9.0" : "8.0 or later", cl->device_name, major >= 8 ? "nvidia" : "desktop or native");
}

static sketchfuse_status check_extensions(const OpenCl *cl, const char *offered, sketchfuse_error *error) {
    for (size_t at = 0; at < tables.source_count; at++) {
        const char *needs = tables.sources[at].extensions, *needed, *word;
        for (size_t length; (length = next_word(&needs, &needed));) {
            if (!strncmp(needed, "sm_", 3)) {
                TRY(check_architecture(cl, needed, error));
                continue;
            }
            const char *rest = offered;
            size_t found;
            while ((found = next_word(&rest, &word)) && (found != length || memcmp(word, needed, length))) continue;
            if (!found)
                return fail(error, SKETCHFUSE_UNSUPPORTED, "the package needs %.*s, which %s lacks; " REMEDY,
                            (int)length, needed, cl->device_name);
        }
    }
    return SKETCHFUSE_OK;
}

sketchfuse_status check_limits(const OpenCl *cl, sketchfuse_error *error) {
    char *offered = query_text(cl->GetDeviceInfo, cl->device, CL_DEVICE_EXTENSIONS);
    sketchfuse_status status = offered ? check_extensions(cl, offered, error) : out_of_memory(error);
    free(offered);
    TRY(status);
    for (size_t at = 0; at < tables.variant_count; at++)
        if (tables.variants[at].launch_count) TRY(check_launches(cl, &tables.variants[at], error));
    return check_memory(cl, error);
}

static bool runs_one_group(const OpenCl *cl, const Launch *launch, Handle kernel) {
    size_t group[] = {launch->group_size[0], launch->group_size[1], launch->group_size[2]};
    return !cl->EnqueueNDRangeKernel(cl->queue, kernel, launch->rank, NULL, group, group, 0, NULL, NULL) &&
           !cl->Finish(cl->queue);
}

sketchfuse_status check_kernel(const OpenCl *cl, const Launch *launch, Handle kernel, sketchfuse_error *error) {
    size_t most_items = 0;
    uint64_t local_bytes = 0, most_local_bytes = local_limit(cl);
    int32_t code =
        cl->GetKernelWorkGroupInfo(kernel, cl->device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most_items, &most_items, NULL);
    if (!code)
        code = cl->GetKernelWorkGroupInfo(kernel, cl->device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes,
                                          &local_bytes, NULL);
    TRY(opencl_check(cl, code, "reading the limits of", launch->name, error));
    bool group_fits = work_items(launch) <= most_items;
    /* Some drivers run more than they report, so a launch has the last word. */
    if ((group_fits && local_bytes <= most_local_bytes) || runs_one_group(cl, launch, kernel)) return SKETCHFUSE_OK;
    if (group_fits) {
        within(cl, launch->name, local_bytes, "bytes of local memory once built", most_local_bytes, error);
        add_to_message(error, ", and lower its local_memory_bytes");
    } else {
        within(cl, launch->name, work_items(launch), "work-items in a group", most_items, error);
        add_to_message(error, ", and lower its max_work_group_size to this kernel's limit of %zu", most_items);
    }
    return SKETCHFUSE_UNSUPPORTED;
}
