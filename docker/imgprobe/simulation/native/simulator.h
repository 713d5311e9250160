/* What the simulator's files share. The types and numbers are those of NVIDIA's public API reference. */
#ifndef SIMULATOR_H
#define SIMULATOR_H

#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An entry point declares only the leading parameters that it needs. entry_points.py looks for these three macros. */
#define API __attribute__((visibility("default")))
#define ALIAS(name, target) extern API __typeof__(target) name __attribute__((alias(#target)))
#define CREATES_HANDLE(name) \
    API int name(void **handle) { \
        *handle = new_handle(); \
        return SUCCESS; \
    }
#define UNUSED __attribute__((unused))
#define CALLER __builtin_return_address(0)

/* The runtime and the driver give these errors the same numbers. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    NO_KERNEL_IMAGE = 209,
    FILE_NOT_FOUND = 301,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    OUT_OF_RESOURCES = 701,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    CAPTURE_WRONG_THREAD = 908,
    INVALID_CLUSTER_SIZE = 912,
};

enum {
    MAX_THREADS_PER_BLOCK = 1,
    MAX_BLOCK_X = 2,
    MAX_GRID_X = 5,
    SHARED_MEMORY_PER_BLOCK = 8,
    MULTIPROCESSORS = 16,
    PCI_BUS = 33,
    MAX_THREADS_PER_MULTIPROCESSOR = 39,
    CAPABILITY_MAJOR = 75,
    CAPABILITY_MINOR = 76,
    SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    REGISTERS_PER_MULTIPROCESSOR = 82,
    SHARED_MEMORY_OPT_IN = 97,
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106,
    RESERVED_SHARED_MEMORY = 111,
    HAS_CLUSTERS = 120,
    HAS_TENSOR_MAPS = 127,
    OVERSIZED_SHARED_MEMORY = 150,
    ATTRIBUTE_COUNT = 256,
    MAX_DEVICES = 16,
};

/* Larger buffers are copied and exchanged only as hooks/values/ decides, so that they take no host memory. */
#define LARGEST_COPY ((size_t)16 << 20)

typedef struct {
    unsigned x, y, z;
} Dim;

static inline uint64_t volume(Dim size) { return (uint64_t)size.x * size.y * size.z; }
static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* devices.c. hardware.py writes one of these for each device. */
typedef struct {
    uint64_t memory, context_memory;
    char name[256], uuid[16], uuid_text[48], bus_id[16], driver[16];
    int cuda_version, capability;
    int attributes[ATTRIBUTE_COUNT];
    char properties_12[1032], properties_13[1008];
} Device;

extern __thread int current_device;
int installed_count(void);
const Device *installed_device(int index);
int visible_count(void);
const Device *visible_device(int ordinal);
const Device *gpu(void);

/* events.c */
void *new_handle(void);
const char *scratch_folder(void);
const char *library_at(const void *address);
void record(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool is_python_thread(void);
void python_line(char *text, size_t size);
void note_doubt(const char *kind, const char *name);
void record_fault(const char *kind, const char *kernel, const char *library, const char *codes, const char *detail);
int not_simulated(const char *name, const void *caller, bool *recorded, int error);

/* values.c. hooks/values/ has the same numbers for how real a message's values are. */
enum { UNKNOWN_ORIGIN = -1, REAL, DOUBTFUL, INVENTED, NOT_SENT };
void note_uncomputed_work(void);
bool note_read_by_host(void);
bool hooks_see_uploads(void);
bool hooks_write_result(void);
int origin_to_send(size_t size);
void note_received(int origin);

/* runtime.c */
int runtime_result(int error);
int returned_directly(int error);

/* lookup.c. entry_points.py generates the table, sorted by name. */
typedef struct {
    const char *name;
    void (*function)(void);
    bool modelled;
} EntryPoint;

extern const EntryPoint entry_points[];
extern const size_t entry_point_count;
void *real_dlsym(void *handle, const char *name);

/* Declares `real`, the function that the simulator's function of that name hides. */
#define FIND_REAL(name) \
    static __typeof__(name) *real; \
    if (!real) real = (__typeof__(name) *)real_dlsym(RTLD_NEXT, #name)

/* allocations.c, stand_ins.c and sparse_files.c */
bool has_new_peak(void);
bool is_large_job(void);
size_t before_zeros(const char *data, size_t size);

/* checkpoints.c and surroundings.c. `other` has room for PATH_MAX bytes, and may be what is returned. */
const char *path_to_open(int folder, const char *path, bool replaces, char *other);
bool seems_removed(const char *path);
void note_with_line(const char *kind, const char *subject, int *count);

/* compiles.c */
void *timed_nvrtc(void *real);

/* cubins.c */
typedef enum { WORKS, ONLY_RETURNS, ONLY_PRINTS, ONLY_ABORTS } Body;

/* What the compiler recorded of a kernel. A limit of 0 is absent or unknown. */
typedef struct {
    uint64_t name_hash;
    int registers, shared, local, max_threads, max_cluster;
    Dim block, cluster;
    bool needs_cluster, grid_counts_clusters;
    size_t code_size;
    Body body;
} Needs;

uint64_t hash_of_name(const char *name);
const char *section_named(const void *cubin, const char *name, size_t *size);
bool has_attribute(const char *table, size_t size, int attribute);
Needs *read_needs(const void *cubin, size_t *count);
char **kernel_names(const void *cubin);

/* device_code.c */
typedef struct {
    int capability; /* Of the code that the GPU would load, or 0 if there is none. */
    char codes[200];
    Needs *kernels; /* NULL if the driver would compile that code, or if it cannot be unpacked. */
    size_t kernel_count;
    bool is_one_cubin;
} CodeChoice;

CodeChoice choose_code(const void *image);
const Needs *needs_of(const CodeChoice *choice, const char *name);
size_t largest_code_of(const void *image, const char *name);

/* memory.c */
int allocate_on_device(void **pointer, size_t size);
int reserve_on_device(void **pointer, size_t size);
int release(void *pointer);
bool is_device_memory(const void *pointer);
size_t memory_in_use(int ordinal);
void clear_memory(void *pointer, size_t size);

/* streams.c */
typedef struct Stream Stream;
int enqueue(Stream *stream, bool *runs_now);
bool escapes_capture(Stream *stream);
int forbid_during_capture(const char *call);

/* Code built with a default stream for each thread calls functions by other names, which pass on their arguments.
   No such function takes a floating-point argument or more than twelve words. */
typedef uintptr_t Word;
#define WORDS(each) each a, each b, each c, each d, each e, each f, each g, each h, each i, each j, each k, each l
#define WITH_THREADS_STREAM(name, target) \
    API int name(WORDS(Word)) { return with_threads_stream(WORDS(), (void (*)(void))target); }
int with_threads_stream(WORDS(Word), void (*function)(void));

/* modules.c */
typedef struct {
    const char *library;
    const void *image; /* A registered fatbin, which is read when one of its kernels is first used. */
    const CodeChoice *choice;
    char **names;               /* Those of all its kernels, if the program loaded it as one cubin. */
    struct Function *functions; /* Those that the program has asked for by name. */
} Module;

/* kernels.c */
enum { PORTABLE_CLUSTER = 8, LARGEST_CLUSTER = 16 };

typedef struct {
    const char *name;
    Module *module;
    const Needs *needs;
    /* The program sets these. */
    int dynamic_shared_limit, shared_mode;
    Dim cluster;
    bool needs_cluster, allows_large_cluster;
    bool launched, escaped_capture;
} Kernel;

/* What a launch asks for, through any of the functions that launch. */
typedef struct {
    Dim grid, block;
    size_t shared;
    Stream *stream;
    Dim cluster;
    int shared_mode, cluster_mode;
    bool is_cooperative;
} Launch;

void add_kernel(const void *handle, const char *name, Module *module);
int find_kernel(const void *handle, Kernel **kernel);
int kernel_fault(const Kernel *kernel, const char *kind, int error, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
int too_much_shared(const Kernel *kernel, size_t wanted, int limit);
int dynamic_shared_limit(const Kernel *kernel, int mode);
int threads_that_registers_allow(const Kernel *kernel);
Dim required_cluster(const Kernel *kernel);
int largest_cluster(const Kernel *kernel, int mode);
int resident_blocks(const Kernel *kernel, size_t threads, size_t shared);

/* launches.c */
Launch read_configuration(const void *configuration, bool is_drivers);
bool launch_in_library(const char *name, const char *library, bool *recorded, Stream *stream);

#endif
