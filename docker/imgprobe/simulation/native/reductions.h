/* Arithmetic on NCCL's data types. */
#ifndef REDUCTIONS_H
#define REDUCTIONS_H

#include "simulator.h"

/* These are the numbers of ncclDataType_t and ncclRedOp_t. */
typedef enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, TYPE_COUNT } DataType;
typedef enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, FIRST_SCALED_SUM } Reduction;

size_t size_of(DataType type);
void reduce(void *total, const void *part, size_t count, DataType type, Reduction reduction);
void scale(void *values, size_t count, DataType type, double factor);
double read_number(const void *values, size_t index, DataType type);

#endif
