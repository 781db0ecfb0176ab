/* Reduction kernels that take one item at a time. */
#include <float.h>
#include <math.h>

#define TARGET
#define VECTOR_BYTES(itemsize) (itemsize)
#define UNROLL 1
/* gcc keeps float vectors of one lane on the stack, which doubles the cost of a tiny sum. */
#define OWN_FLOAT_KERNELS
#include "reduce_kernels.h"

#define SCALAR_HELPERS(F, quiet_nan)                                                             \
    INLINE F canonical_##F(F value)                                                              \
    {                                                                                            \
        return isnan(value) ? quiet_nan : value;                                                 \
    }                                                                                            \
    INLINE F lesser_##F(F a, F b)                                                                \
    {                                                                                            \
        return isnan(a) || a < b || (a == b && signbit(a)) ? a : b;                              \
    }                                                                                            \
    INLINE F greater_##F(F a, F b)                                                               \
    {                                                                                            \
        return isnan(a) || a > b || (a == b && !signbit(a)) ? a : b;                             \
    }

typedef long double Long;

SCALAR_HELPERS(float, __builtin_nanf(""))
SCALAR_HELPERS(double, __builtin_nan(""))
SCALAR_HELPERS(Long, __builtin_nanl(""))

#define AVERAGE_f32(total) canonical_float(total / (float)divisor)
#define AVERAGE_f64(total) canonical_double(total / (double)divisor)

FLOAT_KERNELS(f32, float, float, SAME, canonical_float)
FLOAT_KERNELS(f64, double, double, SAME, canonical_double)

/* The x87 format fills 10 bytes; the rest is padding, which is stored as zeros. */
enum { SIGNIFICANT_BYTES = LDBL_MANT_DIG == 64 ? 10 : sizeof(Long) };

typedef struct { unsigned char bytes[sizeof(Long)]; } StoredReal;
typedef struct { StoredReal real, imaginary; } StoredComplex;
typedef struct { Long real, imaginary; } Complex;

INLINE Long load_real(StoredReal stored)
{
    Long value;
    memcpy(&value, stored.bytes, sizeof value);
    return value;
}

INLINE StoredReal store_real(Long value)
{
    StoredReal stored = {{0}};
    value = canonical_Long(value);
    memcpy(stored.bytes, &value, SIGNIFICANT_BYTES);
    return stored;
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

#define AVERAGE_real(total) store_real(total / (Long)divisor)

FLOAT_KERNELS(real, StoredReal, Long, load_real, store_real)
KERNEL(prod_complex, StoredComplex, Complex, load_complex, multiply_complex, store_complex)

const Variant ucomm_scalar = {
    "scalar",
    {
        KERNEL_ROWS,
        [UCOMM_LONGDOUBLE] = FLOAT_ROW(real),
        [UCOMM_CLONGDOUBLE] = COMPLEX_ROW(complex, real),
    },
};
