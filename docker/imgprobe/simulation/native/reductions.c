#include "reductions.h"

#include <math.h>

size_t size_of(DataType type) {
    static const size_t sizes[TYPE_COUNT] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[type];
}

typedef union {
    float number;
    uint32_t bits;
} Float;

static float from_half(uint16_t half) {
    Float value = {.bits = (uint32_t)(half & 0x7fff) << 13};
    value.number *= 0x1p112f;
    if ((half & 0x7c00) == 0x7c00) value.bits |= 0x7f800000;
    return half & 0x8000 ? -value.number : value.number;
}

static uint16_t to_half(float number) {
    uint16_t sign = signbit(number) ? 0x8000 : 0;
    if (isnan(number)) return 0x7e00;
    if (fabsf(number) >= 65520) return sign | 0x7c00;
    Float value = {fabsf(number) * 0x1p-112f};
    return sign | (value.bits + 0xfff + (value.bits >> 13 & 1)) >> 13;
}

static uint16_t to_bfloat(float number) {
    Float value = {number};
    return isnan(number) ? 0x7fc0 : (value.bits + 0x7fff + (value.bits >> 16 & 1)) >> 16;
}

double read_number(const void *values, size_t index, DataType type) {
    switch (type) {
    case F16: return from_half(((const uint16_t *)values)[index]);
    case BF16: return (Float){.bits = (uint32_t)((const uint16_t *)values)[index] << 16}.number;
    case F32: return ((const float *)values)[index];
    case F64: return ((const double *)values)[index];
    case I8: return ((const int8_t *)values)[index];
    case U8: return ((const uint8_t *)values)[index];
    case I32: return ((const int32_t *)values)[index];
    case U32: return ((const uint32_t *)values)[index];
    case I64: return ((const int64_t *)values)[index];
    case U64: return ((const uint64_t *)values)[index];
    default: return 0;
    }
}

/* FP8 is not reduced, and keeps the first rank's values. */
static void write_number(void *values, size_t index, DataType type, double number) {
    switch (type) {
    case F16: ((uint16_t *)values)[index] = to_half(number); break;
    case BF16: ((uint16_t *)values)[index] = to_bfloat(number); break;
    case F32: ((float *)values)[index] = number; break;
    case F64: ((double *)values)[index] = number; break;
    case I8:
    case U8: ((uint8_t *)values)[index] = (int64_t)number; break;
    case I32:
    case U32: ((uint32_t *)values)[index] = (int64_t)number; break;
    case I64:
    case U64: ((int64_t *)values)[index] = number; break;
    default: note_uncomputed_work();
    }
}

#define COMBINE(reduction, a, b) \
    (reduction == PRODUCT ? a * b : reduction == MAXIMUM ? (a > b ? a : b) : reduction == MINIMUM ? (a < b ? a : b) : a + b)

void reduce(void *total, const void *part, size_t count, DataType type, Reduction reduction) {
    for (size_t index = 0; index < count; index++) {
        /* A double has too few digits for a 64-bit integer. */
        if (type == I64) {
            int64_t a = ((int64_t *)total)[index], b = ((const int64_t *)part)[index];
            ((int64_t *)total)[index] = COMBINE(reduction, a, b);
        } else if (type == U64) {
            uint64_t a = ((uint64_t *)total)[index], b = ((const uint64_t *)part)[index];
            ((uint64_t *)total)[index] = COMBINE(reduction, a, b);
        } else {
            double a = read_number(total, index, type), b = read_number(part, index, type);
            write_number(total, index, type, COMBINE(reduction, a, b));
        }
    }
}

void scale(void *values, size_t count, DataType type, double factor) {
    for (size_t index = 0; index < count; index++) {
        write_number(values, index, type, read_number(values, index, type) * factor);
    }
}
