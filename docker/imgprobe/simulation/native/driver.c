/* The driver's devices and contexts. Each device has one context. */
#include "simulator.h"

static char contexts[MAX_DEVICES];
static __thread int pushed_devices[32];
static __thread unsigned pushed_count;

static int check_device(int ordinal) { return visible_device(ordinal) ? SUCCESS : INVALID_DEVICE; }

API int cuInit(void) { return visible_count() ? SUCCESS : NO_DEVICE; }

API int cuDeviceGetCount(int *count) {
    *count = visible_count();
    return SUCCESS;
}

API int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

API int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    if (attribute <= 0 || attribute >= ATTRIBUTE_COUNT) return INVALID_VALUE;
    if (visible_device(ordinal)) *value = visible_device(ordinal)->attributes[attribute];
    return check_device(ordinal);
}

API int cuDeviceComputeCapability(int *major, int *minor, int ordinal) {
    *major = gpu()->attributes[CAPABILITY_MAJOR];
    *minor = gpu()->attributes[CAPABILITY_MINOR];
    return check_device(ordinal);
}

API int cuDeviceGetName(char *name, int size, int ordinal) {
    snprintf(name, size, "%s", gpu()->name);
    return check_device(ordinal);
}

API int cuDeviceGetUuid_v2(char *uuid, int ordinal) {
    if (visible_device(ordinal)) memcpy(uuid, visible_device(ordinal)->uuid, sizeof gpu()->uuid);
    return check_device(ordinal);
}
ALIAS(cuDeviceGetUuid, cuDeviceGetUuid_v2);

API int cuDeviceTotalMem_v2(size_t *bytes, int ordinal) {
    *bytes = gpu()->memory;
    return check_device(ordinal);
}

API int cuDevicePrimaryCtxRetain(char **context, int ordinal) {
    if (visible_device(ordinal)) *context = &contexts[ordinal];
    return check_device(ordinal);
}

API int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    if (!visible_device(ordinal)) return INVALID_DEVICE;
    *flags = 0;
    *active = ordinal == current_device || memory_in_use(ordinal) > gpu()->context_memory;
    return SUCCESS;
}

API int cuCtxGetCurrent(char **context) {
    *context = &contexts[current_device];
    return SUCCESS;
}

API int cuStreamGetCtx(UNUSED Stream *stream, char **context) { return cuCtxGetCurrent(context); }

API int cuCtxSetCurrent(char *context) {
    if (context) current_device = context - contexts;
    return SUCCESS;
}

API int cuCtxPushCurrent_v2(char *context) {
    if (pushed_count == sizeof pushed_devices / sizeof *pushed_devices) return INVALID_VALUE;
    pushed_devices[pushed_count++] = current_device;
    return cuCtxSetCurrent(context);
}

API int cuCtxPopCurrent_v2(char **context) {
    if (context) cuCtxGetCurrent(context);
    if (pushed_count) current_device = pushed_devices[--pushed_count];
    return SUCCESS;
}

/* A context that the program makes is the device's one context too. */
API int cuCtxCreate_v2(char **context, UNUSED unsigned flags, int ordinal) {
    int error = cuDevicePrimaryCtxRetain(context, ordinal);
    return error ? error : cuCtxPushCurrent_v2(*context);
}

API int cuCtxCreate_v4(char **context, UNUSED void *parameters, unsigned flags, int ordinal) {
    return cuCtxCreate_v2(context, flags, ordinal);
}

API int cuCtxDestroy_v2(char *context) {
    return context == &contexts[current_device] ? cuCtxPopCurrent_v2(NULL) : SUCCESS;
}

API int cuCtxGetDevice(int *ordinal) {
    *ordinal = current_device;
    return SUCCESS;
}
ALIAS(cuCtxGetDevice_v2, cuCtxGetDevice);
