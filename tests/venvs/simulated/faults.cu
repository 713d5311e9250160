// Prints the error that each modelled fault gives. Build it for the GPU, with `-cudart shared`.
#include <cstdio>
#include <cuda_runtime.h>

__global__ void touch(float *x) {
    if (x) x[0] = 1;
}

static void show(const char *name, cudaError_t error) {
    printf("%s %d\n", name, error);
    cudaGetLastError();
}

template <typename Call> static void during_capture(const char *name, Call call) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    touch<<<1, 1, 0, stream>>>(nullptr);
    printf("%s %d", name, call(stream));
    show("", cudaStreamEndCapture(stream, &graph));
}

static cudaEvent_t recorded(cudaStream_t stream) {
    cudaEvent_t event;
    cudaEventCreate(&event);
    cudaEventRecord(event, stream);
    return event;
}

int main() {
    float *memory = nullptr, on_host;
    void *values[] = {&memory}, *other;
    show("malloc", cudaMalloc(&memory, 4));
    touch<<<1, 1024>>>(memory);
    show("most-threads", cudaGetLastError());
    touch<<<1, 1025>>>(memory);
    show("too-many-threads", cudaGetLastError());
    show("too-many-threads-by-call", cudaLaunchKernel((void *)touch, 1, dim3(64, 32), values, 0, 0));
    touch<<<0, 1>>>(memory);
    show("empty-grid", cudaGetLastError());
    touch<<<dim3(1, 65536), 1>>>(memory);
    show("tall-grid", cudaGetLastError());
    touch<<<1, 1, 49153>>>(memory);
    show("shared-without-opt-in", cudaGetLastError());
    show("opt-in-too-much", cudaFuncSetAttribute(touch, cudaFuncAttributeMaxDynamicSharedMemorySize, 232449));
    show("opt-in", cudaFuncSetAttribute(touch, cudaFuncAttributeMaxDynamicSharedMemorySize, 232448));
    touch<<<1, 1, 232448>>>(memory);
    show("shared-with-opt-in", cudaGetLastError());
    show("too-much-memory", cudaMalloc(&other, 100ull << 30));
    show("no-such-device", cudaSetDevice(1));
    show("capture-default-stream", cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
    during_capture("capture", [](cudaStream_t) { return cudaSuccess; });
    during_capture("capture-stream-wait", cudaStreamSynchronize);
    during_capture("capture-stream-query", cudaStreamQuery);
    during_capture("capture-device-wait", [](cudaStream_t) { return cudaDeviceSynchronize(); });
    during_capture("capture-malloc", [&](cudaStream_t) { return cudaMalloc(&other, 4); });
    during_capture("capture-memcpy", [&](cudaStream_t) { return cudaMemcpy(&on_host, memory, 4, cudaMemcpyDefault); });
    during_capture("capture-event-wait", [](cudaStream_t stream) { return cudaEventSynchronize(recorded(stream)); });
    during_capture("capture-default-joins", [](cudaStream_t stream) { return cudaStreamWaitEvent(0, recorded(stream)); });
}
