/* Streams, events and graph capture. All work is finished as soon as it is queued. */
#include "simulator.h"

#include <time.h>

/* These are the numbers of cudaStreamCaptureStatus and cudaStreamCaptureMode. */
typedef enum { NOT_CAPTURING, ACTIVE, INVALIDATED } CaptureStatus;
typedef enum { GLOBAL, THREAD_LOCAL, RELAXED } CaptureMode;

/* A capture is also the graph that it makes. It is never freed, since streams and events go on pointing at it. */
typedef struct {
    uint64_t id;
    CaptureStatus status;
    CaptureMode mode;
    size_t nodes;
} Capture;

struct Stream {
    Capture *capture;
    unsigned flags;
    int priority, device;
};

typedef struct {
    Capture *capture;
    struct timespec recorded;
} Event;

static Stream legacy_stream;
static __thread Stream thread_stream;
static __thread Capture *thread_capture;
static __thread CaptureMode thread_mode;

static Stream *resolve(Stream *stream) {
    enum { LEGACY = 1, PER_THREAD = 2 };
    if ((uintptr_t)stream <= LEGACY) return &legacy_stream;
    return (uintptr_t)stream == PER_THREAD ? &thread_stream : stream;
}

static Capture *unfinished(Capture *capture) { return capture && capture->status != NOT_CAPTURING ? capture : NULL; }

static Capture *capture_of(Stream *stream) { return unfinished(resolve(stream)->capture); }

static int invalidate(Capture *capture, const char *call, int error) {
    if (capture->status == ACTIVE) {
        char detail[100];
        snprintf(detail, sizeof detail, "The call was %s.", call);
        record_fault("capture", "", "", "", detail);
        record("error-read", "%d", error);
    }
    capture->status = INVALIDATED;
    return runtime_result(error);
}

int enqueue(Stream *stream, bool *runs_now) {
    Capture *capture = capture_of(stream);
    *runs_now = !capture;
    if (!capture) return SUCCESS;
    capture->nodes++;
    return capture->status == INVALIDATED ? CAPTURE_INVALIDATED : SUCCESS;
}

/* Only the capturing thread is checked. Whether another thread's call falls inside a capture depends on timing. */
int forbid_during_capture(const char *call) {
    Capture *capture = unfinished(thread_capture);
    if (!capture || capture->mode == RELAXED || thread_mode == RELAXED) return SUCCESS;
    return invalidate(capture, call, CAPTURE_UNSUPPORTED);
}

/* Streams */

API int cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    *stream = malloc(sizeof **stream);
    **stream = (Stream){NULL, flags, priority, current_device};
    return SUCCESS;
}
ALIAS(cuStreamCreateWithPriority, cudaStreamCreateWithPriority);

API int cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}
ALIAS(cuStreamCreate, cudaStreamCreateWithFlags);

API int cudaStreamCreate(Stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }

API int cudaStreamGetPriority(Stream *stream, int *priority) {
    *priority = resolve(stream)->priority;
    return SUCCESS;
}
ALIAS(cuStreamGetPriority, cudaStreamGetPriority);

API int cudaStreamGetFlags(Stream *stream, unsigned *flags) {
    *flags = resolve(stream)->flags;
    return SUCCESS;
}
ALIAS(cuStreamGetFlags, cudaStreamGetFlags);

API int cudaStreamGetDevice(Stream *stream, int *device) {
    *device = resolve(stream) == stream ? stream->device : current_device;
    return SUCCESS;
}
ALIAS(cuStreamGetDevice, cudaStreamGetDevice);

API int cudaStreamGetId(Stream *stream, uint64_t *id) {
    *id = (uintptr_t)resolve(stream);
    return SUCCESS;
}
ALIAS(cuStreamGetId, cudaStreamGetId);

API int cudaStreamSynchronize(Stream *stream) {
    Capture *capture = capture_of(stream);
    return capture ? invalidate(capture, "a wait for the stream, as in .item() or .cpu()", CAPTURE_UNSUPPORTED) : SUCCESS;
}
ALIAS(cudaStreamQuery, cudaStreamSynchronize);
ALIAS(cuStreamSynchronize, cudaStreamSynchronize);
ALIAS(cuStreamQuery, cudaStreamSynchronize);

API int cudaDeviceSynchronize(void) {
    Capture *capture = unfinished(thread_capture);
    return capture ? invalidate(capture, "cudaDeviceSynchronize", CAPTURE_UNSUPPORTED) : SUCCESS;
}
ALIAS(cuCtxSynchronize, cudaDeviceSynchronize);

API int cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *data) {
    bool runs_now;
    int error = enqueue(stream, &runs_now);
    if (runs_now) function(data);
    return runtime_result(error);
}
ALIAS(cuLaunchHostFunc, cudaLaunchHostFunc);

API int cudaStreamAddCallback(Stream *stream, void (*function)(Stream *, int, void *), void *data) {
    Capture *capture = capture_of(stream);
    if (capture) return invalidate(capture, "cudaStreamAddCallback", CAPTURE_UNSUPPORTED);
    function(stream, SUCCESS, data);
    return SUCCESS;
}

/* Events */

API int cudaEventCreate(Event **event) {
    *event = calloc(1, sizeof **event);
    return SUCCESS;
}
ALIAS(cudaEventCreateWithFlags, cudaEventCreate);
ALIAS(cuEventCreate, cudaEventCreate);

API int cudaEventDestroy(Event *event) {
    free(event);
    return SUCCESS;
}
ALIAS(cuEventDestroy_v2, cudaEventDestroy);

API int cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned is_external) {
    event->capture = is_external ? NULL : capture_of(stream);
    clock_gettime(CLOCK_MONOTONIC, &event->recorded);
    return SUCCESS;
}
ALIAS(cuEventRecordWithFlags, cudaEventRecordWithFlags);

API int cudaEventRecord(Event *event, Stream *stream) { return cudaEventRecordWithFlags(event, stream, 0); }
ALIAS(cuEventRecord, cudaEventRecord);

API int cudaEventSynchronize(Event *event) {
    Capture *capture = unfinished(event->capture);
    return capture ? invalidate(capture, "a wait for a captured event", CAPTURED_EVENT) : SUCCESS;
}
ALIAS(cudaEventQuery, cudaEventSynchronize);
ALIAS(cuEventSynchronize, cudaEventSynchronize);
ALIAS(cuEventQuery, cudaEventSynchronize);

/* Autotuners repeat a kernel until enough time has passed. A millisecond more keeps that short. */
API int cudaEventElapsedTime(float *milliseconds, const Event *start, const Event *end) {
    *milliseconds = 1 + (end->recorded.tv_sec - start->recorded.tv_sec) * 1e3 +
                    (end->recorded.tv_nsec - start->recorded.tv_nsec) / 1e6;
    return SUCCESS;
}
ALIAS(cudaEventElapsedTime_v2, cudaEventElapsedTime);
ALIAS(cuEventElapsedTime, cudaEventElapsedTime);
ALIAS(cuEventElapsedTime_v2, cudaEventElapsedTime);

/* A stream joins a capture by waiting for an event that was recorded in it. */
API int cudaStreamWaitEvent(Stream *stream, Event *event) {
    Capture *capture = unfinished(event->capture);
    if (!capture) return SUCCESS;
    if (resolve(stream) == &legacy_stream) {
        return invalidate(capture, "a wait by the default stream for captured work", CAPTURE_IMPLICIT);
    }
    resolve(stream)->capture = capture;
    return SUCCESS;
}
ALIAS(cuStreamWaitEvent, cudaStreamWaitEvent);

/* Capture */

API int cudaStreamBeginCapture(Stream *stream, CaptureMode mode) {
    static uint64_t last_id;
    if (resolve(stream) == &legacy_stream) return runtime_result(CAPTURE_UNSUPPORTED);
    if (capture_of(stream)) return runtime_result(ILLEGAL_STATE);
    thread_capture = malloc(sizeof *thread_capture);
    *thread_capture = (Capture){__atomic_add_fetch(&last_id, 1, __ATOMIC_RELAXED), ACTIVE, mode, 0};
    resolve(stream)->capture = thread_capture;
    return SUCCESS;
}
ALIAS(cuStreamBeginCapture_v2, cudaStreamBeginCapture);

API int cudaStreamEndCapture(Stream *stream, Capture **graph) {
    Capture *capture = capture_of(stream);
    if (!capture) return runtime_result(ILLEGAL_STATE);
    bool is_valid = capture->status == ACTIVE;
    capture->status = NOT_CAPTURING;
    *graph = is_valid ? capture : NULL;
    if (is_valid) record("graph", "%zu", capture->nodes);
    return runtime_result(is_valid ? SUCCESS : CAPTURE_INVALIDATED);
}
ALIAS(cuStreamEndCapture, cudaStreamEndCapture);

API int cudaThreadExchangeStreamCaptureMode(CaptureMode *mode) {
    CaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}
ALIAS(cuThreadExchangeStreamCaptureMode, cudaThreadExchangeStreamCaptureMode);

/* This is CUDA 13's function, which CUDA 12 calls _v3. */
API int cudaStreamGetCaptureInfo(Stream *stream, CaptureStatus *status, uint64_t *id, Capture **graph,
                                 void **dependencies, void **edges, size_t *count) {
    Capture *capture = capture_of(stream);
    *status = capture ? capture->status : NOT_CAPTURING;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = capture;
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (count) *count = 0;
    return SUCCESS;
}
ALIAS(cudaStreamGetCaptureInfo_v3, cudaStreamGetCaptureInfo);
ALIAS(cuStreamGetCaptureInfo_v3, cudaStreamGetCaptureInfo);

API int cudaStreamGetCaptureInfo_v2(Stream *stream, CaptureStatus *status, uint64_t *id, Capture **graph,
                                    void **dependencies, size_t *count) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph, dependencies, NULL, count);
}
ALIAS(cuStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo_v2);

API int cudaStreamIsCapturing(Stream *stream, CaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}
ALIAS(cuStreamIsCapturing, cudaStreamIsCapturing);

/* Graphs */

/* torch asks for the count, to warn of an empty graph. Calls of cuBLAS and cuDNN are not counted, so it is never 0. */
API int cudaGraphGetNodes(const Capture *graph, void **nodes, size_t *count) {
    static bool recorded;
    if (nodes) return not_simulated("cudaGraphGetNodes", CALLER, &recorded, NOT_SUPPORTED);
    *count = graph->nodes ? graph->nodes : 1;
    return SUCCESS;
}

CREATES_HANDLE(cudaGraphInstantiate)
CREATES_HANDLE(cudaGraphInstantiateWithFlags)
CREATES_HANDLE(cuGraphInstantiateWithFlags)
CREATES_HANDLE(cudaUserObjectCreate)

API int cudaGraphLaunch(UNUSED void *graph, Stream *stream) {
    bool runs_now;
    note_uncomputed_work();
    return runtime_result(enqueue(stream, &runs_now));
}
ALIAS(cuGraphLaunch, cudaGraphLaunch);
