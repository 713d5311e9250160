/* NVML sees every device, whatever CUDA_VISIBLE_DEVICES says. A device's handle is its description. */
#include "simulator.h"

#include <sched.h>
#include <time.h>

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

typedef struct {
    unsigned version;
    uint64_t total, reserved, available, used;
} MemoryInfo2;

API int nvmlDeviceGetMemoryInfo_v2(const Device *device, MemoryInfo2 *memory) {
    MemoryInfo plain;
    nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (MemoryInfo2){memory->version, plain.total, 0, plain.available, plain.used};
    return SUCCESS;
}

/* torch lists these in its out-of-memory message. */
API int nvmlDeviceGetComputeRunningProcesses(UNUSED const Device *device, unsigned *count) {
    *count = 0;
    return SUCCESS;
}
ALIAS(nvmlDeviceGetComputeRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses);
ALIAS(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses, nvmlDeviceGetComputeRunningProcesses);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v2, nvmlDeviceGetComputeRunningProcesses);
ALIAS(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses);

/* NVML gives this answer when it has no samples. */
API int nvmlDeviceGetProcessesUtilizationInfo(void) { return NVML_NOT_FOUND; }
ALIAS(nvmlDeviceGetProcessUtilization, nvmlDeviceGetProcessesUtilizationInfo);

/* The devices are of one machine, and in no NVLink fabric. */
API int nvmlDeviceGetGpuFabricInfoV(UNUSED const Device *device, char *info) {
    enum { STATE_OFFSET = 28, FABRIC_NOT_SUPPORTED = 0 };
    info[STATE_OFFSET] = FABRIC_NOT_SUPPORTED;
    return SUCCESS;
}

typedef struct {
    char bus_id[16];
    unsigned domain, bus, device, model, subsystem;
} PciInfo;

API int nvmlDeviceGetPciInfo_v2(const Device *device, PciInfo *info) {
    enum { NVIDIA = 0x10de };
    *info = (PciInfo){.bus = device->attributes[PCI_BUS], .model = NVIDIA, .subsystem = NVIDIA};
    return copy_text(info->bus_id, sizeof info->bus_id, device->bus_id);
}
ALIAS(nvmlDeviceGetPciInfo, nvmlDeviceGetPciInfo_v2);

/* This version is followed by the address with a longer domain. */
API int nvmlDeviceGetPciInfo_v3(const Device *device, PciInfo *info) {
    snprintf((char *)(info + 1), 32, "0000%s", device->bus_id);
    return nvmlDeviceGetPciInfo_v2(device, info);
}

static int answer(unsigned *to, unsigned value) {
    *to = value;
    return SUCCESS;
}

API int nvmlDeviceGetMaxMigDeviceCount(UNUSED const Device *device, unsigned *count) { return answer(count, 0); }

/* Confidential computing is off. */
API int nvmlSystemGetConfComputeState(unsigned state[3]) {
    state[0] = state[1] = state[2] = 0;
    return SUCCESS;
}

API int nvmlSystemGetConfComputeSettings(unsigned versioned[5]) {
    versioned[4] = 0;
    return nvmlSystemGetConfComputeState(versioned + 1);
}

/* Each GPU is near the first memory node, and near every core that the process may use. */
API int nvmlDeviceGetNumaNodeId(UNUSED const Device *device, unsigned *node) { return answer(node, 0); }

API int nvmlDeviceGetMemoryAffinity(UNUSED const Device *device, unsigned words, unsigned long *nodes) {
    for (unsigned at = 0; at < words; at++) nodes[at] = at == 0;
    return SUCCESS;
}

API int nvmlDeviceGetCpuAffinity(UNUSED const Device *device, unsigned words, unsigned long *cores) {
    cpu_set_t allowed;
    size_t size = words * sizeof *cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return NVML_NOT_SUPPORTED;
    memset(cores, 0, size);
    memcpy(cores, &allowed, size < sizeof allowed ? size : sizeof allowed);
    return SUCCESS;
}
ALIAS(nvmlDeviceGetCpuAffinityWithinScope, nvmlDeviceGetCpuAffinity);

API int nvmlDeviceSetCpuAffinity(void) { return SUCCESS; }
ALIAS(nvmlDeviceClearCpuAffinity, nvmlDeviceSetCpuAffinity);

API int nvmlDeviceGetMemoryBusWidth(const Device *device, unsigned *bits) {
    enum { MEMORY_BUS_WIDTH = 37 };
    return answer(bits, device->attributes[MEMORY_BUS_WIDTH]);
}

API int nvmlDeviceGetMaxClockInfo(const Device *device, int clock, unsigned *megahertz) {
    enum { NVML_CLOCK_MEM = 2, CLOCK_RATE = 13, MEMORY_CLOCK_RATE = 36 };
    return answer(megahertz, device->attributes[clock == NVML_CLOCK_MEM ? MEMORY_CLOCK_RATE : CLOCK_RATE] / 1000);
}
ALIAS(nvmlDeviceGetClockInfo, nvmlDeviceGetMaxClockInfo);

/* Jobs only log the sensors, which are those of an idle GPU. */
enum { IDLE_CELSIUS = 30, IDLE_MILLIWATTS = 70000, MOST_MILLIWATTS = 700000 };

API int nvmlDeviceGetUtilizationRates(UNUSED const Device *device, unsigned percents[2]) {
    percents[0] = percents[1] = 0;
    return SUCCESS;
}

API int nvmlDeviceGetTemperature(UNUSED const Device *device, UNUSED int sensor, unsigned *celsius) {
    return answer(celsius, IDLE_CELSIUS);
}

API int nvmlDeviceGetTemperatureV(UNUSED const Device *device, unsigned versioned[3]) {
    return answer(versioned + 2, IDLE_CELSIUS);
}

API int nvmlDeviceGetPowerUsage(UNUSED const Device *device, unsigned *power) { return answer(power, IDLE_MILLIWATTS); }

API int nvmlDeviceGetEnforcedPowerLimit(UNUSED const Device *device, unsigned *power) {
    return answer(power, MOST_MILLIWATTS);
}
ALIAS(nvmlDeviceGetPowerManagementLimit, nvmlDeviceGetEnforcedPowerLimit);

API int nvmlDeviceGetTotalEnergyConsumption(UNUSED const Device *device, uint64_t *millijoules) {
    struct timespec since_boot;
    clock_gettime(CLOCK_MONOTONIC, &since_boot);
    *millijoules = (since_boot.tv_sec + since_boot.tv_nsec / 1e9) * IDLE_MILLIWATTS;
    return SUCCESS;
}
