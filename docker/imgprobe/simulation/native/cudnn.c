/* cuDNN proposes one engine for every graph. No engine needs a workspace, or has notes or knobs. */
#include "simulator.h"

/* These are from cudnnBackendAttributeName_t and cudnnBackendAttributeType_t. */
enum { HEURISTIC_RESULTS = 202, CONFIGURATION_ENGINE = 300, ENGINE_COUNT = 802 };
enum { BOOLEAN = 2, INT64 = 3, NUMERICAL_NOTE = 11, DESCRIPTOR = 15, BEHAVIOR_NOTE = 19, INT32 = 23, CHAR = 24 };

/* cuDNN's frontend also asks for engines by number, such as 5 and 17 for deterministic attention on Blackwell. */
enum { ENGINES = 128 };

API int cudnnCreate(void **handle) {
    enum { INTERNAL_ERROR = 4000 };
    if (forbid_during_capture("cudnnCreate, which a thread's first use of cuDNN makes")) return INTERNAL_ERROR;
    *handle = new_handle();
    return SUCCESS;
}

CREATES_HANDLE(cudnnCreateActivationDescriptor)
CREATES_HANDLE(cudnnCreateConvolutionDescriptor)
CREATES_HANDLE(cudnnCreateFilterDescriptor)
CREATES_HANDLE(cudnnCreatePoolingDescriptor)
CREATES_HANDLE(cudnnCreateSpatialTransformerDescriptor)
CREATES_HANDLE(cudnnCreateTensorDescriptor)

API int cudnnSetStream(Stream **handle, Stream *stream) {
    *handle = stream;
    return SUCCESS;
}

API int cudnnGetStream(Stream **handle, Stream **stream) {
    *stream = *handle;
    return SUCCESS;
}

API int cudnnBackendCreateDescriptor(UNUSED int type, void **descriptor) {
    *descriptor = new_handle();
    return SUCCESS;
}

API int cudnnBackendDestroyDescriptor(void *descriptor) {
    free(descriptor);
    return SUCCESS;
}
ALIAS(cudnnDestroyTensorDescriptor, cudnnBackendDestroyDescriptor);

API int cudnnBackendGetAttribute(UNUSED void *descriptor, int attribute, int type, int64_t wanted, int64_t *count,
                                 void *values) {
    bool is_list = type == DESCRIPTOR || type == NUMERICAL_NOTE || type == BEHAVIOR_NOTE;
    if (count) *count = !is_list || attribute == HEURISTIC_RESULTS || attribute == CONFIGURATION_ENGINE;
    if (!values || !wanted) return SUCCESS;
    if (type == INT64) *(int64_t *)values = attribute == ENGINE_COUNT ? ENGINES : 0;
    if (type == INT32) *(int32_t *)values = 0;
    if (type == CHAR || type == BOOLEAN) *(char *)values = 0;
    return SUCCESS;
}

/* Batch normalization needs no workspace either. Its functions differ in how many descriptors come first. */

API int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(UNUSED void *handle, UNUSED int mode, UNUSED int fusion,
                                                             UNUSED void *activation, UNUSED void *x, size_t *size) {
    *size = 0;
    return SUCCESS;
}

API int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(UNUSED void *handle, UNUSED int mode,
                                                                 UNUSED int fusion, UNUSED void *x, UNUSED void *z,
                                                                 UNUSED void *y, UNUSED void *scale,
                                                                 UNUSED void *activation, size_t *size) {
    *size = 0;
    return SUCCESS;
}

API int cudnnGetBatchNormalizationBackwardExWorkspaceSize(UNUSED void *handle, UNUSED int mode, UNUSED int fusion,
                                                          UNUSED void *x, UNUSED void *y, UNUSED void *dy,
                                                          UNUSED void *dz, UNUSED void *dx, UNUSED void *scale,
                                                          UNUSED void *activation, size_t *size) {
    *size = 0;
    return SUCCESS;
}
