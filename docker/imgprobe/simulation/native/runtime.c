/* The CUDA runtime's errors and devices. */
#include "simulator.h"

static __thread int last_error;

int runtime_result(int error) {
    if (error) last_error = error;
    return error;
}

/* Only a launch through the runtime can fail unseen. An error of a query or of the driver counts as read. */
int returned_directly(int error) {
    if (error) record("error-read", "%d", error);
    return error;
}

/* A failed launch that the program never asks about leaves it with wrong results, so asking is recorded. */
API int cudaPeekAtLastError(void) {
    if (last_error) record("error-read", "%d", last_error);
    return last_error;
}

API int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = SUCCESS;
    return error;
}

static int check_device(int ordinal) {
    if (visible_device(ordinal)) return SUCCESS;
    return runtime_result(visible_count() ? INVALID_DEVICE : NO_DEVICE);
}

API int cudaGetDeviceCount(int *count) {
    *count = visible_count();
    return check_device(0);
}

API int cudaGetDevice(int *ordinal) {
    *ordinal = current_device;
    return check_device(current_device);
}

API int cudaSetDevice(int ordinal) {
    if (visible_device(ordinal)) current_device = ordinal;
    return check_device(ordinal);
}

API int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    if (attribute <= 0 || attribute >= ATTRIBUTE_COUNT) return runtime_result(INVALID_VALUE);
    if (visible_device(ordinal)) *value = visible_device(ordinal)->attributes[attribute];
    return check_device(ordinal);
}

/* CUDA 12's headers give the function this name. CUDA 13 took back the plain name, for a shorter structure. */
API int cudaGetDeviceProperties_v2(void *properties, int ordinal) {
    const Device *device = visible_device(ordinal);
    if (device) memcpy(properties, device->properties_12, sizeof device->properties_12);
    return check_device(ordinal);
}

API int cudaGetDeviceProperties(void *properties, int ordinal) {
    const Device *device = visible_device(ordinal);
    if (device) memcpy(properties, device->properties_13, sizeof device->properties_13);
    return check_device(ordinal);
}

API int cudaDeviceGetPCIBusId(char *text, int size, int ordinal) {
    if (visible_device(ordinal)) snprintf(text, size, "%s", visible_device(ordinal)->bus_id);
    return check_device(ordinal);
}
ALIAS(cuDeviceGetPCIBusId, cudaDeviceGetPCIBusId);

API int cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    *can = ordinal != peer;
    return check_device(ordinal > peer ? ordinal : peer);
}
ALIAS(cuDeviceCanAccessPeer, cudaDeviceCanAccessPeer);

API int cudaDriverGetVersion(int *version) {
    *version = gpu()->cuda_version;
    return SUCCESS;
}
ALIAS(cuDriverGetVersion, cudaDriverGetVersion);

API int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}
ALIAS(cuCtxGetStreamPriorityRange, cudaDeviceGetStreamPriorityRange);

/* These are the defaults for the stack, the printf buffer and the heap, in the order of cudaLimit. */
static size_t limits[8] = {1024, 1 << 20, 8 << 20};

API int cudaDeviceGetLimit(size_t *value, unsigned limit) {
    if (limit >= sizeof limits / sizeof *limits) return INVALID_VALUE;
    *value = limits[limit];
    return SUCCESS;
}
ALIAS(cuCtxGetLimit, cudaDeviceGetLimit);

API int cudaDeviceSetLimit(unsigned limit, size_t value) {
    if (limit >= sizeof limits / sizeof *limits) return INVALID_VALUE;
    limits[limit] = value;
    return SUCCESS;
}
ALIAS(cuCtxSetLimit, cudaDeviceSetLimit);
