/* Programs that look a function up by name must find the simulator's, whichever library they ask. */
#include "simulator.h"

static int compare(const void *name, const void *entry) { return strcmp(name, ((const EntryPoint *)entry)->name); }

static const EntryPoint *find(const char *name) {
    return bsearch(name, entry_points, entry_point_count, sizeof *entry_points, compare);
}

typedef void *Dlsym(void *, const char *);

static Dlsym *glibc_dlsym(void) {
    static Dlsym *found;
    static const char *versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    for (size_t index = 0; !found && index < sizeof versions / sizeof *versions; index++) {
        found = (Dlsym *)dlvsym(RTLD_NEXT, "dlsym", versions[index]);
    }
    return found;
}

void *real_dlsym(void *handle, const char *name) { return glibc_dlsym()(handle, name); }

API void *dlsym(void *handle, const char *name) {
    if (!strcmp(name, "nvrtcCompileProgram")) return timed_nvrtc(real_dlsym(handle, name));
    const EntryPoint *entry = find(name);
    if (entry) {
        dlerror();
        return (void *)entry->function;
    }
    /* This must compile to a jump, because RTLD_NEXT and RTLD_DEFAULT depend on who the caller is. */
    return glibc_dlsym()(handle, name);
}

/* The caller names a function without its version suffix. The newest modelled version is preferred. */
static void *driver_function(const char *name, int cuda_version, uint64_t flags) {
    enum { PER_THREAD_STREAM = 2 };
    static const char *suffixes[] = {"_v4", "_v3", "_v2", ""};
    const EntryPoint *newest = NULL;
    if (!strcmp(name, "cuStreamGetCaptureInfo") && cuda_version < 12030) name = "cuStreamGetCaptureInfo_v2";
    if (!strcmp(name, "cuCtxCreate") && cuda_version < 12050) {
        name = cuda_version < 11040 ? "cuCtxCreate_v2" : "cuCtxCreate_v3";
    }
    if (!strcmp(name, "cuGetProcAddress") && cuda_version < 12000) return (void *)find(name)->function;
    for (size_t index = 0; index < sizeof suffixes / sizeof *suffixes; index++) {
        char versioned[200];
        snprintf(versioned, sizeof versioned - strlen("_ptsz"), "%s%s", name, suffixes[index]);
        const EntryPoint *entry = find(versioned);
        if (entry && entry->modelled) {
            strcat(versioned, "_ptsz");
            return (void *)(flags & PER_THREAD_STREAM && find(versioned) ? find(versioned) : entry)->function;
        }
        if (!newest) newest = entry;
    }
    return newest ? (void *)newest->function : NULL;
}

API int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = driver_function(name, version, flags);
    if (status) *status = *function == NULL;
    return SUCCESS;
}
ALIAS(cudaGetDriverEntryPointByVersion, cuGetProcAddress_v2);

API int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    *function = driver_function(name, version, flags);
    return *function ? SUCCESS : NOT_FOUND;
}

API int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    return cuGetProcAddress_v2(name, function, gpu()->cuda_version, flags, status);
}

static __thread bool needs_no_tables;

/* The hooks say when they ask a statically linked runtime for something that it knows without the tables. */
API void imgtool_set_needs_no_tables(bool value) { needs_no_tables = value; }

/* These ask for the driver's private tables as they load or compile, and carry on without them. */
static bool is_compiler(const char *library) {
    static const char *names[] = {"libnvrtc", "libnvJitLink", "libnvvm", "nvlink", "ptxas", "cicc", "tileiras"};
    for (size_t index = 0; index < sizeof names / sizeof *names; index++) {
        if (!strncmp(basename(library), names[index], strlen(names[index]))) return true;
    }
    return false;
}

/* A statically linked CUDA runtime asks for the driver's private tables. They are not documented, and not imitated. */
API int cuGetExportTable(const void **table) {
    static __thread const char *last_library;
    const char *library = library_at(CALLER);
    if (!needs_no_tables && !is_compiler(library)) {
        char doubt[300];
        if (library != last_library) record("private-table", "%s", library);
        last_library = library;
        snprintf(doubt, sizeof doubt, "a statically linked CUDA runtime, in %s", basename(library));
        note_doubt("call", doubt);
    }
    *table = NULL;
    return NOT_SUPPORTED;
}
