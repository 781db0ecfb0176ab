/* Reduction kernels that take one item at a time: vectors of one lane, and long doubles. */
#include <float.h>
#include <math.h>

#define TARGET
#define VECTOR_BYTES(itemsize) (itemsize)
#define UNROLL 1
#include "reduce_kernels.h"

/* The x87 format fills 10 bytes; the rest is padding. */
enum { SIGNIFICANT_BYTES = LDBL_MANT_DIG == 64 ? 10 : sizeof(long double) };

typedef long double Real;
typedef struct { unsigned char bytes[sizeof(long double)]; } StoredReal;
typedef struct { StoredReal real, imaginary; } StoredComplex;
typedef struct { long double real, imaginary; } Complex;

INLINE long double load_real(StoredReal stored)
{
    long double value;
    memcpy(&value, stored.bytes, sizeof value);
    return value;
}

INLINE StoredReal store_real(long double value)
{
    StoredReal stored = {{0}};
    if (isnan(value))
        value = __builtin_nanl("");
    memcpy(stored.bytes, &value, SIGNIFICANT_BYTES);
    return stored;
}

INLINE long double lesser_Real(long double a, long double b)
{
    return isnan(a) || a < b || (a == b && signbit(a)) ? a : b;
}

INLINE long double greater_Real(long double a, long double b)
{
    return isnan(a) || a > b || (a == b && !signbit(a)) ? a : b;
}

INLINE Complex load_complex(StoredComplex stored)
{
    return (Complex){load_real(stored.real), load_real(stored.imaginary)};
}

INLINE StoredComplex store_complex(Complex value)
{
    return (StoredComplex){store_real(value.real), store_real(value.imaginary)};
}

/* Neither x87 nor aarch64's software floats have a fused multiply-add to guard against. */
INLINE Complex multiply_complex(Complex a, Complex b)
{
    return (Complex){a.real * b.real - a.imaginary * b.imaginary,
                     a.imaginary * b.real + a.real * b.imaginary};
}

#define AVERAGE_real(total) store_real(total / (long double)divisor)

FLOAT_KERNELS(real, StoredReal, Real, load_real, store_real)
KERNEL(prod_complex, StoredComplex, Complex, load_complex, multiply_complex, store_complex)

const Variant ucomm_scalar = {
    "scalar",
    {
        KERNEL_ROWS,
        [UCOMM_LONGDOUBLE] = FLOAT_ROW(real),
        [UCOMM_CLONGDOUBLE] = COMPLEX_ROW(complex, real),
    },
};
