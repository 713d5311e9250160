/* How kernels arrive: registered by a library as it loads, or loaded by the program from a cubin, fatbin or PTX. */
#include "simulator.h"

typedef struct {
    const char *library;
    CodeChoice choice;
} Module;

API const void **__cudaRegisterFatBinary(const void *fatbin) {
    const void **handle = new_handle();
    *handle = fatbin;
    return handle;
}

API void __cudaRegisterFunction(const void **handle, const void *host_function, UNUSED char *device, const char *name) {
    add_kernel(host_function, (Kernel){.name = name, .image = *handle});
}

/* A kernel's handle is the same whichever interface gave it. */
API int cudaGetKernel(const void **kernel, const void *host_function) {
    *kernel = host_function;
    return SUCCESS;
}
ALIAS(__cudaGetKernel, cudaGetKernel);
ALIAS(cudaGetFuncBySymbol, cudaGetKernel);
ALIAS(cuKernelGetFunction, cudaGetKernel);
ALIAS(cuLibraryGetModule, cudaGetKernel);

static Module *new_module(const void *image, const char *library) {
    Module *module = malloc(sizeof *module);
    *module = (Module){strdup(library), choose_code(image)};
    return module;
}

static Module *module_from_file(const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    rewind(file);
    char *image = calloc(1, size + 64);
    Module *module = image && fread(image, 1, size, file) == size ? new_module(image, path) : NULL;
    free(image);
    fclose(file);
    return module;
}

static int require_code(const Module *module) {
    if (!module) return FILE_NOT_FOUND;
    if (module->choice.capability) return SUCCESS;
    record_fault("no-kernel-image", "", module->library, module->choice.codes, "");
    record("error-read", "%d", NO_KERNEL_IMAGE);
    return NO_KERNEL_IMAGE;
}

API int cuModuleLoadData(Module **module, const void *image) {
    return require_code(*module = new_module(image, library_at(CALLER)));
}
ALIAS(cuModuleLoadDataEx, cuModuleLoadData);
ALIAS(cuModuleLoadFatBinary, cuModuleLoadData);

API int cuModuleLoad(Module **module, const char *path) { return require_code(*module = module_from_file(path)); }

/* A library, unlike a module, is loaded lazily, so missing code shows only when a kernel is used. */
API int cuLibraryLoadData(Module **module, const void *image) {
    *module = new_module(image, library_at(CALLER));
    return SUCCESS;
}
ALIAS(cudaLibraryLoadData, cuLibraryLoadData);

API int cuLibraryLoadFromFile(Module **module, const char *path) {
    *module = module_from_file(path);
    return *module ? SUCCESS : FILE_NOT_FOUND;
}
ALIAS(cudaLibraryLoadFromFile, cuLibraryLoadFromFile);

API int cuModuleGetFunction(void **function, const Module *module, const char *name) {
    *function = new_handle();
    add_kernel(*function, (Kernel){.name = strdup(name), .library = module->library, .choice = &module->choice});
    return SUCCESS;
}
ALIAS(cuLibraryGetKernel, cuModuleGetFunction);
ALIAS(cudaLibraryGetKernel, cuModuleGetFunction);

API int cuModuleGetLoadingMode(int *mode) {
    enum { LAZY = 2 };
    *mode = LAZY;
    return SUCCESS;
}
