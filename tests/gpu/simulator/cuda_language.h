/* What kernels.cu needs of CUDA C++, for a C compiler. Include it first.
 *
 * A kernel becomes an exported function. Its caller sets the four variables below, then calls it
 * once for each thread. */
#ifndef CUDA_LANGUAGE_H
#define CUDA_LANGUAGE_H

#include <string.h>

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define KERNEL __global__ void
#define UNROLLED
#define ROLLED

typedef struct {
    unsigned x, y, z;
} dim3;

typedef struct __attribute__((aligned(16))) {
    unsigned x, y, z, w;
} uint4;

static _Thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

#define REINTERPRET(name, From, To)                                                              \
    static inline To name(From from)                                                             \
    {                                                                                            \
        To to;                                                                                   \
        memcpy(&to, &from, sizeof to);                                                           \
        return to;                                                                               \
    }

REINTERPRET(__float_as_int, float, int)
REINTERPRET(__int_as_float, int, float)
REINTERPRET(__double_as_longlong, double, long long)
REINTERPRET(__longlong_as_double, long long, double)

/* A product that has been to memory cannot be fused with a sum. */
static inline float __fmul_rn(float a, float b)
{
    volatile float product = a * b;
    return product;
}

static inline double __dmul_rn(double a, double b)
{
    volatile double product = a * b;
    return product;
}

/* PTX's cvt.f32.f16. Like the next, it gives the device's own NaN, which is not the host's. */
static inline float half_to_float(unsigned short half)
{
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    if (exponent == 31 && fraction)
        return __int_as_float(0x7fffffff);
    float magnitude = __int_as_float((exponent + 112) << 23 | fraction << 13);
    if (exponent == 0)
        magnitude = fraction * 0x1p-24f;
    else if (exponent == 31)
        magnitude = __builtin_inff();
    return half >> 15 ? -magnitude : magnitude;
}

/* PTX's cvt.rn.f16.f32. */
static inline unsigned short float_to_half(float value)
{
    if (value != value)
        return 0x7fff;
    const int sign = __float_as_int(value) < 0 ? 0x8000 : 0;
    const float magnitude = __builtin_fabsf(value);
    if (magnitude >= 65520.0f)
        return sign | 0x7c00;
    int exponent = (__float_as_int(magnitude) >> 23) - 127;
    if (exponent < -14)
        exponent = -14;
    /* Count in the half's last place. From 2**23 on floats are whole, so the addition rounds. */
    const float places = magnitude * __int_as_float((127 + 10 - exponent) << 23) + 0x1p23f;
    return sign | (((exponent + 14) << 10) + (int)(places - 0x1p23f));
}

#endif
