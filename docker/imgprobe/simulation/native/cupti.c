/* CUPTI crashes without the driver's private tables. Here a profiler starts and stops, and is given no records. */
#include "simulator.h"

#include <time.h>

enum { MAX_LIMIT_REACHED = 12 };

CREATES_HANDLE(cuptiSubscribe)
ALIAS(cuptiSubscribe_v2, cuptiSubscribe);

API int cuptiActivityEnable(void) {
    static bool recorded;
    return not_simulated("the profiling of kernels", CALLER, &recorded, SUCCESS);
}
ALIAS(cuptiActivityEnableContext, cuptiActivityEnable);

API int cuptiActivityGetNextRecord(void) { return MAX_LIMIT_REACHED; }

API int cuptiActivityGetNumDroppedRecords(UNUSED void *context, UNUSED uint32_t stream, size_t *dropped) {
    *dropped = 0;
    return SUCCESS;
}

API int cuptiActivityPopExternalCorrelationId(UNUSED int kind, uint64_t *last) {
    if (last) *last = 0;
    return SUCCESS;
}

API int cuptiGetTimestamp(uint64_t *nanoseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    *nanoseconds = time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
    return SUCCESS;
}

/* From CUDA 13, CUPTI's version has two digits for each part of CUDA's. */
API int cuptiGetVersion(uint32_t *version) {
    *version = gpu()->cuda_version * 10;
    return SUCCESS;
}

API int cuptiGetResultString(UNUSED int result, const char **text) {
    *text = "CUPTI is not simulated";
    return SUCCESS;
}
ALIAS(cuptiGetErrorMessage, cuptiGetResultString);

API int cuptiGetCallbackName(UNUSED int domain, UNUSED uint32_t callback, const char **name) {
    *name = NULL;
    return INVALID_VALUE;
}

/* These have no output. */
API int cuptiFinalize(void) { return SUCCESS; }
ALIAS(cuptiUnsubscribe, cuptiFinalize);
ALIAS(cuptiEnableCallback, cuptiFinalize);
ALIAS(cuptiEnableDomain, cuptiFinalize);
ALIAS(cuptiEnableAllDomains, cuptiFinalize);
ALIAS(cuptiSetThreadIdType, cuptiFinalize);
ALIAS(cuptiActivityConfigureUnifiedMemoryCounter, cuptiFinalize);
ALIAS(cuptiActivityDisable, cuptiFinalize);
ALIAS(cuptiActivityDisableContext, cuptiFinalize);
ALIAS(cuptiActivityEnableCudaEventDeviceTimestamps, cuptiFinalize);
ALIAS(cuptiActivityEnableDriverApi, cuptiFinalize);
ALIAS(cuptiActivityEnableRuntimeApi, cuptiFinalize);
ALIAS(cuptiActivityEnableHWTrace, cuptiFinalize);
ALIAS(cuptiActivityEnableLatencyTimestamps, cuptiFinalize);
ALIAS(cuptiActivityFlush, cuptiFinalize);
ALIAS(cuptiActivityFlushAll, cuptiFinalize);
ALIAS(cuptiActivityFlushPeriod, cuptiFinalize);
ALIAS(cuptiActivityPushExternalCorrelationId, cuptiFinalize);
ALIAS(cuptiActivityRegisterCallbacks, cuptiFinalize);
ALIAS(cuptiActivityRegisterTimestampCallback, cuptiFinalize);
ALIAS(cuptiActivitySetAttribute, cuptiFinalize);
