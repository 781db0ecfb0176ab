/* Reductions that differ from ucomm's where NCCL's do: they start at the last rank, round at every
 * step, and pass over NaN in a minimum or maximum. */
#include <math.h>

#include "nccl.h"

size_t item_bytes(int dtype) {
    static const size_t sizes[DTYPES] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return sizes[dtype];
}

/* A float of 16 bits, of which `digits` follow the exponent. */
static double widen(uint16_t bits, int digits) {
    int top = 0x7fff >> digits, exponent = (bits & 0x7fff) >> digits;
    int fraction = bits & ((1 << digits) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                                  : ldexp(fraction | (exponent > 0) << digits,
                                          (exponent ?: 1) - top / 2 - digits);
    return bits >> 15 ? -size : size;
}

static uint16_t narrow(double value, int digits) {
    int top = 0x7fff >> digits, sign = signbit(value) ? 0x8000 : 0, infinity = top << digits;
    if (isnan(value)) return 0x7fff;
    if (isinf(value) || value == 0) return sign | (value ? infinity : 0);
    int exponent = fmax(ilogb(value) + top / 2, 1);
    int units = rint(ldexp(fabs(value), digits + top / 2 - exponent));
    int bits = ((exponent - 1) << digits) + units; /* whose leading one raises the exponent */
    return sign | (bits < infinity ? bits : infinity);
}

static double apply(int op, double left, double right) {
    return op == MAXIMUM   ? fmax(left, right)
           : op == MINIMUM ? fmin(left, right)
           : op == PRODUCT ? left * right
                           : left + right;
}

#define ITEM(Type, rank) ((Type *)parts[rank]->data)[index]

#define REDUCE_FLOATS(Type, load, store)                                                  \
    scale = load(store(scale));                                                           \
    for (size_t index = 0; index < signature.count; index++) {                            \
        Type total = store(scale * load(ITEM(Type, part_count - 1)));                     \
        for (int rank = part_count - 2; rank >= 0; rank--) {                              \
            Type item = store(scale * load(ITEM(Type, rank)));                            \
            total = store(apply(op, load(total), load(item)));                            \
        }                                                                                 \
        ((Type *)target)[index] = total;                                                  \
    }                                                                                     \
    return

#define REDUCE_INTEGERS(Type)                                                             \
    for (size_t index = 0; index < signature.count; index++) {                            \
        Type total = ITEM(Type, part_count - 1);                                          \
        for (int rank = part_count - 2; rank >= 0; rank--) {                              \
            Type item = ITEM(Type, rank);                                                 \
            if (op == MAXIMUM || op == MINIMUM)                                           \
                total = (item > total) == (op == MAXIMUM) ? item : total;                 \
            else                                                                          \
                total = op == PRODUCT ? (uint64_t)total * item : (uint64_t)total + item;  \
        }                                                                                 \
        ((Type *)target)[index] = op == AVERAGE ? total / part_count : total;             \
    }                                                                                     \
    return

static double from_half(uint16_t bits) { return widen(bits, 10); }
static double from_bfloat(uint16_t bits) { return widen(bits, 7); }
static uint16_t to_half(double value) { return narrow(value, 10); }
static uint16_t to_bfloat(double value) { return narrow(value, 7); }

void reduce(void *target, Message **parts, int part_count, Signature signature) {
    int op = signature.op;
    double scale = op == AVERAGE ? 1.0 / part_count : 1; /* of floats, before they are summed */
    switch (signature.dtype) {
    case INT8: REDUCE_INTEGERS(int8_t);
    case UINT8: REDUCE_INTEGERS(uint8_t);
    case INT32: REDUCE_INTEGERS(int32_t);
    case UINT32: REDUCE_INTEGERS(uint32_t);
    case INT64: REDUCE_INTEGERS(int64_t);
    case UINT64: REDUCE_INTEGERS(uint64_t);
    case FLOAT16: REDUCE_FLOATS(uint16_t, from_half, to_half);
    case BFLOAT16: REDUCE_FLOATS(uint16_t, from_bfloat, to_bfloat);
    case FLOAT32: REDUCE_FLOATS(float, (double), (float));
    case FLOAT64: REDUCE_FLOATS(double, (double), (double));
    }
}
