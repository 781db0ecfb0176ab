/* Every reduction kernel, written once in the vector extension that gcc and clang share.
 *
 * A variant's file defines these macros and then includes this one:
 *   TARGET                       the function attribute that enables its instruction set
 *   VECTOR_BYTES(itemsize)       the width of a vector of such items
 *   UNROLL                       how many vectors to reduce side by side
 * and, where it can do better than the generic code:
 *   WIDEN_HALVES, NARROW_HALVES  conversions between float16 and float32
 *   WIDEN_BITS, NARROW_BITS      conversions between 16-bit and 32-bit unsigned integers
 *   OWN_FLOAT_KERNELS            set if it defines the float32 and float64 kernels itself
 *
 * A kernel keeps a few vectors in registers while it visits every source, and only then stores
 * them. So memory is passed over once, a result may replace any source, and 16-bit floats are
 * rounded once.
 */
#include <string.h>

#include "reduce_variant.h"

#define INLINE static inline __attribute__((always_inline, unused)) TARGET
#define VECTOR_OF(item, itemsize) item __attribute__((vector_size(VECTOR_BYTES(itemsize))))
#define SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

typedef VECTOR_OF(uint8_t, 1) u8;
typedef VECTOR_OF(uint16_t, 2) u16;
typedef VECTOR_OF(uint32_t, 4) u32;
typedef VECTOR_OF(uint64_t, 8) u64;
typedef VECTOR_OF(int8_t, 1) i8;
typedef VECTOR_OF(int16_t, 2) i16;
typedef VECTOR_OF(int32_t, 4) i32;
typedef VECTOR_OF(int64_t, 8) i64;
typedef VECTOR_OF(float, 4) f32;
typedef VECTOR_OF(double, 8) f64;
/* Real and imaginary parts alternate. */
typedef VECTOR_OF(float, 8) c64;
typedef VECTOR_OF(double, 16) c128;
typedef VECTOR_OF(uint32_t, 8) c64_bits;
typedef VECTOR_OF(uint64_t, 16) c128_bits;
/* As many 16-bit floats as an f32 has lanes. */
typedef uint16_t halves __attribute__((vector_size(sizeof(f32) / 2)));

/* ---- The loop ---- */

/* Sources often lie in another core's cache, further away than the hardware looks ahead.
 * Nothing past their end is fetched, since that core may be writing there. */
enum { PREFETCH_BYTES = 1024, LINE_BYTES = 64 };

INLINE void prefetch(const char *source, int nbytes)
{
    for (int line = 0; line < nbytes; line += LINE_BYTES)
        __builtin_prefetch(source + PREFETCH_BYTES + line);
}

#define REDUCE_VECTORS(width, Stored, Value, widen, combine, narrow)                             \
    for (; end - position >= width * (int64_t)sizeof(Stored);                                    \
         position += width * sizeof(Stored)) {                                                   \
        Value totals[width];                                                                     \
        Stored stored;                                                                           \
        const bool more_follows =                                                                \
            width > 1 && end - position >= PREFETCH_BYTES + width * (int64_t)sizeof stored;      \
        const char *source = (const char *)sources[0] + position;                                \
        if (more_follows)                                                                        \
            prefetch(source, width * sizeof stored);                                             \
        EACH_VECTOR(width) {                                                                     \
            memcpy(&stored, source + vector * sizeof stored, sizeof stored);                     \
            totals[vector] = widen(stored);                                                      \
        }                                                                                        \
        for (int index = 1; index < source_count; index++) {                                     \
            source = (const char *)sources[index] + position;                                    \
            if (more_follows)                                                                    \
                prefetch(source, width * sizeof stored);                                         \
            EACH_VECTOR(width) {                                                                 \
                memcpy(&stored, source + vector * sizeof stored, sizeof stored);                 \
                totals[vector] = combine(totals[vector], widen(stored));                         \
            }                                                                                    \
        }                                                                                        \
        EACH_VECTOR(width) {                                                                     \
            stored = narrow(totals[vector]);                                                     \
            memcpy(target + position + vector * sizeof stored, &stored, sizeof stored);          \
            if (mirror)                                                                          \
                memcpy(mirror + position + vector * sizeof stored, &stored, sizeof stored);      \
        }                                                                                        \
    }

#define EACH_VECTOR(width) _Pragma("GCC unroll 8") for (int vector = 0; vector < width; vector++)

/* `widen` turns what memory holds into what `combine` works on, and `narrow` turns it back.
 * `narrow` may be a macro that reads `divisor`. */
#define KERNEL(name, Stored, Value, widen, combine, narrow)                                      \
    TARGET static int64_t name(const Reduction *args, int64_t position, int64_t end)             \
    {                                                                                            \
        char *const target = args->target, *const mirror = args->mirror;                         \
        const void **const sources = args->sources;                                              \
        const int source_count = args->source_count;                                             \
        const int64_t divisor __attribute__((unused)) = args->divisor;                           \
        if (UNROLL > 1)                                                                          \
            REDUCE_VECTORS(UNROLL, Stored, Value, widen, combine, narrow)                        \
        REDUCE_VECTORS(1, Stored, Value, widen, combine, narrow)                                 \
        return position;                                                                         \
    }

#define SAME(a) (a)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

/* ---- Integers. Only min and max need the sign; unsigned arithmetic wraps. ---- */

#define TRUTH(a) ((__typeof__(a))((a) != 0))
#define LOWEST_BIT(a) ((a) & 1)
#define LESSER(a, b) SELECT((__typeof__(a))((a) < (b)), a, b)
#define GREATER(a, b) SELECT((__typeof__(a))((a) > (b)), a, b)

#define INTEGER_KERNELS(U, I)                                                                    \
    KERNEL(sum_##U, U, U, SAME, ADD, SAME)                                                       \
    KERNEL(prod_##U, U, U, SAME, MULTIPLY, SAME)                                                 \
    KERNEL(min_##U, U, U, SAME, LESSER, SAME)                                                    \
    KERNEL(max_##U, U, U, SAME, GREATER, SAME)                                                   \
    KERNEL(min_##I, I, I, SAME, LESSER, SAME)                                                    \
    KERNEL(max_##I, I, I, SAME, GREATER, SAME)                                                   \
    KERNEL(land_##U, U, U, TRUTH, AND, LOWEST_BIT)                                               \
    KERNEL(lor_##U, U, U, TRUTH, OR, LOWEST_BIT)                                                 \
    KERNEL(lxor_##U, U, U, TRUTH, XOR, LOWEST_BIT)

INTEGER_KERNELS(u8, i8)
INTEGER_KERNELS(u16, i16)
INTEGER_KERNELS(u32, i32)
INTEGER_KERNELS(u64, i64)

/* Bitwise operations are blind to the width of an item. */
KERNEL(band, u8, u8, SAME, AND, SAME)
KERNEL(bor, u8, u8, SAME, OR, SAME)
KERNEL(bxor, u8, u8, SAME, XOR, SAME)

/* ---- Floats ---- */

/* Which NaN an instruction returns depends on the processor and on the operand order that the
 * compiler picked, so all NaNs become one. */
#define DEFINE_CANONICAL(F, Bits, quiet_nan)                                                     \
    INLINE F canonical_##F(F value)                                                              \
    {                                                                                            \
        return (F)SELECT((Bits)(value != value), quiet_nan, (Bits)value);                        \
    }

/* Comparing both ways round gives two answers, which differ only for NaNs and for zeros of both
 * signs. Or-ing their bits keeps a NaN and prefers -0.0; max then flips the sign back. */
#define FLOAT_HELPERS(F, Bits, Item, quiet_nan, sign)                                            \
    DEFINE_CANONICAL(F, Bits, quiet_nan)                                                         \
    INLINE F lesser_##F(F a, F b)                                                                \
    {                                                                                            \
        return (F)(SELECT((Bits)(a < b), (Bits)a, (Bits)b) |                                     \
                   SELECT((Bits)(b < a), (Bits)b, (Bits)a));                                     \
    }                                                                                            \
    INLINE F greater_##F(F a, F b)                                                               \
    {                                                                                            \
        Bits one = SELECT((Bits)(a > b), (Bits)a, (Bits)b);                                      \
        Bits other = SELECT((Bits)(b > a), (Bits)b, (Bits)a);                                    \
        return (F)((one | other) ^ ((one ^ other) & sign));                                      \
    }                                                                                            \
    INLINE F divide_##F(F total, int64_t divisor)                                                \
    {                                                                                            \
        bool exact_reciprocal = (divisor & (divisor - 1)) == 0;                                  \
        return exact_reciprocal ? total * (1 / (Item)divisor) : total / (Item)divisor;           \
    }

FLOAT_HELPERS(f32, u32, float, 0x7fc00000u, 0x80000000u)
FLOAT_HELPERS(f64, u64, double, 0x7ff8000000000000u, 0x8000000000000000u)
DEFINE_CANONICAL(c64, c64_bits, 0x7fc00000u)
DEFINE_CANONICAL(c128, c128_bits, 0x7ff8000000000000u)

#ifndef WIDEN_BITS
#define WIDEN_BITS(stored) __builtin_convertvector(stored, u32)
#define NARROW_BITS(bits) __builtin_convertvector(bits, halves)
#endif

/* From the exponent bias of float16 to that of float32. */
#define REBIAS ((127u - 15u) << 23)

INLINE f32 widen_f16(halves stored)
{
#ifdef WIDEN_HALVES
    return WIDEN_HALVES(stored);
#else
    u32 bits = WIDEN_BITS(stored);
    u32 magnitude = (bits & 0x7fff) << 13;
    /* Give a subnormal the leading one of the smallest normal number, then subtract that. */
    u32 subnormal = (u32)((f32)(magnitude + REBIAS + (1u << 23)) - 0x1p-14f);
    u32 wide = SELECT((u32)((i32)magnitude < 1 << 23), subnormal, magnitude + REBIAS);
    wide |= (u32)((i32)magnitude >= 31 << 23) & 0x7f800000u;
    return (f32)(wide | (bits & 0x8000) << 16);
#endif
}

/* Drops `count` low bits, rounding to nearest even. */
INLINE u32 round_off(u32 bits, int count)
{
    return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

INLINE halves narrow_f16(f32 value)
{
    value = canonical_f32(value);
#ifdef NARROW_HALVES
    return NARROW_HALVES(value);
#else
    f32 magnitude = (f32)((u32)value & 0x7fffffffu);
    /* The last place of 0.5f is worth the smallest subnormal, so this addition rounds for us. */
    u32 subnormal = (u32)(magnitude + 0.5f) - 0x3f000000u;
    u32 bits = round_off((u32)magnitude - REBIAS, 13);
    bits = SELECT((u32)(magnitude < 0x1p-14f), subnormal, bits);
    bits = SELECT((u32)(magnitude < 0x1p16f), bits, 0x7c00u);
    bits |= (u32)(value != value) & 0x0200u;
    return NARROW_BITS(bits | ((u32)value >> 16 & 0x8000));
#endif
}

INLINE f32 widen_bf16(halves stored)
{
    return (f32)(WIDEN_BITS(stored) << 16);
}

INLINE halves narrow_bf16(f32 value)
{
    u32 bits = round_off((u32)canonical_f32(value), 16);
    return NARROW_BITS(bits);
}

#define AVERAGE_f16(total) narrow_f16(divide_f32(total, divisor))
#define AVERAGE_bf16(total) narrow_bf16(divide_f32(total, divisor))

#define FLOAT_KERNELS(name, Stored, F, widen, narrow)                                            \
    KERNEL(sum_##name, Stored, F, widen, ADD, narrow)                                            \
    KERNEL(prod_##name, Stored, F, widen, MULTIPLY, narrow)                                      \
    KERNEL(min_##name, Stored, F, widen, lesser_##F, narrow)                                     \
    KERNEL(max_##name, Stored, F, widen, greater_##F, narrow)                                    \
    KERNEL(mean_##name, Stored, F, widen, ADD, AVERAGE_##name)

FLOAT_KERNELS(f16, halves, f32, widen_f16, narrow_f16)
FLOAT_KERNELS(bf16, halves, f32, widen_bf16, narrow_bf16)

#define CONVERSION(convert, From, To)                                                            \
    TARGET static int64_t all_##convert(const Reduction *args, int64_t position, int64_t end)    \
    {                                                                                            \
        const char *const source = args->sources[0];                                             \
        char *const target = args->target;                                                       \
        for (; end - position >= (int64_t)sizeof(halves); position += sizeof(halves)) {          \
            From from;                                                                           \
            memcpy(&from, source + position * (sizeof from / sizeof(halves)), sizeof from);      \
            To to = convert(from);                                                               \
            memcpy(target + position * (sizeof to / sizeof(halves)), &to, sizeof to);            \
        }                                                                                        \
        return position;                                                                         \
    }

CONVERSION(widen_f16, halves, f32)
CONVERSION(widen_bf16, halves, f32)
CONVERSION(narrow_f16, f32, halves)
CONVERSION(narrow_bf16, f32, halves)

#ifndef OWN_FLOAT_KERNELS
#define AVERAGE_f32(total) canonical_f32(divide_f32(total, divisor))
#define AVERAGE_f64(total) canonical_f64(divide_f64(total, divisor))
FLOAT_KERNELS(f32, f32, f32, SAME, canonical_f32)
FLOAT_KERNELS(f64, f64, f64, SAME, canonical_f64)
#endif

/* ---- Complex numbers. Sums and means use the kernels of their parts. ---- */

/* Hides a product from the compiler, which must then round it and cannot fuse it with a sum. */
#define ROUND_NOW(product) __asm__("" : "+m"(product))

#define COMPLEX_PRODUCT(C)                                                                       \
    INLINE C multiply_##C(C a, C b)                                                              \
    {                                                                                            \
        C swapped = a, real = b, imaginary = b, signs = b;                                       \
        _Pragma("GCC unroll 16") for (size_t lane = 0; lane < sizeof a / sizeof a[0]; lane++) {  \
            swapped[lane] = a[lane ^ 1];                                                         \
            real[lane] = b[lane & ~1u];                                                          \
            imaginary[lane] = b[lane | 1];                                                       \
            signs[lane] = lane & 1 ? 1 : -1;                                                     \
        }                                                                                        \
        C straight = a * real, crossed = swapped * imaginary * signs;                            \
        ROUND_NOW(straight);                                                                     \
        ROUND_NOW(crossed);                                                                      \
        return straight + crossed;                                                               \
    }                                                                                            \
    KERNEL(prod_##C, C, C, SAME, multiply_##C, canonical_##C)

COMPLEX_PRODUCT(c64)
COMPLEX_PRODUCT(c128)

/* ---- The table, from which `ucomm_op_suits` also takes its answers ---- */

#define INTEGER_ROW(U, Ordered)                                                                  \
    {[UCOMM_SUM] = sum_##U,       [UCOMM_PROD] = prod_##U,                                       \
     [UCOMM_MIN] = min_##Ordered, [UCOMM_MAX] = max_##Ordered,                                   \
     [UCOMM_LAND] = land_##U,     [UCOMM_LOR] = lor_##U,       [UCOMM_LXOR] = lxor_##U,          \
     [UCOMM_BAND] = band,         [UCOMM_BOR] = bor,           [UCOMM_BXOR] = bxor}

#define FLOAT_ROW(F, ...)                                                                        \
    {[UCOMM_SUM] = sum_##F, [UCOMM_PROD] = prod_##F, [UCOMM_MEAN] = mean_##F,                    \
     [UCOMM_MIN] = min_##F, [UCOMM_MAX] = max_##F, __VA_ARGS__}

#define HALF_ROW(F) FLOAT_ROW(F, [WIDEN] = all_widen_##F, [NARROW] = all_narrow_##F)

#define COMPLEX_ROW(C, Part)                                                                     \
    {[UCOMM_SUM] = sum_##Part, [UCOMM_PROD] = prod_##C, [UCOMM_MEAN] = mean_##Part}

#define KERNEL_ROWS                                                                              \
    [UCOMM_BOOL] = {[UCOMM_PROD] = land_u8, [UCOMM_MIN] = land_u8, [UCOMM_MAX] = lor_u8,         \
                    [UCOMM_LAND] = land_u8, [UCOMM_LOR] = lor_u8,  [UCOMM_LXOR] = lxor_u8,       \
                    [UCOMM_BAND] = land_u8, [UCOMM_BOR] = lor_u8,  [UCOMM_BXOR] = lxor_u8},      \
    [UCOMM_INT8] = INTEGER_ROW(u8, i8),        [UCOMM_UINT8] = INTEGER_ROW(u8, u8),              \
    [UCOMM_INT16] = INTEGER_ROW(u16, i16),     [UCOMM_UINT16] = INTEGER_ROW(u16, u16),           \
    [UCOMM_INT32] = INTEGER_ROW(u32, i32),     [UCOMM_UINT32] = INTEGER_ROW(u32, u32),           \
    [UCOMM_INT64] = INTEGER_ROW(u64, i64),     [UCOMM_UINT64] = INTEGER_ROW(u64, u64),           \
    [UCOMM_FLOAT16] = HALF_ROW(f16),           [UCOMM_BFLOAT16] = HALF_ROW(bf16),                \
    [UCOMM_FLOAT32] = FLOAT_ROW(f32),          [UCOMM_FLOAT64] = FLOAT_ROW(f64),                 \
    [UCOMM_COMPLEX64] = COMPLEX_ROW(c64, f32), [UCOMM_COMPLEX128] = COMPLEX_ROW(c128, f64)
