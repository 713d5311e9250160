/* A tensor map is checked against the rules that cuda.h gives for it. Only a kernel reads one, so none is written. */
#include "simulator.h"

#include <inttypes.h>
#include <stdarg.h>

/* These are from CUtensorMapDataType, CUtensorMapInterleave and CUtensorMapSwizzle. */
enum { FIRST_FLOAT = 6, PACKED_4_BITS = 13, PADDED_4_BITS, PADDED_6_BITS, KNOWN_TYPES };
enum { NOT_INTERLEAVED, INTERLEAVED_32 = 2 };
enum { NO_SWIZZLE, SWIZZLE_32, KNOWN_SWIZZLES = 7 };
enum { MAX_RANK = 5, MAX_BOX = 256, MAX_STEP = 8, MAX_PIXELS = 1024 };

static const unsigned bits_of[KNOWN_TYPES] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6};
static const unsigned span_of[KNOWN_SWIZZLES] = {0, 32, 64, 128, 128, 128, 128};

typedef struct {
    unsigned type, rank;
    const void *address;
    const uint64_t *sizes, *strides;
    const uint32_t *steps;
    unsigned interleave, swizzle, fills_with_nan;
} Map;

static __attribute__((format(printf, 1, 2))) int refuse(const char *format, ...) {
    char detail[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    record_fault("tensor-map", "", "", "", detail);
    return returned_directly(INVALID_VALUE);
}

static bool is_padded(Map map) { return map.type == PADDED_4_BITS || map.type == PADDED_6_BITS; }

static int check_address(const void *address, unsigned alignment) {
    return (uintptr_t)address % alignment ? refuse("Its address is not a multiple of %u bytes.", alignment) : SUCCESS;
}

static int check_tensor(Map map, unsigned least_rank) {
    if (!gpu()->attributes[HAS_TENSOR_MAPS]) return refuse("Tensor maps need Hopper or a later GPU.");
    if (map.rank < least_rank || map.rank > MAX_RANK) {
        return refuse("It has %u dimensions, and must have %u to %d.", map.rank, least_rank, MAX_RANK);
    }
    unsigned alignment = map.interleave == INTERLEAVED_32 || is_padded(map) ? 32 : 16;
    for (unsigned axis = 0; axis < map.rank; axis++) {
        if (!map.sizes[axis] || map.sizes[axis] > 1ull << 32) {
            return refuse("Dimension %u has %" PRIu64 " elements, and must have 1 to 2^32.", axis, map.sizes[axis]);
        }
        uint64_t stride = axis ? map.strides[axis - 1] : 0;
        if (stride % alignment || stride >= 1ull << 40) {
            return refuse("Dimension %u has a stride of %" PRIu64 " bytes, which must be a multiple of %u below 2^40.",
                          axis, stride, alignment);
        }
        bool uses_step = axis || map.interleave != NOT_INTERLEAVED;
        if (uses_step && (!map.steps[axis] || map.steps[axis] > MAX_STEP)) {
            return refuse("Dimension %u has an element stride of %u, which must be 1 to 8.", axis, map.steps[axis]);
        }
    }
    unsigned multiple = is_padded(map) ? 128 : map.type == PACKED_4_BITS ? 2 : 1;
    if (map.sizes[0] % multiple) return refuse("A packed row must be a multiple of %u elements.", multiple);
    if (map.interleave == INTERLEAVED_32 && map.swizzle != SWIZZLE_32) {
        return refuse("An interleave of 32 bytes needs a swizzle of 32 bytes.");
    }
    if (map.fills_with_nan && (map.type < FIRST_FLOAT || (map.type >= PACKED_4_BITS && map.type < KNOWN_TYPES))) {
        return refuse("Only a floating-point type can be filled with NaN.");
    }
    return check_address(map.address, alignment);
}

/* `elements` is the innermost side of the box that one copy moves, and `unit` the bytes that must divide it. */
static int check_row(Map map, uint32_t elements, unsigned unit) {
    if (is_padded(map) && elements != 128) return refuse("For its packed type, a row of its box must be 128 elements.");
    if (map.interleave != NOT_INTERLEAVED || map.type >= KNOWN_TYPES) return SUCCESS;
    unsigned bytes = elements * bits_of[map.type] / 8, span = map.swizzle < KNOWN_SWIZZLES ? span_of[map.swizzle] : 0;
    if (bytes % unit) return refuse("A row of its box is %u bytes, which must be a multiple of %u.", bytes, unit);
    if (span && bytes > span) return refuse("A row of its box is %u bytes, and its swizzle allows %u.", bytes, span);
    return SUCCESS;
}

API int cuTensorMapEncodeTiled(UNUSED void *result, unsigned type, unsigned rank, const void *address,
                               const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                               const uint32_t *steps, unsigned interleave, unsigned swizzle, UNUSED int promotion,
                               unsigned fill) {
    Map map = {type, rank, address, sizes, strides, steps, interleave, swizzle, fill};
    int error = check_tensor(map, interleave == NOT_INTERLEAVED ? 1 : 3);
    for (unsigned axis = 0; axis < rank && !error; axis++) {
        if (box[axis] && box[axis] <= MAX_BOX) continue;
        error = refuse("Its box has %u elements in dimension %u, and must have 1 to %d.", box[axis], axis, MAX_BOX);
    }
    return error ? error : check_row(map, box[0], 16);
}

static int check_columns(Map map, uint32_t channels, uint32_t pixels) {
    int error = check_tensor(map, 3);
    if (!error && (channels > MAX_BOX || pixels > MAX_PIXELS)) {
        error = refuse("It has %u channels and %u pixels, and the limits are 256 and 1024.", channels, pixels);
    }
    return error ? error : check_row(map, channels, 1);
}

API int cuTensorMapEncodeIm2col(UNUSED void *result, unsigned type, unsigned rank, const void *address,
                                const uint64_t *sizes, const uint64_t *strides, const int *lower, const int *upper,
                                uint32_t channels, uint32_t pixels, const uint32_t *steps, unsigned interleave,
                                unsigned swizzle, UNUSED int promotion, unsigned fill) {
    Map map = {type, rank, address, sizes, strides, steps, interleave, swizzle, fill};
    int error = check_columns(map, channels, pixels);
    /* The offsets of a corner share 16 bits. */
    for (unsigned axis = 0; !error && axis < rank - 2; axis++) {
        int limit = 1 << (16 / (rank - 2) - 1);
        if (lower[axis] >= -limit && lower[axis] < limit && upper[axis] >= -limit && upper[axis] < limit) continue;
        error = refuse("The offsets of its corners must be %d to %d.", -limit, limit - 1);
    }
    return error;
}

API int cuTensorMapEncodeIm2colWide(UNUSED void *result, unsigned type, unsigned rank, const void *address,
                                    const uint64_t *sizes, const uint64_t *strides, UNUSED int lower, UNUSED int upper,
                                    uint32_t channels, uint32_t pixels, const uint32_t *steps, unsigned interleave,
                                    int ignores_pixels, unsigned swizzle, UNUSED int promotion, unsigned fill) {
    if (gpu()->capability < 100) return refuse("A wide im2col map needs Blackwell or a later GPU.");
    Map map = {type, rank, address, sizes, strides, steps, interleave, swizzle, fill};
    return check_columns(map, channels, ignores_pixels ? 0 : pixels);
}

API int cuTensorMapReplaceAddress(UNUSED void *map, const void *address) { return check_address(address, 16); }
