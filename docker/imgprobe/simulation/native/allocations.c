/* Follows the allocations of torch's caching allocator, to say what the memory was used for when it peaked.

   What an allocation is for is often learned after the peak. If it was made before the peak and is still alive, it was
   a part of it. */
#include "simulator.h"

/* hooks/memory.py has the same order. */
typedef enum { ACTIVATIONS, WEIGHTS, GRADIENTS, OPTIMIZER, OTHER, USE_COUNT } Use;
enum { BUCKETS = 1 << 16, CUDA_DEVICE_TYPE = 1 };

typedef struct Allocation {
    struct Allocation *next;
    const void *start;
    size_t size;
    uint64_t time;
    int device;
    Use use;
} Allocation;

typedef struct {
    size_t now[USE_COUNT], at_peak[USE_COUNT], peak, most_reserved;
    uint64_t peak_time;
} Totals;

typedef struct {
    int8_t type, index;
} TorchDevice;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *buckets[BUCKETS];
static Totals totals[MAX_DEVICES];
static uint64_t allocations_made, at_last_step;
static int device_with_new_peak = -1;

static Allocation **place_of(const void *start) {
    Allocation **place = &buckets[(uintptr_t)start * 0x9e3779b97f4a7c15 >> 48];
    while (*place && (*place)->start != start) place = &(*place)->next;
    return place;
}

static void follow(const void *start, int64_t change, size_t allocated, size_t reserved, int device) {
    Totals *own = &totals[device];
    Allocation **place = place_of(start), *old = *place;
    if (old) {
        totals[old->device].now[old->use] -= old->size;
        *place = old->next;
        free(old);
    }
    if (change <= 0) return;
    Allocation *made = malloc(sizeof *made);
    *made = (Allocation){*place, start, change, ++allocations_made, device, ACTIVATIONS};
    *place = made;
    own->now[ACTIVATIONS] += change;
    if (reserved > own->most_reserved) own->most_reserved = reserved;
    if (allocated <= own->peak) return;
    own->peak = allocated;
    own->peak_time = allocations_made;
    memcpy(own->at_peak, own->now, sizeof own->now);
    device_with_new_peak = device;
}

/* This is c10::reportMemoryUsageToProfiler, which torch's allocators call. */
#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
#define TEXT_OF(name) #name
#define NAME_OF(macro) TEXT_OF(macro)

API void REPORT(void *start, int64_t change, size_t allocated, size_t reserved, TorchDevice device) {
    static __typeof__(REPORT) *real;
    if (!real) real = (__typeof__(real))real_dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), NAME_OF(REPORT));
    if (real && real != REPORT) real(start, change, allocated, reserved, device);
    if (device.type != CUDA_DEVICE_TYPE || device.index < 0 || device.index >= MAX_DEVICES) return;
    pthread_mutex_lock(&lock);
    follow(start, change, allocated, reserved, device.index);
    pthread_mutex_unlock(&lock);
}

static void set_use(Allocation *allocation, Use use) {
    Totals *own = &totals[allocation->device];
    own->now[allocation->use] -= allocation->size;
    own->now[use] += allocation->size;
    if (allocation->time <= own->peak_time) {
        own->at_peak[allocation->use] -= allocation->size;
        own->at_peak[use] += allocation->size;
    }
    allocation->use = use;
}

/* The first use that is given stands. */
API void imgtool_name_use(const void *start, Use use) {
    pthread_mutex_lock(&lock);
    Allocation *allocation = *place_of(start);
    if (allocation && (allocation->use == ACTIVATIONS || allocation->use == OTHER)) set_use(allocation, use);
    pthread_mutex_unlock(&lock);
}

/* What has outlived a whole step is no activation. */
API void imgtool_end_step(void) {
    pthread_mutex_lock(&lock);
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
        for (Allocation *each = buckets[bucket]; each; each = each->next) {
            if (each->use == ACTIVATIONS && each->time <= at_last_step) set_use(each, OTHER);
        }
    }
    at_last_step = allocations_made;
    pthread_mutex_unlock(&lock);
}

bool has_new_peak(void) { return device_with_new_peak >= 0; }

/* Returns the device whose peak has risen since the last call, or -1. */
API int imgtool_take_new_peak(void) { return __atomic_exchange_n(&device_with_new_peak, -1, __ATOMIC_RELAXED); }

API size_t imgtool_peak(int device) { return totals[device].peak; }

API void imgtool_record_uses(int ordinal, const char *python_line) {
    pthread_mutex_lock(&lock);
    Totals own = totals[ordinal];
    pthread_mutex_unlock(&lock);
    const size_t *used = own.at_peak;
    record("uses", "%d\t%zu\t%zu %zu %zu %zu %zu\t%s", (int)(visible_device(ordinal) - gpu()), own.most_reserved,
           used[WEIGHTS], used[GRADIENTS], used[OPTIMIZER], used[ACTIVATIONS], used[OTHER], python_line);
}
