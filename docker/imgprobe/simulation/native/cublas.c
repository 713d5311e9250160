/* cuBLAS and cuBLASLt accept every problem. entry_points.py generates the functions that compute. */
#include "simulator.h"

/* As in cuDNN's handle, the stream is first, where the generated functions find it. */
typedef struct {
    Stream *stream;
    int math_mode, pointer_mode;
} Handle;

typedef struct {
    uint64_t algorithm[8];
    size_t workspace;
    int status;
    float waves;
    int reserved[4];
} HeuristicResult;

enum { NOT_INITIALIZED = 1, EXECUTION_FAILED = 13 };

/* The real library allocates memory here. */
API int cublasCreate_v2(Handle **handle) {
    if (forbid_during_capture("cublasCreate, which a thread's first matmul makes")) return NOT_INITIALIZED;
    *handle = new_handle();
    return SUCCESS;
}

CREATES_HANDLE(cublasLtCreate)
CREATES_HANDLE(cublasLtMatmulDescCreate)
CREATES_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_HANDLE(cublasLtMatrixLayoutCreate)
CREATES_HANDLE(cublasLtGroupedMatrixLayoutCreate)
CREATES_HANDLE(cublasLtMatrixTransformDescCreate)

API int cublasLtMatmulDescDestroy(void *handle) {
    free(handle);
    return SUCCESS;
}
ALIAS(cublasLtMatmulPreferenceDestroy, cublasLtMatmulDescDestroy);
ALIAS(cublasLtMatrixLayoutDestroy, cublasLtMatmulDescDestroy);

API int cublasSetStream_v2(Handle *handle, Stream *stream) {
    handle->stream = stream;
    return SUCCESS;
}

API int cublasGetStream_v2(const Handle *handle, Stream **stream) {
    *stream = handle->stream;
    return SUCCESS;
}

API int cublasSetMathMode(Handle *handle, int mode) {
    handle->math_mode = mode;
    return SUCCESS;
}

API int cublasGetMathMode(const Handle *handle, int *mode) {
    *mode = handle->math_mode;
    return SUCCESS;
}

API int cublasSetPointerMode_v2(Handle *handle, int mode) {
    handle->pointer_mode = mode;
    return SUCCESS;
}

API int cublasGetPointerMode_v2(const Handle *handle, int *mode) {
    *mode = handle->pointer_mode;
    return SUCCESS;
}

/* These two are given their stream last, and not through the handle. */

API int cublasLtMatmul(WORDS(UNUSED Word), UNUSED void *algorithm, UNUSED void *workspace, UNUSED size_t size,
                       Stream *stream) {
    static bool recorded;
    return launch_in_library("cublasLtMatmul", "cuBLAS", &recorded, stream) ? SUCCESS : EXECUTION_FAILED;
}

API int cublasLtMatrixTransform(UNUSED void *handle, UNUSED void *operation, UNUSED void *alpha, UNUSED void *a,
                                UNUSED void *a_layout, UNUSED void *beta, UNUSED void *b, UNUSED void *b_layout,
                                UNUSED void *c, UNUSED void *c_layout, Stream *stream) {
    static bool recorded;
    return launch_in_library("cublasLtMatrixTransform", "cuBLAS", &recorded, stream) ? SUCCESS : EXECUTION_FAILED;
}

API int cublasLtMatmulAlgoCheck(UNUSED void *handle, UNUSED void *operation, UNUSED void *a, UNUSED void *b,
                                UNUSED void *c, UNUSED void *d, UNUSED void *algorithm, HeuristicResult *result) {
    *result = (HeuristicResult){.waves = 1};
    return SUCCESS;
}

API int cublasLtMatmulAlgoGetHeuristic(UNUSED void *handle, UNUSED void *operation, UNUSED void *a, UNUSED void *b,
                                       UNUSED void *c, UNUSED void *d, UNUSED void *preference, UNUSED int wanted,
                                       HeuristicResult *results, int *count) {
    results[0] = (HeuristicResult){.waves = 1};
    *count = 1;
    return SUCCESS;
}
