/* How kernels and device variables arrive: registered by a library as it loads, or loaded or linked by the program. */
#include "simulator.h"

API Module *__cudaRegisterFatBinary(const void *fatbin) {
    Module *module = malloc(sizeof *module);
    *module = (Module){.image = fatbin};
    return module;
}

API void __cudaRegisterFunction(Module *module, const void *host_function, UNUSED char *device, const char *name) {
    add_kernel(host_function, name, module);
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
    CodeChoice *choice = malloc(sizeof *choice);
    *choice = choose_code(image);
    *module = (Module){.library = strdup(library), .choice = choice};
    if (choice->is_one_cubin) module->names = kernel_names(image);
    return module;
}

/* The contents end with zeros, as PTX must. */
static char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    *size = ftell(file);
    rewind(file);
    char *image = calloc(1, *size + 64);
    if (image && fread(image, 1, *size, file) != *size) {
        free(image);
        image = NULL;
    }
    fclose(file);
    return image;
}

static Module *module_from_file(const char *path) {
    size_t size;
    char *image = read_file(path, &size);
    Module *module = image ? new_module(image, path) : NULL;
    free(image);
    return module;
}

static int require_code(const Module *module) {
    if (!module) return FILE_NOT_FOUND;
    if (module->choice->capability) return SUCCESS;
    record_fault("no-kernel-image", "", module->library, module->choice->codes, "");
    return returned_directly(NO_KERNEL_IMAGE);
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

typedef struct Function {
    char *name;
    struct Function *next;
} Function;

/* A name always gives the same handle, since the attributes that were set belong to it. */
API int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (module->choice->is_one_cubin && !needs_of(module->choice, name)) return NOT_FOUND;
    pthread_mutex_lock(&lock);
    Function *found = module->functions;
    while (found && strcmp(found->name, name)) found = found->next;
    if (!found) {
        found = malloc(sizeof *found);
        *found = (Function){strdup(name), module->functions};
        module->functions = found;
        add_kernel(found, found->name, module);
    }
    pthread_mutex_unlock(&lock);
    *function = found;
    return SUCCESS;
}
ALIAS(cuLibraryGetKernel, cuModuleGetFunction);
ALIAS(cudaLibraryGetKernel, cuModuleGetFunction);

API int cuLibraryGetKernelCount(unsigned *count, const Module *module) {
    static bool recorded;
    if (!module->names) return not_simulated("the listing of a fatbin's kernels", CALLER, &recorded, NOT_SUPPORTED);
    for (*count = 0; module->names[*count];) ++*count;
    return SUCCESS;
}
ALIAS(cudaLibraryGetKernelCount, cuLibraryGetKernelCount);
ALIAS(cuModuleGetFunctionCount, cuLibraryGetKernelCount);

API int cuLibraryEnumerateKernels(Function **kernels, unsigned most, Module *module) {
    unsigned count;
    int error = cuLibraryGetKernelCount(&count, module);
    for (unsigned index = 0; !error && index < count && index < most; index++) {
        error = cuModuleGetFunction(&kernels[index], module, module->names[index]);
    }
    return error;
}
ALIAS(cudaLibraryEnumerateKernels, cuLibraryEnumerateKernels);
ALIAS(cuModuleEnumerateFunctions, cuLibraryEnumerateKernels);

API int cuModuleGetLoadingMode(int *mode) {
    enum { LAZY = 2 };
    *mode = LAZY;
    return SUCCESS;
}

/* Linking. Each input must have code for the GPU, and nothing is compiled. */

typedef struct {
    char *image;
    size_t size, inputs;
} Link;

CREATES_HANDLE(cuLinkCreate_v2)

API int cuLinkAddData_v2(Link *link, int type, const void *data, size_t size, const char *name) {
    /* The inputs of CUjitInputType that come after this are host objects, archives and NVVM IR. */
    enum { FATBIN = 2 };
    link->inputs++;
    if (type > FATBIN) return SUCCESS;
    free(link->image);
    link->image = memcpy(calloc(1, size + 64), data, size);
    link->size = size;
    return require_code(new_module(link->image, name ? name : library_at(CALLER)));
}

API int cuLinkAddFile_v2(Link *link, int type, const char *path) {
    size_t size;
    char *image = read_file(path, &size);
    int error = image ? cuLinkAddData_v2(link, type, image, size, path) : FILE_NOT_FOUND;
    free(image);
    return error;
}

/* A single input is its own result. Several give a module in which any kernel is found, with unknown limits. */
API int cuLinkComplete(Link *link, void **image, size_t *size) {
    static bool recorded;
    if (link->inputs != 1 || !link->image) {
        not_simulated("the linking of device code", CALLER, &recorded, SUCCESS);
        link->image = realloc(link->image, 64);
        link->size = snprintf(link->image, 64, ".target sm_%d\n", gpu()->capability) + 1;
    }
    *image = link->image;
    if (size) *size = link->size;
    return SUCCESS;
}

API int cuLinkDestroy(Link *link) {
    free(link->image);
    free(link);
    return SUCCESS;
}

/* Device variables. Each gets its memory when it is first used, and starts as zeros whatever its initializer. */

typedef struct Variable {
    const void *symbol;
    void *memory;
    size_t size;
    struct Variable *next;
} Variable;

static Variable *variables;

API void __cudaRegisterVar(UNUSED Module *module, const void *symbol, UNUSED char *address, UNUSED char *name,
                           UNUSED int is_extern, size_t size) {
    Variable *added = malloc(sizeof *added);
    *added = (Variable){symbol, NULL, size, variables};
    while (!__atomic_compare_exchange_n(&variables, &added->next, added, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
    }
}

static int find_variable(const void *symbol, Variable **found) {
    static bool recorded;
    Variable *variable = __atomic_load_n(&variables, __ATOMIC_ACQUIRE);
    while (variable && variable->symbol != symbol) variable = variable->next;
    if (!variable) return not_simulated("an unregistered device variable", symbol, &recorded, NOT_SUPPORTED);
    *found = variable;
    return variable->memory ? SUCCESS : reserve_on_device(&variable->memory, variable->size);
}

API int cudaGetSymbolAddress(void **address, const void *symbol) {
    Variable *variable;
    int error = find_variable(symbol, &variable);
    if (!error) *address = variable->memory;
    return runtime_result(error);
}

API int cudaGetSymbolSize(size_t *size, const void *symbol) {
    Variable *variable;
    int error = find_variable(symbol, &variable);
    if (!error) *size = variable->size;
    return runtime_result(error);
}

static int locate(char **address, const void *symbol, size_t size, size_t offset) {
    Variable *variable;
    int error = find_variable(symbol, &variable);
    if (error) return runtime_result(error);
    *address = (char *)variable->memory + offset;
    return runtime_result(offset > variable->size || size > variable->size - offset ? INVALID_VALUE : SUCCESS);
}

int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream);

API int cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size, size_t offset, UNUSED int direction,
                                Stream *stream) {
    char *to;
    int error = locate(&to, symbol, size, offset);
    return error ? error : cuMemcpyAsync(to, from, size, stream);
}

API int cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset) {
    return cudaMemcpyToSymbolAsync(symbol, from, size, offset, 0, NULL);
}

API int cudaMemcpyFromSymbolAsync(void *to, const void *symbol, size_t size, size_t offset, UNUSED int direction,
                                  Stream *stream) {
    char *from;
    int error = locate(&from, symbol, size, offset);
    return error ? error : cuMemcpyAsync(to, from, size, stream);
}

API int cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset) {
    return cudaMemcpyFromSymbolAsync(to, symbol, size, offset, 0, NULL);
}
