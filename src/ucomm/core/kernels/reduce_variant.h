/* The table of kernels for one instruction set (a "variant"), as reduce.c sees it. */
#ifndef UCOMM_REDUCE_VARIANT_H
#define UCOMM_REDUCE_VARIANT_H

#include "reduce.h"

/* The arguments of a reduction; see `reduce_inputs` in reduction.pxd. */
typedef struct {
    char *target;
    char *mirror;
    const void **sources;
    int source_count;
    int64_t divisor;
} Reduction;

/* Reduces as many whole vectors as fit between two byte positions; returns where it stopped. */
typedef int64_t Kernel(const Reduction *args, int64_t position, int64_t end);

/* The 16-bit floats also have kernels that convert one source to float32, and back. Their
 * positions count the bytes of the 16-bit side. */
enum { WIDEN = UCOMM_OP_COUNT, NARROW, KERNEL_COUNT };

typedef struct {
    const char *name;
    Kernel *kernels[UCOMM_DTYPE_COUNT][KERNEL_COUNT];
} Variant;

enum { PORTABLE_VECTOR_BYTES = 16 };

#pragma GCC visibility push(hidden)

extern const Variant ucomm_avx512, ucomm_avx2, ucomm_neon, ucomm_portable;

/* One item at a time. It finishes what vectors leave, and alone has the long double kernels. */
extern const Variant ucomm_scalar;

#pragma GCC visibility pop

#endif
