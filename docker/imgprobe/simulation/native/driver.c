/* The driver's devices, contexts and error texts. Each device has one context. */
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

API int cuCtxGetDevice(int *ordinal) {
    *ordinal = current_device;
    return SUCCESS;
}
ALIAS(cuCtxGetDevice_v2, cuCtxGetDevice);

typedef struct {
    int number;
    const char *name, *text;
} ErrorText;

static const ErrorText *error_text(int number) {
    static const ErrorText unknown = {999, "CUDA_ERROR_UNKNOWN", "unknown error"};
    static const ErrorText texts[] = {
        {SUCCESS, "CUDA_SUCCESS", "no error"},
        {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
        {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
        {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
        {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
        {NO_KERNEL_IMAGE, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image is available for execution on the device"},
        {FILE_NOT_FOUND, "CUDA_ERROR_FILE_NOT_FOUND", "file not found"},
        {NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
        {NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
        {CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
         "operation not permitted when stream is capturing"},
        {CAPTURE_INVALIDATED, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
         "operation failed due to a previous error during capture"},
        {CAPTURE_IMPLICIT, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
         "operation would make the legacy stream depend on a capturing blocking stream"},
        {CAPTURED_EVENT, "CUDA_ERROR_CAPTURED_EVENT",
         "operation not permitted on an event last recorded in a capturing stream"},
    };
    for (size_t index = 0; index < sizeof texts / sizeof *texts; index++) {
        if (texts[index].number == number) return &texts[index];
    }
    return &unknown;
}

API int cuGetErrorName(int number, const char **name) {
    *name = error_text(number)->name;
    return SUCCESS;
}

API int cuGetErrorString(int number, const char **text) {
    *text = error_text(number)->text;
    return SUCCESS;
}
