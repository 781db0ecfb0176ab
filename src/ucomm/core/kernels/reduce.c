/* Chooses the kernels for this processor, and splits a reduction among the vector widths. */
#include <stdatomic.h>

#include "reduce_variant.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

static const uint8_t ITEMSIZES[UCOMM_DTYPE_COUNT] = {
    [UCOMM_BOOL] = 1,
    [UCOMM_INT8] = 1, [UCOMM_INT16] = 2, [UCOMM_INT32] = 4, [UCOMM_INT64] = 8,
    [UCOMM_UINT8] = 1, [UCOMM_UINT16] = 2, [UCOMM_UINT32] = 4, [UCOMM_UINT64] = 8,
    [UCOMM_FLOAT16] = 2, [UCOMM_BFLOAT16] = 2, [UCOMM_FLOAT32] = 4, [UCOMM_FLOAT64] = 8,
    [UCOMM_COMPLEX64] = 8, [UCOMM_COMPLEX128] = 16,
    [UCOMM_LONGDOUBLE] = sizeof(long double), [UCOMM_CLONGDOUBLE] = 2 * sizeof(long double),
};

static const Variant *_Atomic active = &ucomm_portable;

#ifdef __x86_64__
/* Older compilers do not know F16C in __builtin_cpu_supports. */
static bool has_f16c(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

static const Variant *usable_variant(int index)
{
    const Variant *usable[3];
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        usable[count++] = &ucomm_avx512;
    if (__builtin_cpu_supports("avx2") && has_f16c())
        usable[count++] = &ucomm_avx2;
#elif defined(__aarch64__)
    usable[count++] = &ucomm_neon;
#endif
    usable[count++] = &ucomm_portable;
    return index < count ? usable[index] : NULL;
}

const char *ucomm_variant_name(int index)
{
    const Variant *variant = usable_variant(index);
    return variant ? variant->name : NULL;
}

const char *ucomm_active_variant(void)
{
    return atomic_load(&active)->name;
}

void ucomm_use_variant(int index)
{
    atomic_store(&active, usable_variant(index));
}

int ucomm_op_suits(int op, int dtype)
{
    return op >= 0 && op < UCOMM_OP_COUNT && dtype >= 0 && dtype < UCOMM_DTYPE_COUNT &&
           ucomm_scalar.kernels[dtype][op];
}

int64_t ucomm_itemsize(int dtype)
{
    return ITEMSIZES[dtype];
}

/* Wide vectors first, then narrow ones, then single items. */
__attribute__((noinline))
static void reduce_range(const Reduction *args, int op, int dtype, int64_t end)
{
    int64_t position = 0;
    Kernel *widest = atomic_load_explicit(&active, memory_order_relaxed)->kernels[dtype][op];
    if (widest) {
        if (end >= 2 * PORTABLE_VECTOR_BYTES)
            position = widest(args, position, end);
        if (end - position >= PORTABLE_VECTOR_BYTES)
            position = ucomm_portable.kernels[dtype][op](args, position, end);
    }
    if (position < end)
        ucomm_scalar.kernels[dtype][op](args, position, end);
}

void ucomm_reduce(int op, int dtype, void *target, void *mirror, const void **sources,
                int source_count, int64_t count, int64_t divisor)
{
    const Reduction args = {target, mirror, sources, source_count, divisor};
    const int64_t nbytes = count * ITEMSIZES[dtype];
    if (nbytes < PORTABLE_VECTOR_BYTES)
        ucomm_scalar.kernels[dtype][op](&args, 0, nbytes);
    else
        reduce_range(&args, op, dtype, nbytes);
}

void ucomm_widen(int dtype, void *target, const void *source, int64_t count)
{
    reduce_range(&(Reduction){target, NULL, &source, 1, 1}, WIDEN, dtype, 2 * count);
}

void ucomm_narrow(int dtype, void *target, const void *source, int64_t count)
{
    reduce_range(&(Reduction){target, NULL, &source, 1, 1}, NARROW, dtype, 2 * count);
}
