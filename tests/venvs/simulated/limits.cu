// Each case prints its name, its result, the result that CUDA's headers give for it, and the kind of fault that it is.
// Build it for sm_80 and sm_90, with `-cudart shared`. With an argument, it prints the attributes of some kernels.
#include "hungry.cuh"

#include <cassert>
#include <cstdio>
#include <cuda.h>
#include <cuda_occupancy.h>
#include <initializer_list>
#include <pthread.h>

#if __CUDA_ARCH__ == 800
#define ON_HOPPER(attribute)
#else
#define ON_HOPPER(attribute) attribute
#endif

__device__ int table[4];

extern "C" {
__global__ void empty() {}
__global__ void __launch_bounds__(128) bounded() {}
__global__ void ON_HOPPER(__cluster_dims__(2, 1, 1)) paired() {}
__global__ void ON_HOPPER(__block_size__((64, 2, 1))) sized() {}
__global__ void tiled(float *x) {
    __shared__ float tile[8192];
    tile[threadIdx.x] = x[0];
    __syncthreads();
    x[1] = tile[3];
}
__global__ void traps() { __trap(); }
__global__ void asserts() { assert(false); }
__global__ void may_trap(int *x) {
    if (*x) __trap();
}
__global__ void may_assert(int *x) {
    x[1] = 1;
    assert(*x);
}
__global__ void greets() { printf("hello\n"); }
__global__ void for_ampere(float *x) {
#if __CUDA_ARCH__ == 800
#pragma unroll
    for (int i = 0; i < 60; i++) x[i * 64] = x[i * 128 + 1] * x[i];
#endif
}
}

extern "C" cudaError_t cudaMemsetAsync_ptsz(void *, int, size_t, cudaStream_t);

static cudaDeviceProp gpu;
static char *memory;

static void show(const char *name, long result, long right = 0, const char *fault = "") {
    printf("%s\t%ld\t%ld\t%s\n", name, result, right, fault);
    cudaGetLastError();
}

template <typename Kernel> static int launch(Kernel kernel, dim3 grid, dim3 block, size_t shared = 0, unsigned cluster = 0) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {cluster, 1, 1};
    cudaLaunchConfig_t configuration = {grid, block, shared, 0, &attribute, cluster != 0};
    void *values[] = {&memory, &shared};
    return cudaLaunchKernelExC(&configuration, (void *)kernel, values);
}

static void launches() {
    show("few registers", launch(hungry, 1, 256));
    show("too many registers", launch(hungry, 1, 1024), 701, "registers");
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, hungry);
    show("the most threads", launch(hungry, 1, attributes.maxThreadsPerBlock));
    show("a thread more", launch(hungry, 1, attributes.maxThreadsPerBlock + 1), 701, "registers");
    show("within bounds", launch(bounded, 1, dim3(16, 8)));
    show("beyond bounds", launch(bounded, 1, 129), 1, "launch-bounds");
    show("static and dynamic", launch(tiled, 1, 32, 16384));
    show("a byte more", launch(tiled, 1, 32, 16385), 1, "shared-memory");
    int most = gpu.sharedMemPerBlockOptin - 32768;
    show("opt in", cudaFuncSetAttribute(tiled, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    show("to too much", cudaFuncSetAttribute(tiled, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1), 1,
         "shared-memory");
    int blocks;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, empty, 256, 0);
    blocks *= gpu.multiProcessorCount;
    show("cooperative", cudaLaunchCooperativeKernel((void *)empty, blocks, 256, nullptr));
    show("a block more", cudaLaunchCooperativeKernel((void *)empty, blocks + 1, 256, nullptr), 720, "cooperative");
    show("a trap", launch(traps, 1, 1), 0, "trap");
    show("a failed assertion", launch(asserts, 1, 1), 0, "trap");
    show("no trap", launch(may_trap, 1, 1) + launch(may_assert, 1, 1) + launch(greets, 1, 1));
    show("a body for one GPU", launch(for_ampere, 1, 1), 0, gpu.major == 8 ? "" : "trap");
}

static void clusters() {
    show("required block", launch(sized, 1, dim3(64, 2)) + launch(sized, 1, 1));
    show("another block", launch(sized, 1, 64), 1, "launch-bounds");
    show("cluster of 8", launch(empty, 16, 32, 0, 8));
    show("undivided grid", launch(empty, 3, 32, 0, 2), 912, "grid");
    show("cluster of 16", launch(empty, 16, 32, 0, 16), 912, "cluster");
    cudaFuncSetAttribute(empty, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    show("with opt-in", launch(empty, 16, 32, 0, 16));
    show("cluster of 64", launch(empty, 64, 32, 0, 64), 912, "cluster");
    show("compiled cluster", launch(paired, 4, 32) + launch(paired, 4, 32, 0, 2));
    show("its undivided grid", launch(paired, 3, 32), 912, "grid");
    show("another cluster", launch(paired, 4, 32, 0, 4), 912, "cluster");
    int count;
    cudaLaunchConfig_t configuration = {2, 384, 200000};
    cudaOccupancyMaxActiveClusters(&count, paired, &configuration);
    show("active clusters", count, 66);
}

// NVIDIA's own calculator gives the right answer.
template <typename Kernel> static void occupancy(Kernel kernel, int threads, size_t shared) {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, kernel);
    cudaOccDeviceProp device = gpu;
    cudaOccFuncAttributes function = attributes;
    function.numBlockBarriers = 0;
    cudaOccDeviceState state;
    cudaOccResult right;
    cudaOccMaxActiveBlocksPerMultiprocessor(&right, &device, &function, &state, threads, shared);
    int blocks;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared);
    show("occupancy", blocks, right.activeBlocksPerMultiprocessor);
}

static int tensor_map(int offset, cuuint64_t rows, cuuint64_t stride, cuuint32_t box, int swizzle) {
    decltype(&cuTensorMapEncodeTiled) encode;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode, 12000, 0);
    CUtensorMap map;
    cuuint64_t sizes[] = {1001, rows};
    cuuint32_t boxes[] = {box, 8}, steps[] = {1, 1};
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, memory + offset, sizes, &stride, boxes, steps, {},
                  (CUtensorMapSwizzle)swizzle, {}, {});
}

static void tensor_maps() {
    show("tensor map", tensor_map(16, 64, 2016, 64, 3) + tensor_map(0, 64, 0, 256, 0));
    show("odd address", tensor_map(2, 64, 2016, 64, 3), 1, "tensor-map");
    show("no rows", tensor_map(0, 0, 2016, 64, 3), 1, "tensor-map");
    show("odd stride", tensor_map(0, 64, 2002, 64, 3), 1, "tensor-map");
    show("large box", tensor_map(0, 64, 2016, 512, 0), 1, "tensor-map");
    show("odd box", tensor_map(0, 64, 2016, 12, 0), 1, "tensor-map");
    show("box beyond its swizzle", tensor_map(0, 64, 2016, 128, 3), 1, "tensor-map");
}

static cudaStream_t own, side, third;
static cudaGraph_t graph;

static int work(cudaStream_t stream) { return cudaLaunchKernel((void *)bounded, 1, 1, nullptr, 0, stream); }

static int wait(cudaStream_t stream, cudaStream_t other, unsigned flags = 0) {
    cudaEvent_t event;
    cudaEventCreate(&event);
    cudaEventRecord(event, other);
    return cudaStreamWaitEvent(stream, event, flags);
}

// The result is the first error.
template <typename Call> static int captured(Call call, unsigned flags = 0, int mode = cudaStreamCaptureModeGlobal) {
    for (cudaStream_t *stream : {&own, &side, &third}) cudaStreamCreateWithFlags(stream, flags);
    cudaStreamBeginCapture(own, (cudaStreamCaptureMode)mode);
    work(own);
    int error = call(), ended = cudaStreamEndCapture(own, &graph);
    return error ? error : ended;
}

static int end_in_another_thread() {
    pthread_t thread;
    void *error;
    pthread_create(&thread, nullptr, [](void *) { return (void *)(long)cudaStreamEndCapture(own, &graph); }, nullptr);
    pthread_join(thread, &error);
    return (long)error;
}

static void captures() {
    void *other;
    const char *streams = "capture-streams";
    show("joined", captured([] { return wait(side, own), work(side), wait(own, side); }));
    show("joined through another",
         captured([] { return wait(side, own), work(side), wait(third, side), work(third), wait(own, third); }));
    show("forked with no work", captured([] { return wait(side, own); }));
    show("unjoined", captured([] { return wait(side, own), work(side); }), 904, streams);
    show("work after the join", captured([] { return wait(side, own), wait(own, side), work(side); }), 904, streams);
    show("uncaptured work", captured([] { return work(side), wait(own, side); }), 905, streams);
    show("as an external event", captured([] { return work(side), wait(own, side, cudaEventWaitExternal); }));
    show("ended in a fork", captured([] { return wait(side, own), cudaStreamEndCapture(side, &graph); }), 903, streams);
    show("ended in another thread", captured(end_in_another_thread), 908, "capture");
    show("merged", captured([] { return cudaStreamBeginCapture(side, cudaStreamCaptureModeRelaxed), wait(own, side); }),
         902, streams);
    cudaStreamEndCapture(side, &graph);
    show("legacy launch", captured([] { return work(0); }), 906, "capture");
    show("legacy copy", captured([&] { return cudaMemcpy(&other, memory, 4, cudaMemcpyDefault); }), 906, "capture");
    show("the thread's own default stream", captured([] { return cudaMemsetAsync_ptsz(memory, 0, 4, 0); }));
    show("beside a non-blocking stream", captured([] { return work(0); }, cudaStreamNonBlocking), 0, "left-out-of-graph");
    show("pinning", captured([&] { return cudaHostAlloc(&other, 4, 0); }), 900, "capture");
    show("freeing", captured([] { return cudaFree(memory); }), 900, "capture");
    show("relaxed", captured([&] { return cudaHostAlloc(&other, 4, 0); }, 0, cudaStreamCaptureModeRelaxed));
}

static void symbols_and_reset() {
    int value = 7, *address;
    cudaMemcpyToSymbol(table, &value, 4, 8);
    cudaGetSymbolAddress((void **)&address, table);
    cudaMemcpy(&(value = 0), address + 2, 4, cudaMemcpyDeviceToHost);
    show("symbol by address", value, 7);
    cudaMemcpyFromSymbol(&(value = 0), table, 4, 8);
    show("symbol by name", value, 7);
    show("beyond a symbol", cudaMemcpyToSymbol(table, &value, 4, 16), 1);
    size_t available, total;
    cudaMalloc(&address, 30ul << 30);
    cudaDeviceReset();
    cudaMemGetInfo(&available, &total);
    show("GiB in use after a reset", (total - available) >> 30);
}

int main(int count, char **) {
    if (count > 1) {
        for (void *kernel : {(void *)hungry, (void *)tiled, (void *)bounded}) {
            cudaFuncAttributes attributes;
            const char *name;
            cudaFuncGetAttributes(&attributes, kernel);
            cudaFuncGetName(&name, kernel);
            printf("%s %d %zu\n", name, attributes.numRegs, attributes.sharedSizeBytes);
        }
        return 0;
    }
    cudaGetDeviceProperties(&gpu, 0);
    cudaMalloc(&memory, 1 << 20);
    launches();
    for (int threads : {32, 100, 384}) {
        occupancy(hungry, threads, 0);
        occupancy(empty, threads, 0);
        occupancy(tiled, threads, 5000);
        occupancy(empty, threads, 60000);
    }
    if (gpu.major == 8) {
        show("cluster before Hopper", launch(empty, 2, 32, 0, 2), 912, "cluster");
        show("tensor map before Hopper", tensor_map(0, 64, 2016, 64, 3), 1, "tensor-map");
    } else {
        clusters();
        tensor_maps();
    }
    captures();
    symbols_and_reset();
}
