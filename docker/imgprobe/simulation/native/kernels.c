/* The kernels that a process knows: their attributes, and how many of their blocks fit on the GPU at once. */
#include "simulator.h"

#include <stdarg.h>

typedef struct Entry {
    const void *handle;
    Kernel kernel;
    struct Entry *next;
} Entry;

/* The numbers of CUfunction_attribute. cudaFuncAttribute has the same ones, but for the last. */
enum { MAX_THREADS, STATIC_SHARED, LOCAL = 3, REGISTERS, PTX_VERSION, BINARY_VERSION, MAX_DYNAMIC_SHARED = 8 };
enum { NEEDS_CLUSTER = 10, CLUSTER_X, CLUSTER_Y, CLUSTER_Z, ALLOWS_LARGE_CLUSTER, SHARED_MODE = 17 };
enum { RUNTIMES_SHARED_MODE = 16 };
/* CUsharedMemoryMode and CUlaunchAttributePortableClusterMode both begin with these. */
enum { AS_THE_KERNEL_SAYS, PORTABLE, NON_PORTABLE };
/* Where a kernel's registers are unknown, these let it launch with the most threads. */
enum { ASSUMED_REGISTERS = 32, WARP = 32, BUCKETS = 65521 };

static Entry *buckets[BUCKETS];

void add_kernel(const void *handle, const char *name, Module *module) {
    Entry *entry = malloc(sizeof *entry), **bucket = &buckets[(uintptr_t)handle % BUCKETS];
    *entry = (Entry){handle, {.name = name, .module = module}, *bucket};
    while (!__atomic_compare_exchange_n(bucket, &entry->next, entry, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
    }
}

/* Each module is unpacked once, and each kernel is looked up in it once. */
static void load(Kernel *kernel) {
    static const Needs unknown;
    Module *module = kernel->module;
    if (!__atomic_load_n(&module->choice, __ATOMIC_ACQUIRE)) {
        CodeChoice *choice = malloc(sizeof *choice);
        *choice = choose_code(module->image);
        module->library = library_at(module->image);
        __atomic_store_n(&module->choice, choice, __ATOMIC_RELEASE);
    }
    const Needs *needs = needs_of(module->choice, kernel->name);
    __atomic_store_n(&kernel->needs, needs ? needs : &unknown, __ATOMIC_RELEASE);
}

int kernel_fault(const Kernel *kernel, const char *kind, int error, const char *format, ...) {
    char detail[300];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    record_fault(kind, kernel->name, kernel->module->library, kernel->module->choice->codes, detail);
    return error;
}

/* Succeeds only if the kernel has code for the GPU. */
int find_kernel(const void *handle, Kernel **kernel) {
    Entry *entry = __atomic_load_n(&buckets[(uintptr_t)handle % BUCKETS], __ATOMIC_ACQUIRE);
    while (entry && entry->handle != handle) entry = entry->next;
    if (!entry) {
        bool recorded = false;
        return not_simulated("a kernel that was never registered", handle, &recorded, NOT_SUPPORTED);
    }
    *kernel = &entry->kernel;
    if (!__atomic_load_n(&entry->kernel.needs, __ATOMIC_ACQUIRE)) load(*kernel);
    if (entry->kernel.module->choice->capability) return SUCCESS;
    return kernel_fault(*kernel, "no-kernel-image", NO_KERNEL_IMAGE, "%s", "");
}

/* Limits */

static int smaller(int first, int second) { return first < second ? first : second; }

static int registers_of(const Kernel *kernel) {
    return kernel->needs->registers ? kernel->needs->registers : ASSUMED_REGISTERS;
}

/* As in cuda_occupancy.h: a multiprocessor has four parts, and each gives a warp its registers 256 at a time. */
int threads_that_registers_allow(const Kernel *kernel) {
    int in_each_part = gpu()->attributes[REGISTERS_PER_MULTIPROCESSOR] / 4;
    return in_each_part / round_up(registers_of(kernel) * WARP, 256) * 4 * WARP;
}

static int max_threads(const Kernel *kernel) {
    int most = smaller(gpu()->attributes[MAX_THREADS_PER_BLOCK], threads_that_registers_allow(kernel));
    int bound = volume(kernel->needs->block) ? (int)volume(kernel->needs->block) : kernel->needs->max_threads;
    return bound ? smaller(most, bound) : most;
}

/* `mode` is the launch's own, which overrides the kernel's. */
int dynamic_shared_limit(const Kernel *kernel, int mode) {
    const int *attributes = gpu()->attributes;
    if (mode == AS_THE_KERNEL_SAYS) mode = kernel->shared_mode;
    if (mode == AS_THE_KERNEL_SAYS && kernel->dynamic_shared_limit) return kernel->dynamic_shared_limit;
    int total = attributes[mode < NON_PORTABLE ? SHARED_MEMORY_PER_BLOCK : SHARED_MEMORY_OPT_IN];
    if (mode > NON_PORTABLE && attributes[OVERSIZED_SHARED_MEMORY]) total = attributes[OVERSIZED_SHARED_MEMORY];
    return total > kernel->needs->shared ? total - kernel->needs->shared : 0;
}

int too_much_shared(const Kernel *kernel, size_t wanted, int limit) {
    char beside[100] = "";
    if (kernel->needs->shared) snprintf(beside, sizeof beside, " beside its %d static ones", kernel->needs->shared);
    return kernel_fault(kernel, "shared-memory", INVALID_VALUE, "It asks for %zu bytes, and the limit is %d%s.", wanted,
                        limit, beside);
}

Dim required_cluster(const Kernel *kernel) {
    return volume(kernel->needs->cluster) ? kernel->needs->cluster : kernel->cluster;
}

int largest_cluster(const Kernel *kernel, int mode) {
    if (!gpu()->attributes[HAS_CLUSTERS]) return 1;
    bool may_be_large = mode == AS_THE_KERNEL_SAYS ? kernel->allows_large_cluster : mode == NON_PORTABLE;
    int most = may_be_large ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
    return kernel->needs->max_cluster ? smaller(most, kernel->needs->max_cluster) : most;
}

/* Barriers and tensor memory are left out, so a real multiprocessor never holds more than this. */
int resident_blocks(const Kernel *kernel, size_t threads, size_t shared) {
    const int *attributes = gpu()->attributes;
    if (threads > (size_t)attributes[MAX_THREADS_PER_BLOCK]) return 0;
    int room = smaller(attributes[MAX_THREADS_PER_MULTIPROCESSOR], threads_that_registers_allow(kernel));
    int blocks = smaller(attributes[MAX_BLOCKS_PER_MULTIPROCESSOR], room / round_up(threads ? threads : 1, WARP));
    size_t each = round_up(shared + kernel->needs->shared + attributes[RESERVED_SHARED_MEMORY], 128);
    size_t all = attributes[SHARED_MEMORY_PER_MULTIPROCESSOR];
    if (each > all && attributes[OVERSIZED_SHARED_MEMORY]) {
        all = attributes[OVERSIZED_SHARED_MEMORY] + attributes[RESERVED_SHARED_MEMORY];
    }
    return smaller(blocks, all / each);
}

/* Attributes */

static int set_attribute(Kernel *kernel, int attribute, int value) {
    int limit = dynamic_shared_limit(kernel, NON_PORTABLE);
    bool is_cluster_size = attribute >= CLUSTER_X && attribute <= CLUSTER_Z;
    if (is_cluster_size && volume(kernel->needs->cluster)) return NOT_PERMITTED;
    switch (attribute) {
    case MAX_DYNAMIC_SHARED:
        if (value > limit) return too_much_shared(kernel, value, limit);
        kernel->dynamic_shared_limit = value;
        break;
    case NEEDS_CLUSTER: kernel->needs_cluster = value; break;
    case CLUSTER_X: kernel->cluster.x = value; break;
    case CLUSTER_Y: kernel->cluster.y = value; break;
    case CLUSTER_Z: kernel->cluster.z = value; break;
    case ALLOWS_LARGE_CLUSTER: kernel->allows_large_cluster = value; break;
    case SHARED_MODE: kernel->shared_mode = value; break;
    }
    return attribute > SHARED_MODE ? INVALID_VALUE : SUCCESS;
}

API int cuFuncSetAttribute(const void *handle, int attribute, int value) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    return returned_directly(error ? error : set_attribute(kernel, attribute, value));
}

API int cuKernelSetAttribute(int attribute, int value, const void *kernel) {
    return cuFuncSetAttribute(kernel, attribute, value);
}

API int cudaFuncSetAttribute(const void *kernel, int attribute, int value) {
    if (attribute == RUNTIMES_SHARED_MODE) attribute = SHARED_MODE;
    return runtime_result(cuFuncSetAttribute(kernel, attribute, value));
}
ALIAS(cudaKernelSetAttributeForDevice, cudaFuncSetAttribute);

static int get_attribute(const Kernel *kernel, int attribute) {
    switch (attribute) {
    case MAX_THREADS: return max_threads(kernel);
    case STATIC_SHARED: return kernel->needs->shared;
    case LOCAL: return kernel->needs->local;
    case REGISTERS: return registers_of(kernel);
    /* CUB dispatches on the versions, which are those of the chosen code and not of the GPU. */
    case PTX_VERSION:
    case BINARY_VERSION: return kernel->module->choice->capability;
    case MAX_DYNAMIC_SHARED: return dynamic_shared_limit(kernel, AS_THE_KERNEL_SAYS);
    case NEEDS_CLUSTER: return kernel->needs_cluster || kernel->needs->needs_cluster;
    case CLUSTER_X: return required_cluster(kernel).x;
    case CLUSTER_Y: return required_cluster(kernel).y;
    case CLUSTER_Z: return required_cluster(kernel).z;
    case ALLOWS_LARGE_CLUSTER: return kernel->allows_large_cluster;
    case SHARED_MODE: return kernel->shared_mode;
    default: return 0;
    }
}

API int cuFuncGetAttribute(int *value, int attribute, const void *handle) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (!error) *value = get_attribute(kernel, attribute);
    return returned_directly(error);
}
ALIAS(cuKernelGetAttribute, cuFuncGetAttribute);

/* cudaFuncAttributes has the driver's attributes up to CLUSTER_Z, with the three sizes moved to the front. */
typedef struct {
    size_t sizes[3];
    int max_threads, others[CLUSTER_Z - LOCAL], scheduling, allows_large_cluster;
} FunctionAttributes;

API int cudaFuncGetAttributes(FunctionAttributes *attributes, const void *handle) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (error) return runtime_result(returned_directly(error));
    *attributes = (FunctionAttributes){.sizes = {kernel->needs->shared, 0, kernel->needs->local},
                                       .max_threads = max_threads(kernel),
                                       .allows_large_cluster = kernel->allows_large_cluster};
    for (int each = REGISTERS; each <= CLUSTER_Z; each++) {
        attributes->others[each - REGISTERS] = get_attribute(kernel, each);
    }
    return SUCCESS;
}

API int cuFuncGetName(const char **name, const void *handle) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (!error) *name = kernel->name;
    return returned_directly(error);
}
ALIAS(cuKernelGetName, cuFuncGetName);
ALIAS(cudaFuncGetName, cuFuncGetName);

/* Occupancy */

static int occupancy(const Kernel *kernel, int threads, size_t shared) {
    bool may_launch = shared <= (size_t)dynamic_shared_limit(kernel, AS_THE_KERNEL_SAYS);
    return may_launch ? resident_blocks(kernel, threads, shared) : 0;
}

API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *handle, int threads, size_t shared) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    *blocks = error ? 0 : occupancy(kernel, threads, shared);
    return returned_directly(error);
}
ALIAS(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxActiveBlocksPerMultiprocessor);

API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int threads, size_t shared) {
    return runtime_result(cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared));
}
ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor);

API int cuOccupancyAvailableDynamicSMemPerBlock(size_t *shared, const void *handle, int blocks, int threads) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (error) return returned_directly(error);
    *shared = dynamic_shared_limit(kernel, AS_THE_KERNEL_SAYS);
    while (*shared && resident_blocks(kernel, threads, *shared) < blocks) --*shared;
    return SUCCESS;
}
ALIAS(cudaOccupancyAvailableDynamicSMemPerBlock, cuOccupancyAvailableDynamicSMemPerBlock);

/* Finds the largest block of those that keep the most threads resident. */
API int cuOccupancyMaxPotentialBlockSize(int *grid, int *block, const void *handle, size_t (*shared_for)(int),
                                         size_t shared, int limit) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel), best = 0;
    if (error) return returned_directly(error);
    limit = limit ? smaller(limit, max_threads(kernel)) : max_threads(kernel);
    *grid = *block = 0;
    for (int whole_warps = round_up(limit, WARP); whole_warps > 0; whole_warps -= WARP) {
        int threads = smaller(whole_warps, limit);
        int blocks = occupancy(kernel, threads, shared_for ? shared_for(threads) : shared);
        if (blocks * threads <= best) continue;
        best = blocks * threads;
        *block = threads;
        *grid = blocks * gpu()->attributes[MULTIPROCESSORS];
    }
    return SUCCESS;
}
ALIAS(cuOccupancyMaxPotentialBlockSizeWithFlags, cuOccupancyMaxPotentialBlockSize);

/* A real GPU may hold a few less, since a cluster must lie within one group of multiprocessors. */
static int active_clusters(int *clusters, const void *handle, Launch launch) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (error) return returned_directly(error);
    int size = volume(launch.cluster) ? volume(launch.cluster) : volume(required_cluster(kernel));
    int blocks = resident_blocks(kernel, volume(launch.block), launch.shared);
    *clusters = size > LARGEST_CLUSTER ? 0 : gpu()->attributes[MULTIPROCESSORS] / (size ? size : 1) * blocks;
    return SUCCESS;
}

API int cuOccupancyMaxActiveClusters(int *clusters, const void *kernel, const void *configuration) {
    return active_clusters(clusters, kernel, read_configuration(configuration, true));
}

API int cudaOccupancyMaxActiveClusters(int *clusters, const void *kernel, const void *configuration) {
    return runtime_result(active_clusters(clusters, kernel, read_configuration(configuration, false)));
}

API int cudaOccupancyMaxPotentialClusterSize(int *size, const void *handle) {
    Kernel *kernel;
    int error = find_kernel(handle, &kernel);
    if (error) return runtime_result(returned_directly(error));
    int required = volume(required_cluster(kernel));
    *size = required ? required : largest_cluster(kernel, AS_THE_KERNEL_SAYS);
    return SUCCESS;
}
ALIAS(cuOccupancyMaxPotentialClusterSize, cudaOccupancyMaxPotentialClusterSize);
