/* Builds programs, and keeps their binaries. A cache file is one entry; the option `binaries` is several. */
#include "opencl.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#define MAGIC "SFCLBIN1"
#define EXACT_DIVISION "-cl-fp32-correctly-rounded-divide-sqrt"
#define WGMMA "-DSF_WGMMA"

/* The binary follows. */
typedef struct {
    char magic[8];
    uint64_t key, bytes, checksum;
} Entry;

static uint64_t hash(uint64_t state, const void *content, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t word = 0;
        if (bytes - at >= 8) memcpy(&word, (const char *)content + at, 8);
        else memcpy(&word, (const char *)content + at, bytes - at);
        state = mix(state ^ word);
    }
    return mix(state + bytes);
}

static uint64_t hash_property(uint64_t state, Query *query, Handle object, uint32_t parameter) {
    char *text = query_text(query, object, parameter);
    state = hash(state, text, text ? strlen(text) : 0);
    free(text);
    return state;
}

static uint64_t key_of(const OpenCl *cl, const Source *source) {
    uint64_t key = hash(hash(0, source->text, strlen(source->text)), source->options, strlen(source->options));
    key = hash_property(key, cl->GetDeviceInfo, cl->device, CL_DEVICE_NAME);
    key = hash_property(key, cl->GetDeviceInfo, cl->device, CL_DEVICE_VERSION);
    key = hash_property(key, cl->GetDeviceInfo, cl->device, CL_DRIVER_VERSION);
    Handle platform = query_handle(cl->GetDeviceInfo, cl->device, CL_DEVICE_PLATFORM);
    return hash_property(key, cl->GetPlatformInfo, platform, CL_PLATFORM_VERSION);
}

/* Asking for exact division is an error on a device that lacks it, so that option is blanked out there. Warnings are
 * off, since some drivers print them to the program's standard error. */
static int32_t build(const OpenCl *cl, const Source *source, Handle program) {
    char options[strlen(source->options) + sizeof " -w"];
    char *exact = strstr(strcat(strcpy(options, source->options), " -w"), EXACT_DIVISION);
    uint64_t offered = query_number(cl->GetDeviceInfo, cl->device, CL_DEVICE_SINGLE_FP_CONFIG);
    if (exact && !(offered & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)) memset(exact, ' ', strlen(EXACT_DIVISION));
    return cl->BuildProgram(program, 1, &cl->device, options + strspn(options, " "), NULL, NULL);
}

/* NULL unless it builds. */
static Handle from_binary(const OpenCl *cl, const Source *source, const unsigned char *binary, size_t bytes) {
    Handle program = cl->CreateProgramWithBinary(cl->context, 1, &cl->device, &bytes, &binary, NULL, NULL);
    if (!program || !build(cl, source, program)) return program;
    cl->ReleaseProgram(program);
    return NULL;
}

/* NULL unless one of the entries has this key, is intact, and builds. Drivers crash on damaged binaries. */
static Handle from_entries(const OpenCl *cl, const Source *source, uint64_t key, const unsigned char *rest,
                           size_t bytes) {
    for (Entry entry; rest && bytes >= sizeof entry; rest += entry.bytes, bytes -= entry.bytes) {
        memcpy(&entry, rest, sizeof entry);
        rest += sizeof entry, bytes -= sizeof entry;
        if (memcmp(entry.magic, MAGIC, sizeof entry.magic) || entry.bytes > bytes) break;
        if (entry.key != key || entry.checksum != hash(key, rest, entry.bytes)) continue;
        /* Some drivers read a binary as words, so they get an aligned copy. */
        unsigned char *binary = malloc(entry.bytes);
        if (!binary) break;
        Handle program = from_binary(cl, source, memcpy(binary, rest, entry.bytes), entry.bytes);
        free(binary);
        if (program) return program;
    }
    return NULL;
}

static Handle from_file(const OpenCl *cl, const Source *source, uint64_t key, const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    futimens(fileno(file), NULL); /* so that whoever trims the folder can tell what is in use */
    long bytes = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
    rewind(file);
    unsigned char *content = bytes > 0 ? malloc(bytes) : NULL;
    Handle program = content ? from_entries(cl, source, key, content, fread(content, 1, bytes, file)) : NULL;
    free(content);
    fclose(file);
    return program;
}

static sketchfuse_status from_text(const OpenCl *cl, const Source *source, Handle *program, sketchfuse_error *error) {
    int32_t code;
    *program = cl->CreateProgramWithSource(cl->context, 1, &source->text, NULL, &code);
    TRY(opencl_check(cl, code, "creating a program", "", error));
    code = build(cl, source, *program);
    if (!code) return SKETCHFUSE_OK;
    size_t bytes = 0;
    cl->GetProgramBuildInfo(*program, cl->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (log) cl->GetProgramBuildInfo(*program, cl->device, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    sketchfuse_status status = opencl_check(cl, code, "building the kernels", "", error);
    add_to_message(error, "; the driver's log says:\n%s", log ? log : "");
    free(log);
    return status;
}

sketchfuse_status append_binary(const OpenCl *cl, const Source *source, Handle program, void **entries, size_t *bytes,
                                sketchfuse_error *error) {
    /* A caller's context may have other devices, for which nothing was built. */
    size_t count = query_number(cl->GetProgramInfo, program, CL_PROGRAM_NUM_DEVICES), ours = 0;
    Handle devices[count + 1];
    size_t sizes[count + 1];
    unsigned char *binaries[count + 1];
    memset(binaries, 0, sizeof binaries);
    const char *action = "reading a program's binary";
    int32_t code = cl->GetProgramInfo(program, CL_PROGRAM_DEVICES, count * sizeof *devices, devices, NULL);
    if (!code) code = cl->GetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL);
    TRY(opencl_check(cl, code, action, "", error));
    while (ours < count && devices[ours] != cl->device) ours++;
    if (ours == count || !sizes[ours]) return SKETCHFUSE_OK;

    unsigned char *grown = realloc(*entries, *bytes + sizeof(Entry) + sizes[ours]);
    if (!grown) return out_of_memory(error);
    *entries = grown;
    binaries[ours] = grown + *bytes + sizeof(Entry);
    code = cl->GetProgramInfo(program, CL_PROGRAM_BINARIES, count * sizeof *binaries, binaries, NULL);
    TRY(opencl_check(cl, code, action, "", error));
    Entry entry = {.key = key_of(cl, source), .bytes = sizes[ours]};
    memcpy(entry.magic, MAGIC, sizeof entry.magic);
    entry.checksum = hash(entry.key, binaries[ours], entry.bytes);
    memcpy(grown + *bytes, &entry, sizeof entry);
    *bytes += sizeof entry + entry.bytes;
    return SKETCHFUSE_OK;
}

/* The PTX for sm_90a, with the instructions opened that stand in comments for it; NULL unless it is PTX for sm_90. */
static char *retargeted(const char *ptx, size_t bytes) {
    static const char target[] = "\n.target sm_90", comment[] = "//sm_90a ";
    const char *found = memmem(ptx, bytes, target, strlen(target));
    size_t head = found ? found - ptx + strlen(target) : bytes;
    char *text = head < bytes && strchr(",\n ", ptx[head]) ? calloc(bytes + 2, 1) : NULL;
    if (!text) return NULL;
    memcpy(text, ptx, head);
    text[head] = 'a';
    memcpy(text + head + 1, ptx + head, bytes - head);
    for (char *rest = text; (rest = strstr(rest, comment));) memset(rest, ' ', strlen(comment));
    return text;
}

/* Builds the source once for its PTX, and retargets that. That NVIDIA's binaries are PTX is not documented. */
static char *ptx_for_hopper(const OpenCl *cl, const Source *source, size_t *bytes) {
    Handle draft = NULL;
    void *entry = NULL;
    size_t entry_bytes = 0;
    char *ptx = NULL;
    if (from_text(cl, source, &draft, NULL) == SKETCHFUSE_OK &&
        append_binary(cl, source, draft, &entry, &entry_bytes, NULL) == SKETCHFUSE_OK && entry_bytes) {
        ptx = retargeted((char *)entry + sizeof(Entry), entry_bytes - sizeof(Entry));
        *bytes = entry_bytes - sizeof(Entry) + 1; /* with the target's new letter */
    }
    if (draft) cl->ReleaseProgram(draft);
    free(entry);
    return ptx;
}

/* NULL if the driver refuses any step of this. */
static Handle with_wgmma(const OpenCl *cl, const Source *source) {
    size_t bytes = 0;
    char *ptx = ptx_for_hopper(cl, source, &bytes);
    Handle program = ptx ? from_binary(cl, source, (unsigned char *)ptx, bytes) : NULL;
    free(ptx);
    return program;
}

static sketchfuse_status from_source(const OpenCl *cl, const Source *source, Handle *program, sketchfuse_error *error) {
    char options[strlen(source->options) + 1];
    char *wgmma = strstr(strcpy(options, source->options), WGMMA);
    if (wgmma && (*program = with_wgmma(cl, source))) return SKETCHFUSE_OK;
    if (wgmma) memset(wgmma, ' ', strlen(WGMMA));
    return from_text(cl, &(Source){source->text, options, source->extensions}, program, error);
}

/* A cache that cannot be written only costs time, so this does not fail. */
static void store(const OpenCl *cl, const Source *source, Handle program, const char *path) {
    char temporary[PATH_MAX + 8];
    snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);
    void *entry = NULL;
    size_t bytes = 0;
    int file = append_binary(cl, source, program, &entry, &bytes, NULL) || !bytes ? -1 : mkostemp(temporary, O_CLOEXEC);
    if (file >= 0) {
        bool written = write(file, entry, bytes) == (ssize_t)bytes;
        if (close(file) || !written || rename(temporary, path)) unlink(temporary);
    }
    free(entry);
}

sketchfuse_status build_program(const OpenCl *cl, const Source *source, const sketchfuse_options *options,
                                Handle *program, sketchfuse_error *error) {
    uint64_t key = key_of(cl, source);
    if ((*program = from_entries(cl, source, key, options->binaries, options->binaries_bytes))) return SKETCHFUSE_OK;
    if (!options->cache_folder) return from_source(cl, source, program, error);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016llx.bin", options->cache_folder, (unsigned long long)key);
    if ((*program = from_file(cl, source, key, path))) return SKETCHFUSE_OK;
    TRY(from_source(cl, source, program, error));
    store(cl, source, *program, path);
    return SKETCHFUSE_OK;
}
