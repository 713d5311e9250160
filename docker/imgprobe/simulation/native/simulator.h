/* What the simulator's files share. The types and numbers are those of NVIDIA's public API reference. */
#ifndef SIMULATOR_H
#define SIMULATOR_H

#define _GNU_SOURCE
#include <dlfcn.h>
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
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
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
    SHARED_MEMORY_OPT_IN = 97,
    MAX_BLOCKS_PER_MULTIPROCESSOR = 106,
    ATTRIBUTE_COUNT = 256,
    MAX_DEVICES = 16,
};

/* Larger buffers are neither copied nor exchanged, so that they never take host memory. */
#define LARGEST_COPY ((size_t)16 << 20)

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

/* values.c */
void note_uncomputed_work(void);
bool note_read_by_host(void);

/* runtime.c */
int runtime_result(int error);

/* lookup.c. entry_points.py generates the table, sorted by name. */
typedef struct {
    const char *name;
    void (*function)(void);
    bool modelled;
} EntryPoint;

extern const EntryPoint entry_points[];
extern const size_t entry_point_count;
void *real_dlsym(void *handle, const char *name);

/* compiles.c */
void *timed_nvrtc(void *real);

/* device_code.c */
typedef struct {
    int capability; /* Of the code that the GPU would load, or 0 if there is none. */
    char codes[200];
} CodeChoice;

CodeChoice choose_code(const void *image);

/* memory.c */
int allocate_on_device(void **pointer, size_t size);
int release(void *pointer);
bool is_device_memory(const void *pointer);
size_t memory_in_use(int ordinal);
void clear_memory(void *pointer, size_t size);

/* streams.c */
typedef struct Stream Stream;
int enqueue(Stream *stream, bool *runs_now);
int forbid_during_capture(const char *call);

/* launches.c */
typedef struct {
    const char *name, *library;
    const void *image; /* The fatbin of a registered kernel, which is read when the kernel is first used. */
    const CodeChoice *choice;
    int dynamic_shared_limit; /* 0 until the program sets one. */
    bool launched;
} Kernel;

void add_kernel(const void *handle, Kernel kernel);
int launch_in_library(const char *name, const char *library, bool *recorded);

#endif
