/* Streams, events and graph capture. All work is finished as soon as it is queued. */
#include "simulator.h"

#include <time.h>

/* These are the numbers of cudaStreamCaptureStatus and cudaStreamCaptureMode. */
typedef enum { NOT_CAPTURING, ACTIVE, INVALIDATED } CaptureStatus;
typedef enum { GLOBAL, THREAD_LOCAL, RELAXED } CaptureMode;

enum { NON_BLOCKING = 1, MAX_CAPTURED_STREAMS = 256 };

/* For each stream of a capture, the number of its last node that something comes after. */
typedef struct {
    uint32_t last[MAX_CAPTURED_STREAMS];
} Progress;

/* A capture is also the graph that it makes. It is never freed, since streams and events go on pointing at it. */
typedef struct {
    uint64_t id;
    CaptureStatus status;
    CaptureMode mode;
    Stream *origin;
    pthread_t thread;
    uint32_t nodes, stream_count;
    bool has_blocking_stream;
    Progress queued;
} Capture;

struct Stream {
    Capture *capture;
    unsigned flags;
    int priority, device;
    uint32_t place; /* Its index in a Progress. */
    Progress after;
};

typedef struct {
    Capture *capture;
    Progress *after;
    bool is_uncaptured_work;
    struct timespec recorded;
} Event;

static Stream legacy_stream;
static __thread Stream thread_stream;
static __thread Capture *thread_capture;
static __thread CaptureMode thread_mode;
static __thread bool default_is_threads;

int with_threads_stream(WORDS(Word), void (*function)(void)) {
    default_is_threads = true;
    int error = ((int (*)(WORDS(Word)))function)(WORDS());
    default_is_threads = false;
    return error;
}

static Stream *resolve(Stream *stream) {
    enum { LEGACY = 1, PER_THREAD = 2 };
    if (!stream && default_is_threads) return &thread_stream;
    if ((uintptr_t)stream <= LEGACY) return &legacy_stream;
    return (uintptr_t)stream == PER_THREAD ? &thread_stream : stream;
}

static Capture *unfinished(Capture *capture) { return capture && capture->status != NOT_CAPTURING ? capture : NULL; }

static Capture *capture_of(Stream *stream) { return unfinished(resolve(stream)->capture); }

static int spoil(Capture *capture, const char *kind, const char *detail, int error) {
    if (capture->status == ACTIVE) {
        record_fault(kind, "", "", "", detail);
        returned_directly(error);
    }
    capture->status = INVALIDATED;
    return runtime_result(error);
}

static int invalidate(Capture *capture, const char *call, int error) {
    char detail[200];
    snprintf(detail, sizeof detail, "The call was %s.", call);
    return spoil(capture, "capture", detail, error);
}

/* The legacy stream waits for every blocking stream, and cannot wait for one that is being captured. */
static int check_legacy_stream(Stream *stream) {
    Capture *capture = unfinished(thread_capture);
    if (!capture || !capture->has_blocking_stream || resolve(stream) != &legacy_stream) return SUCCESS;
    if (capture->origin->device != current_device) return SUCCESS;
    return invalidate(capture, "a use of the default stream, as by cudaMemcpy", CAPTURE_IMPLICIT);
}

/* With non-blocking streams, such as torch's, that is no error. The work runs once, and is missing from the graph.
   A thread that has relaxed its capture mode means that to happen, as torch does to set up a random generator. */
bool escapes_capture(Stream *stream) {
    return unfinished(thread_capture) && thread_mode != RELAXED && resolve(stream) == &legacy_stream;
}

static void join(Stream *stream, Capture *capture) {
    stream->capture = capture;
    stream->place = __atomic_fetch_add(&capture->stream_count, 1, __ATOMIC_RELAXED) % MAX_CAPTURED_STREAMS;
    stream->after = (Progress){0};
    capture->has_blocking_stream |= !(stream->flags & NON_BLOCKING);
}

int enqueue(Stream *stream, bool *runs_now) {
    Capture *capture = capture_of(stream);
    int error = check_legacy_stream(stream);
    *runs_now = !capture && !error;
    if (!capture) return error;
    stream = resolve(stream);
    uint32_t node = __atomic_add_fetch(&capture->nodes, 1, __ATOMIC_RELAXED);
    capture->queued.last[stream->place] = stream->after.last[stream->place] = node;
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
    **stream = (Stream){.flags = flags, .priority = priority, .device = current_device};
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
    if (!capture) return check_legacy_stream(stream);
    return invalidate(capture, "a wait for the stream, as in .item() or .cpu()", CAPTURE_UNSUPPORTED);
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
ALIAS(cudaLaunchHostFunc_v2, cudaLaunchHostFunc);
ALIAS(cuLaunchHostFunc_v2, cudaLaunchHostFunc);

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
    if (event) free(event->after);
    free(event);
    return SUCCESS;
}
ALIAS(cuEventDestroy_v2, cudaEventDestroy);

API int cudaEventRecordWithFlags(Event *event, Stream *stream, unsigned is_external) {
    event->capture = is_external ? NULL : capture_of(stream);
    event->is_uncaptured_work = !capture_of(stream);
    if (event->capture) {
        if (!event->after) event->after = malloc(sizeof *event->after);
        *event->after = resolve(stream)->after;
    }
    clock_gettime(CLOCK_MONOTONIC, &event->recorded);
    return check_legacy_stream(stream);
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
    Capture *capture = unfinished(start->capture) ? start->capture : unfinished(end->capture);
    if (capture) return invalidate(capture, "the timing of a captured event", CAPTURED_EVENT);
    *milliseconds = 1 + (end->recorded.tv_sec - start->recorded.tv_sec) * 1e3 +
                    (end->recorded.tv_nsec - start->recorded.tv_nsec) / 1e6;
    return SUCCESS;
}
ALIAS(cudaEventElapsedTime_v2, cudaEventElapsedTime);
ALIAS(cuEventElapsedTime, cudaEventElapsedTime);
ALIAS(cuEventElapsedTime_v2, cudaEventElapsedTime);

/* A stream joins a capture by waiting for an event that was recorded in it. */
API int cudaStreamWaitEvent(Stream *stream, Event *event, unsigned is_external) {
    Capture *capture = unfinished(event->capture), *own = capture_of(stream);
    stream = resolve(stream);
    if (own && is_external) return SUCCESS;
    if (own && event->is_uncaptured_work) {
        return spoil(own, "capture-streams", "A captured stream waited for work from outside the capture.",
                     CAPTURE_ISOLATION);
    }
    if (!capture) return SUCCESS;
    if (stream == &legacy_stream) {
        return invalidate(capture, "a wait by the default stream for captured work", CAPTURE_IMPLICIT);
    }
    if (own && own != capture) {
        return spoil(own, "capture-streams", "A captured stream waited for work of another capture.", CAPTURE_MERGE);
    }
    if (!own) join(stream, capture);
    for (int place = 0; place < MAX_CAPTURED_STREAMS; place++) {
        uint32_t node = event->after->last[place];
        if (node > stream->after.last[place]) stream->after.last[place] = node;
    }
    return SUCCESS;
}
ALIAS(cuStreamWaitEvent, cudaStreamWaitEvent);

/* Capture */

API int cudaStreamBeginCapture(Stream *stream, CaptureMode mode) {
    static uint64_t last_id;
    if (resolve(stream) == &legacy_stream) return runtime_result(CAPTURE_UNSUPPORTED);
    if (capture_of(stream)) return runtime_result(ILLEGAL_STATE);
    thread_capture = malloc(sizeof *thread_capture);
    *thread_capture = (Capture){.id = __atomic_add_fetch(&last_id, 1, __ATOMIC_RELAXED),
                                .status = ACTIVE,
                                .mode = mode,
                                .origin = resolve(stream),
                                .thread = pthread_self()};
    join(resolve(stream), thread_capture);
    return SUCCESS;
}
ALIAS(cuStreamBeginCapture_v2, cudaStreamBeginCapture);

static int check_end(Capture *capture) {
    if (capture->status == INVALIDATED) return CAPTURE_INVALIDATED;
    if (capture->mode != RELAXED && !pthread_equal(capture->thread, pthread_self())) {
        return invalidate(capture, "cudaStreamEndCapture, in another thread than began it", CAPTURE_WRONG_THREAD);
    }
    bool is_followed = capture->stream_count <= MAX_CAPTURED_STREAMS;
    if (is_followed && memcmp(&capture->origin->after, &capture->queued, sizeof(Progress))) {
        return spoil(capture, "capture-streams", "The capture ended without waiting for the work of another stream.",
                     CAPTURE_UNJOINED);
    }
    return SUCCESS;
}

API int cudaStreamEndCapture(Stream *stream, Capture **graph) {
    Capture *capture = capture_of(stream);
    if (graph) *graph = NULL;
    if (!capture) return runtime_result(ILLEGAL_STATE);
    if (resolve(stream) != capture->origin) {
        return spoil(capture, "capture-streams", "It was ended in another stream than began it.", CAPTURE_UNMATCHED);
    }
    int error = check_end(capture);
    capture->status = NOT_CAPTURING;
    if (error) return runtime_result(error);
    if (graph) *graph = capture;
    record("graph", "%u", capture->nodes);
    return SUCCESS;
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

/* torch asks for the count, to warn of an empty graph. Not all work is counted, so it is never 0. */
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

/* torch asks for this to label a graph's kernels for the profiler, and goes without where the driver lacks it. */
API int cudaGraphNodeGetToolsId(void) {
    enum { CALL_REQUIRES_NEWER_DRIVER = 36 };
    return CALL_REQUIRES_NEWER_DRIVER;
}
