/* Device memory is address space of the host, which takes real memory only where it is written. */
#include "simulator.h"

#include <sys/mman.h>
#include <unistd.h>

/* These are the numbers of cudaMemoryType. */
typedef enum { UNREGISTERED, HOST, DEVICE, MANAGED } MemoryType;

typedef struct {
    char *start;
    size_t size, charged;
    MemoryType type;
    int device;
    bool owned; /* Registered host memory belongs to the program. */
} Block;

#define GRANULARITY ((size_t)2 << 20)
/* A job that leaks memory must still end. */
#define MOST_OVERDRAWN 32

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static size_t block_count, used[MAX_DEVICES], peak[MAX_DEVICES], overdraft[MAX_DEVICES];
static __thread bool may_overdraw;

size_t memory_in_use(int ordinal) {
    size_t size = gpu()->context_memory + used[ordinal];
    return size < gpu()->memory ? size : gpu()->memory;
}

/* While this is set, the GPU grows by what an allocation lacks. So its size ends as the least that the job needs. */
API void imgtool_allow_overdraft(bool is_allowed) { may_overdraw = is_allowed; }

static int charge(int ordinal, size_t size) {
    if (!visible_device(ordinal)) return NO_DEVICE;
    int index = visible_device(ordinal) - gpu();
    pthread_mutex_lock(&lock);
    size_t in_use = gpu()->context_memory + used[ordinal], available = gpu()->memory + overdraft[ordinal] - in_use;
    if (size > available && may_overdraw && size <= MOST_OVERDRAWN * gpu()->memory - in_use) {
        if (!overdraft[ordinal]) record("overdraft", "%zu", size);
        overdraft[ordinal] += size - available;
        available = size;
    }
    if (size <= available) used[ordinal] += size;
    if (used[ordinal] > peak[ordinal]) {
        peak[ordinal] = used[ordinal];
        record("memory", "%d\t%zu", index, in_use + size);
    }
    bool is_overdrawn = overdraft[ordinal];
    pthread_mutex_unlock(&lock);
    if (size <= available) return SUCCESS;
    if (is_overdrawn) return OUT_OF_MEMORY;
    /* Python is not asked for its line: the caller has its allocator's lock, which another thread may be waiting for. */
    record("fault", "out-of-memory\t\t\t\tIt asked for %.2f GiB when %.2f GiB was free.\t", size / 0x1p30,
           available / 0x1p30);
    return OUT_OF_MEMORY;
}

static void refund(int ordinal, size_t size) {
    pthread_mutex_lock(&lock);
    used[ordinal] -= size;
    pthread_mutex_unlock(&lock);
}

static void add_block(Block block) {
    pthread_mutex_lock(&lock);
    blocks = realloc(blocks, (block_count + 1) * sizeof *blocks);
    blocks[block_count++] = block;
    pthread_mutex_unlock(&lock);
}

/* Returns the block around the address, or one of the type UNREGISTERED. */
static Block find_block(const void *pointer, bool remove) {
    Block found = {0};
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < block_count; index++) {
        if ((uintptr_t)pointer - (uintptr_t)blocks[index].start >= blocks[index].size) continue;
        found = blocks[index];
        if (remove) blocks[index] = blocks[--block_count];
        break;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

bool is_device_memory(const void *pointer) { return find_block(pointer, false).type >= DEVICE; }

static int map(void **pointer, size_t size, MemoryType type, size_t charged) {
    *pointer = NULL;
    if (!size) return SUCCESS;
    size_t length = round_up(size, getpagesize());
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *mapped = mmap(NULL, length + GRANULARITY, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapped == MAP_FAILED) {
        record("not-simulated", "%s\t", "an allocation for which the host refused address space");
        refund(current_device, charged);
        return NOT_SUPPORTED;
    }
    char *start = (char *)round_up((uintptr_t)mapped, GRANULARITY);
    if (start > mapped) munmap(mapped, start - mapped);
    munmap(start + length, mapped + GRANULARITY - start);
    madvise(start, length, MADV_NOHUGEPAGE);
    madvise(start, length, MADV_DONTDUMP);
    add_block((Block){start, size, charged, type, current_device, true});
    *pointer = start;
    return SUCCESS;
}

int allocate_on_device(void **pointer, size_t size) {
    int error = charge(current_device, size);
    return error ? error : map(pointer, size, DEVICE, size);
}

/* This memory is not counted, and outlives a reset. */
int reserve_on_device(void **pointer, size_t size) { return map(pointer, size, DEVICE, 0); }

int release(void *pointer) {
    if (!pointer) return SUCCESS;
    Block block = find_block(pointer, true);
    if (block.type == UNREGISTERED) return INVALID_VALUE;
    if (block.owned) munmap(block.start, block.size);
    refund(block.device, block.charged);
    return SUCCESS;
}

/* Whole pages are given back to the host, and read as zeros afterwards. */
void clear_memory(void *pointer, size_t size) {
    size_t page = getpagesize(), head = round_up((uintptr_t)pointer, page) - (uintptr_t)pointer;
    if (size < 16 * page || !is_device_memory(pointer)) {
        memset(pointer, 0, size);
        return;
    }
    size_t middle = (size - head) / page * page;
    memset(pointer, 0, head);
    madvise((char *)pointer + head, middle, MADV_DONTNEED);
    memset((char *)pointer + head + middle, 0, size - head - middle);
}

API void imgtool_clear_memory(void *pointer, size_t size) { clear_memory(pointer, size); }

API int cuMemAlloc_v2(void **pointer, size_t size) {
    int error = forbid_during_capture("cudaMalloc");
    return error ? error : allocate_on_device(pointer, size);
}

API int cudaMalloc(void **pointer, size_t size) { return runtime_result(cuMemAlloc_v2(pointer, size)); }

API int cudaMallocAsync(void **pointer, size_t size) { return runtime_result(allocate_on_device(pointer, size)); }
ALIAS(cudaMallocFromPoolAsync, cudaMallocAsync);
ALIAS(cuMemAllocAsync, cudaMallocAsync);

/* Managed memory may be larger than the GPU's, so it is not counted. */
API int cudaMallocManaged(void **pointer, size_t size) {
    int error = forbid_during_capture("cudaMallocManaged");
    return error ? error : runtime_result(map(pointer, size, MANAGED, 0));
}
ALIAS(cuMemAllocManaged, cudaMallocManaged);

API int cudaHostAlloc(void **pointer, size_t size) {
    int error = forbid_during_capture("cudaHostAlloc, as in .pin_memory()");
    return error ? error : runtime_result(map(pointer, size, HOST, 0));
}
ALIAS(cudaMallocHost, cudaHostAlloc);
ALIAS(cuMemHostAlloc, cudaHostAlloc);
ALIAS(cuMemAllocHost_v2, cudaHostAlloc);

API int cudaHostRegister(void *pointer, size_t size) {
    add_block((Block){pointer, size, 0, HOST, current_device, false});
    return SUCCESS;
}
ALIAS(cuMemHostRegister_v2, cudaHostRegister);

API int cudaFreeAsync(void *pointer) { return runtime_result(release(pointer)); }
ALIAS(cudaHostUnregister, cudaFreeAsync);
ALIAS(cuMemFreeAsync, cudaFreeAsync);
ALIAS(cuMemHostUnregister, cudaFreeAsync);
ALIAS(cuMemAddressFree, cudaFreeAsync);

API int cudaFree(void *pointer) {
    int error = pointer ? forbid_during_capture("cudaFree") : SUCCESS;
    return error ? error : cudaFreeAsync(pointer);
}
ALIAS(cudaFreeHost, cudaFree);
ALIAS(cuMemFree_v2, cudaFree);
ALIAS(cuMemFreeHost, cudaFree);

/* Addresses that were only reserved are no part of the context, and outlive it. */
API int cuDevicePrimaryCtxReset_v2(int ordinal) {
    pthread_mutex_lock(&lock);
    for (size_t index = block_count; index--;) {
        Block block = blocks[index];
        if (block.device != ordinal || (block.type == DEVICE && !block.charged)) continue;
        if (block.owned) munmap(block.start, block.size);
        used[ordinal] -= block.charged;
        blocks[index] = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

API int cudaDeviceReset(void) { return cuDevicePrimaryCtxReset_v2(current_device); }

API int cudaHostGetDevicePointer(void **on_device, void *on_host) {
    *on_device = on_host;
    return SUCCESS;
}
ALIAS(cuMemHostGetDevicePointer_v2, cudaHostGetDevicePointer);

API int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = gpu()->memory;
    *available = *total - memory_in_use(current_device);
    return SUCCESS;
}
ALIAS(cuMemGetInfo_v2, cudaMemGetInfo);

CREATES_HANDLE(cudaDeviceGetDefaultMemPool)
CREATES_HANDLE(cudaDeviceGetMemPool)

/* Virtual memory, which torch's expandable segments use */

typedef struct {
    size_t size;
    int device;
} PhysicalMemory;

typedef struct {
    int type, handle_types, location_type, device;
} AllocationProperties;

API int cuMemGetAllocationGranularity(size_t *granularity) {
    *granularity = GRANULARITY;
    return SUCCESS;
}

API int cuMemAddressReserve(void **pointer, size_t size) { return reserve_on_device(pointer, size); }

API int cuMemCreate(PhysicalMemory **handle, size_t size, const AllocationProperties *properties) {
    int error = charge(properties->device, size);
    if (error) return error;
    *handle = malloc(sizeof **handle);
    **handle = (PhysicalMemory){size, properties->device};
    return SUCCESS;
}

API int cuMemRelease(PhysicalMemory *handle) {
    refund(handle->device, handle->size);
    free(handle);
    return SUCCESS;
}

API int cuMemUnmap(void *pointer, size_t size) {
    clear_memory(pointer, size);
    return SUCCESS;
}

/* Pointers */

typedef struct {
    int type, device;
    void *on_device, *on_host;
} PointerAttributes;

API int cudaPointerGetAttributes(PointerAttributes *attributes, void *pointer) {
    enum { INVALID_DEVICE_ID = -2 };
    Block block = find_block(pointer, false);
    attributes->type = block.type;
    attributes->device = block.type == UNREGISTERED ? INVALID_DEVICE_ID : block.device;
    attributes->on_device = block.type == UNREGISTERED ? NULL : pointer;
    attributes->on_host = block.type == DEVICE ? NULL : pointer;
    return SUCCESS;
}

API int cuMemGetAddressRange_v2(void **start, size_t *size, void *pointer) {
    Block block = find_block(pointer, false);
    if (start) *start = block.start;
    if (size) *size = block.size;
    return block.type == UNREGISTERED ? NOT_FOUND : SUCCESS;
}

int cuDevicePrimaryCtxRetain(char **context, int ordinal);

static int describe_pointer(void *value, int attribute, void *pointer, Block block) {
    enum { CONTEXT = 1, TYPE = 2, ON_DEVICE = 3, ON_HOST = 4, IS_MANAGED = 8, ORDINAL = 9, START = 11, SIZE = 12 };
    static bool recorded;
    switch (attribute) {
    case CONTEXT: return cuDevicePrimaryCtxRetain(value, block.device);
    case TYPE: *(int *)value = block.type == MANAGED ? DEVICE : block.type; break;
    case ON_DEVICE:
    case ON_HOST: *(void **)value = block.type == UNREGISTERED ? NULL : pointer; break;
    case IS_MANAGED: *(bool *)value = block.type == MANAGED; break;
    case ORDINAL: *(int *)value = block.device; break;
    case START: *(void **)value = block.start; break;
    case SIZE: *(size_t *)value = block.size; break;
    default: return not_simulated("an attribute of cuPointerGetAttribute", NULL, &recorded, NOT_SUPPORTED);
    }
    return SUCCESS;
}

API int cuPointerGetAttribute(void *value, int attribute, void *pointer) {
    Block block = find_block(pointer, false);
    return block.type == UNREGISTERED ? INVALID_VALUE : describe_pointer(value, attribute, pointer, block);
}

API int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, void *pointer) {
    Block block = find_block(pointer, false);
    int error = SUCCESS;
    for (unsigned index = 0; index < count && !error; index++) {
        error = describe_pointer(values[index], attributes[index], pointer, block);
    }
    return error;
}
