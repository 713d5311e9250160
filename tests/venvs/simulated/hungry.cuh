// Keeps 80 values live, so that each thread needs more than the 64 registers that a block of 1024 leaves it.
extern "C" __global__ void hungry(float *x, int rounds) {
    float values[80];
#pragma unroll
    for (int i = 0; i < 80; i++) values[i] = x[i * 1024 + threadIdx.x];
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
#pragma unroll
        for (int i = 0; i < 80; i++) values[i] = values[i] * values[(i + 7) % 80] + 1;
    }
#pragma unroll
    for (int i = 0; i < 80; i++) x[i * 1024 + threadIdx.x] = values[i];
}
