/* Copies and fills are real, up to LARGEST_COPY. A larger one leaves zeros, unless hooks/values/ writes its result. */
#include "simulator.h"

#include <sys/mman.h>
#include <unistd.h>

#define LARGEST_QUICK_COPY ((size_t)64 << 10)
#define LARGEST_UPLOAD ((size_t)256 << 20)

/* The host's own pages take no memory afterwards either. Those that it shares keep what they had. */
static void discard(char *start, size_t size, size_t largest_cleared) {
    size_t page = getpagesize(), head = -(uintptr_t)start % page, middle = (size - head) / page * page;
    if (size <= largest_cleared || madvise(start + head, middle, MADV_DONTNEED)) {
        clear_memory(start, size);
        return;
    }
    memset(start, 0, head);
    memset(start + head + middle, 0, size - head - middle);
}

/* A large job's shards are small, and a checkpoint copies all of them to the host. */
static bool is_blank_shard(const void *from, size_t size) {
    return size > LARGEST_QUICK_COPY && is_large_job() && hooks_write_result() && !before_zeros(from, size);
}

static void move(void *to, const void *from, size_t size) {
    bool from_device = is_device_memory(from), to_device = is_device_memory(to);
    if (to_device && size > LARGEST_QUICK_COPY && hooks_write_result()) return;
    bool is_too_large = size > (to_device && !from_device && hooks_see_uploads() ? LARGEST_UPLOAD : LARGEST_COPY);
    if (is_too_large) note_uncomputed_work();
    bool is_working_memory = from_device && !to_device && note_read_by_host();
    if (is_working_memory || is_too_large) {
        discard(to, size, LARGEST_COPY);
    } else if (is_blank_shard(from, size) && !to_device) {
        discard(to, size, LARGEST_QUICK_COPY);
    } else {
        memmove(to, from, size);
    }
}

API int cudaMemcpyAsync(void *to, const void *from, size_t size, UNUSED int direction, Stream *stream) {
    bool runs_now;
    int error = enqueue(stream, &runs_now);
    if (runs_now && size) move(to, from, size);
    return runtime_result(error);
}

API int cudaMemcpy(void *to, const void *from, size_t size) { return cudaMemcpyAsync(to, from, size, 0, NULL); }
ALIAS(cuMemcpy, cudaMemcpy);
ALIAS(cuMemcpyHtoD_v2, cudaMemcpy);
ALIAS(cuMemcpyDtoH_v2, cudaMemcpy);
ALIAS(cuMemcpyDtoD_v2, cudaMemcpy);

API int cuMemcpyAsync(void *to, const void *from, size_t size, Stream *stream) {
    return cudaMemcpyAsync(to, from, size, 0, stream);
}
ALIAS(cuMemcpyHtoDAsync_v2, cuMemcpyAsync);
ALIAS(cuMemcpyDtoHAsync_v2, cuMemcpyAsync);
ALIAS(cuMemcpyDtoDAsync_v2, cuMemcpyAsync);

API int cudaMemcpyPeerAsync(void *to, UNUSED int to_device, const void *from, UNUSED int from_device, size_t size,
                            Stream *stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

API int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height,
                          UNUSED int direction, Stream *stream) {
    bool runs_now;
    int error = enqueue(stream, &runs_now);
    if (width * height > LARGEST_COPY) {
        note_uncomputed_work();
    } else if (runs_now) {
        for (size_t row = 0; row < height; row++) move(to + row * to_pitch, from + row * from_pitch, width);
    }
    return runtime_result(error);
}

API int cudaMemcpy2D(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width, size_t height) {
    return cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, 0, NULL);
}

API int cudaMemsetAsync(void *to, int value, size_t size, Stream *stream) {
    bool runs_now;
    int error = enqueue(stream, &runs_now);
    if (!runs_now || !size) return runtime_result(error);
    if (value && size <= LARGEST_COPY) {
        memset(to, value, size);
    } else {
        if (value) note_uncomputed_work();
        clear_memory(to, size);
    }
    return SUCCESS;
}
ALIAS(cuMemsetD8Async, cudaMemsetAsync);

API int cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }
ALIAS(cuMemsetD8_v2, cudaMemset);

API int cuMemsetD32Async(uint32_t *to, uint32_t value, size_t count, Stream *stream) {
    if (count * sizeof *to > LARGEST_COPY) return cudaMemsetAsync(to, value != 0, count * sizeof *to, stream);
    bool runs_now;
    int error = enqueue(stream, &runs_now);
    for (size_t index = 0; runs_now && index < count; index++) to[index] = value;
    return error;
}

API int cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t count) { return cuMemsetD32Async(to, value, count, NULL); }
