/* NVML sees every device, whatever CUDA_VISIBLE_DEVICES says. A device's handle is its description. */
#include "simulator.h"

#include <unistd.h>

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6, NVML_INSUFFICIENT_SIZE = 7 };

static int copy_text(char *to, unsigned size, const char *text) {
    return (unsigned)snprintf(to, size, "%s", text) < size ? SUCCESS : NVML_INSUFFICIENT_SIZE;
}

API const char *nvmlErrorString(int error) {
    switch (error) {
    case SUCCESS: return "Success";
    case NVML_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_NOT_SUPPORTED: return "Not Supported";
    case NVML_NOT_FOUND: return "Not Found";
    case NVML_INSUFFICIENT_SIZE: return "Insufficient Size";
    default: return "Unknown Error";
    }
}

API int nvmlSystemGetDriverVersion(char *text, unsigned size) { return copy_text(text, size, gpu()->driver); }

API int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = gpu()->cuda_version;
    return SUCCESS;
}
ALIAS(nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2);

API int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = installed_count();
    return SUCCESS;
}
ALIAS(nvmlDeviceGetCount, nvmlDeviceGetCount_v2);

API int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Device **device) {
    *device = installed_device(index);
    return *device ? SUCCESS : NVML_INVALID_ARGUMENT;
}
ALIAS(nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2);

API int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, const Device **device) {
    unsigned bus;
    if (sscanf(bus_id, "%*x:%x", &bus) != 1) return NVML_INVALID_ARGUMENT;
    for (int index = 0; (*device = installed_device(index)); index++) {
        if ((*device)->attributes[PCI_BUS] == (int)bus) return SUCCESS;
    }
    return NVML_NOT_FOUND;
}

API int nvmlDeviceGetHandleByUUID(const char *uuid, const Device **device) {
    for (int index = 0; (*device = installed_device(index)); index++) {
        if (!strcmp((*device)->uuid_text, uuid)) return SUCCESS;
    }
    return NVML_NOT_FOUND;
}

API int nvmlDeviceGetIndex(const Device *device, unsigned *index) {
    *index = device - gpu();
    return SUCCESS;
}

API int nvmlDeviceGetName(const Device *device, char *text, unsigned size) {
    return copy_text(text, size, device->name);
}

API int nvmlDeviceGetUUID(const Device *device, char *text, unsigned size) {
    return copy_text(text, size, device->uuid_text);
}

API int nvmlDeviceGetCudaComputeCapability(const Device *device, int *major, int *minor) {
    *major = device->attributes[CAPABILITY_MAJOR];
    *minor = device->attributes[CAPABILITY_MINOR];
    return SUCCESS;
}

API int nvmlDeviceGetMigMode(UNUSED const Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = 0;
    return SUCCESS;
}

typedef struct {
    uint64_t total, available, used;
} MemoryInfo;

API int nvmlDeviceGetMemoryInfo(const Device *device, MemoryInfo *memory) {
    *memory = (MemoryInfo){device->memory, device->memory, 0};
    for (int ordinal = 0; ordinal < visible_count(); ordinal++) {
        if (visible_device(ordinal) == device) memory->used = memory_in_use(ordinal);
    }
    memory->available -= memory->used;
    return SUCCESS;
}

/* torch lists these in its out-of-memory message. */
API int nvmlDeviceGetComputeRunningProcesses(UNUSED const Device *device, unsigned *count) {
    *count = 0;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses);
ALIAS(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses);

/* The devices are of one machine, and in no NVLink fabric. */
API int nvmlDeviceGetGpuFabricInfoV(UNUSED const Device *device, char *info) {
    enum { STATE_OFFSET = 28, FABRIC_NOT_SUPPORTED = 0 };
    info[STATE_OFFSET] = FABRIC_NOT_SUPPORTED;
    return SUCCESS;
}
