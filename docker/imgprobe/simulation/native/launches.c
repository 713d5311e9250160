/* A launch is checked as the real one is, and recorded. The kernel does not run. */
#include "simulator.h"

typedef struct {
    unsigned x, y, z;
} Dim;

/* This is how both cudaLaunchConfig_t and CUlaunchConfig begin, but for the width of the shared memory's size. */
typedef struct {
    Dim grid, block;
    size_t shared;
    Stream *stream;
} Launch;

typedef struct Entry {
    const void *handle;
    Kernel kernel;
    struct Entry *next;
} Entry;

/* The numbers of CUfunction_attribute. cudaFuncAttribute has the same ones. */
enum { MAX_THREADS = 0, REGISTERS = 4, PTX_VERSION = 5, BINARY_VERSION = 6, MAX_DYNAMIC_SHARED = 8, LAST_KNOWN = 15 };
/* A kernel's own needs are in compressed code, which is not read. These let it launch with the most threads. */
enum { ASSUMED_REGISTERS = 32, BUCKETS = 65521 };

static Entry *buckets[BUCKETS];

void add_kernel(const void *handle, Kernel kernel) {
    Entry *entry = malloc(sizeof *entry), **bucket = &buckets[(uintptr_t)handle % BUCKETS];
    *entry = (Entry){handle, kernel, *bucket};
    while (!__atomic_compare_exchange_n(bucket, &entry->next, entry, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
    }
}

static Kernel *find_kernel(const void *handle) {
    Entry *entry = __atomic_load_n(&buckets[(uintptr_t)handle % BUCKETS], __ATOMIC_ACQUIRE);
    while (entry && entry->handle != handle) entry = entry->next;
    if (!entry) {
        record("not-simulated", "%s\t%s", "a kernel that was never registered", library_at(handle));
        return NULL;
    }
    Kernel *kernel = &entry->kernel;
    if (!kernel->choice) {
        CodeChoice *choice = malloc(sizeof *choice);
        *choice = choose_code(kernel->image);
        kernel->library = library_at(kernel->image);
        __atomic_store_n(&kernel->choice, choice, __ATOMIC_RELEASE);
    }
    return kernel;
}

static int fault(const Kernel *kernel, const char *kind, const char *detail, int error) {
    record_fault(kind, kernel->name, kernel->library, kernel->choice->codes, detail);
    return error;
}

static int require_code(const Kernel *kernel) {
    if (!kernel) return NOT_SUPPORTED;
    return kernel->choice->capability ? SUCCESS : fault(kernel, "no-kernel-image", "", NO_KERNEL_IMAGE);
}

/* Only a launch through the runtime can fail unseen. An error of a query or of the driver counts as read. */
static int returned_directly(int error) {
    if (error) record("error-read", "%d", error);
    return error;
}

static int dynamic_shared_limit(const Kernel *kernel) {
    int plain = gpu()->attributes[SHARED_MEMORY_PER_BLOCK];
    return kernel->dynamic_shared_limit ? kernel->dynamic_shared_limit : plain;
}

static int too_much_shared(const Kernel *kernel, size_t wanted, int limit) {
    char detail[200];
    snprintf(detail, sizeof detail, "It asks for %zu bytes, and the limit is %d.", wanted, limit);
    return fault(kernel, "shared-memory", detail, INVALID_VALUE);
}

static bool fits(Dim size, int first_attribute) {
    const int *most = &gpu()->attributes[first_attribute];
    return size.x && size.y && size.z && size.x <= (unsigned)most[0] && size.y <= (unsigned)most[1] &&
           size.z <= (unsigned)most[2];
}

static int check_shape(const Kernel *kernel, Launch launch) {
    char detail[200];
    Dim grid = launch.grid, block = launch.block;
    int most = gpu()->attributes[MAX_THREADS_PER_BLOCK];
    if (!fits(block, MAX_BLOCK_X) || block.x * block.y * block.z > (unsigned)most) {
        snprintf(detail, sizeof detail, "Its block is %u x %u x %u threads, and the limit is %d in all.", block.x,
                 block.y, block.z, most);
        return fault(kernel, "threads", detail, INVALID_VALUE);
    }
    if (!fits(grid, MAX_GRID_X)) {
        snprintf(detail, sizeof detail, "Its grid is %u x %u x %u blocks.", grid.x, grid.y, grid.z);
        return fault(kernel, "grid", detail, INVALID_VALUE);
    }
    int limit = dynamic_shared_limit(kernel);
    return launch.shared > (size_t)limit ? too_much_shared(kernel, launch.shared, limit) : SUCCESS;
}

static int launch_kernel(const void *handle, Launch launch) {
    Kernel *kernel = find_kernel(handle);
    bool runs_now;
    int error = require_code(kernel);
    if (!error) error = check_shape(kernel, launch);
    if (!error) error = enqueue(launch.stream, &runs_now);
    if (error) return error;
    if (!kernel->launched) record("kernel", "%s\t%s", kernel->name, kernel->library);
    kernel->launched = true;
    note_uncomputed_work();
    return SUCCESS;
}

/* cuBLAS and cuDNN choose their own kernels, so there is nothing to check. */
int launch_in_library(const char *name, const char *library, bool *recorded) {
    if (!*recorded) record("library-call", "%s\t%s", name, library);
    *recorded = true;
    note_uncomputed_work();
    return SUCCESS;
}

/* The runtime */

/* Launches nest when an argument of one is computed by another. */
static __thread Launch pushed[8];
static __thread unsigned pushed_count;

API int __cudaPushCallConfiguration(Dim grid, Dim block, size_t shared, Stream *stream) {
    pushed[pushed_count++ % 8] = (Launch){grid, block, shared, stream};
    return SUCCESS;
}

API int __cudaPopCallConfiguration(Dim *grid, Dim *block, size_t *shared, Stream **stream) {
    Launch launch = pushed[--pushed_count % 8];
    *grid = launch.grid;
    *block = launch.block;
    *shared = launch.shared;
    *stream = launch.stream;
    return SUCCESS;
}

API int cudaLaunchKernel(const void *kernel, Dim grid, Dim block, UNUSED void **values, size_t shared, Stream *stream) {
    return runtime_result(launch_kernel(kernel, (Launch){grid, block, shared, stream}));
}
ALIAS(cudaLaunchCooperativeKernel, cudaLaunchKernel);

/* Only code that CUDA 13 compiled calls this, and its runtime passes on the driver's error for a bad shape. */
API int __cudaLaunchKernel(const void *kernel, Dim grid, Dim block, UNUSED void **values, size_t shared,
                           Stream *stream) {
    return runtime_result(launch_kernel(kernel, (Launch){grid, block, shared, stream}));
}

API int cudaLaunchKernelExC(const Launch *launch, const void *kernel) {
    return runtime_result(launch_kernel(kernel, *launch));
}

static int set_attribute(const void *handle, int attribute, int value) {
    /* Triton tries a later driver's attribute first, and relies on this error to fall back. */
    if (attribute > LAST_KNOWN) return INVALID_VALUE;
    Kernel *kernel = find_kernel(handle);
    int error = require_code(kernel), limit = gpu()->attributes[SHARED_MEMORY_OPT_IN];
    if (error || attribute != MAX_DYNAMIC_SHARED) return error;
    if (value > limit) return too_much_shared(kernel, value, limit);
    kernel->dynamic_shared_limit = value;
    return SUCCESS;
}

API int cudaFuncSetAttribute(const void *kernel, int attribute, int value) {
    return runtime_result(returned_directly(set_attribute(kernel, attribute, value)));
}
ALIAS(cudaKernelSetAttributeForDevice, cudaFuncSetAttribute);

typedef struct {
    size_t shared, constant, local;
    int max_threads, registers, ptx_version, binary_version, cache_mode, max_dynamic_shared, carveout, cluster[6];
} FunctionAttributes;

API int cudaFuncGetAttributes(FunctionAttributes *attributes, const void *handle) {
    const Kernel *kernel = find_kernel(handle);
    int error = require_code(kernel);
    if (error) return runtime_result(returned_directly(error));
    /* CUB dispatches on the versions, which are those of the chosen code and not of the GPU. */
    *attributes = (FunctionAttributes){
        .max_threads = gpu()->attributes[MAX_THREADS_PER_BLOCK],
        .registers = ASSUMED_REGISTERS,
        .ptx_version = kernel->choice->capability,
        .binary_version = kernel->choice->capability,
        .max_dynamic_shared = dynamic_shared_limit(kernel),
    };
    return SUCCESS;
}

static int smaller(int first, int second) { return first < second ? first : second; }

API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, UNUSED void *kernel, int threads, size_t shared) {
    const int *attributes = gpu()->attributes;
    *blocks = attributes[MAX_BLOCKS_PER_MULTIPROCESSOR];
    if (threads > 0) *blocks = smaller(*blocks, attributes[MAX_THREADS_PER_MULTIPROCESSOR] / threads);
    if (shared) *blocks = smaller(*blocks, attributes[SHARED_MEMORY_PER_MULTIPROCESSOR] / shared);
    return SUCCESS;
}
ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor);
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessor, cudaOccupancyMaxActiveBlocksPerMultiprocessor);
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor);

enum { PORTABLE_CLUSTER_SIZE = 8 };

API int cudaOccupancyMaxActiveClusters(int *clusters) {
    *clusters = gpu()->attributes[MULTIPROCESSORS] / PORTABLE_CLUSTER_SIZE;
    return SUCCESS;
}
ALIAS(cuOccupancyMaxActiveClusters, cudaOccupancyMaxActiveClusters);

API int cudaOccupancyMaxPotentialClusterSize(int *size) {
    *size = PORTABLE_CLUSTER_SIZE;
    return SUCCESS;
}
ALIAS(cuOccupancyMaxPotentialClusterSize, cudaOccupancyMaxPotentialClusterSize);

/* The driver */

API int cuLaunchKernel(const void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared, Stream *stream) {
    Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, stream};
    return returned_directly(launch_kernel(kernel, launch));
}
ALIAS(cuLaunchCooperativeKernel, cuLaunchKernel);

API int cuLaunchKernelEx(const Launch *configuration, const void *kernel) {
    Launch launch = *configuration;
    launch.shared = (unsigned)launch.shared;
    return returned_directly(launch_kernel(kernel, launch));
}

API int cuFuncSetAttribute(const void *kernel, int attribute, int value) {
    return returned_directly(set_attribute(kernel, attribute, value));
}

API int cuKernelSetAttribute(int attribute, int value, const void *kernel) {
    return cuFuncSetAttribute(kernel, attribute, value);
}

API int cuFuncGetAttribute(int *value, int attribute, const void *handle) {
    const Kernel *kernel = find_kernel(handle);
    int error = require_code(kernel);
    if (error) return returned_directly(error);
    switch (attribute) {
    case MAX_THREADS: *value = gpu()->attributes[MAX_THREADS_PER_BLOCK]; break;
    case REGISTERS: *value = ASSUMED_REGISTERS; break;
    case PTX_VERSION:
    case BINARY_VERSION: *value = kernel->choice->capability; break;
    case MAX_DYNAMIC_SHARED: *value = dynamic_shared_limit(kernel); break;
    default: *value = 0;
    }
    return SUCCESS;
}
ALIAS(cuKernelGetAttribute, cuFuncGetAttribute);
