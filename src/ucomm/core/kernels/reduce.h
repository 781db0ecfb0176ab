/* Elementwise reductions. reduction.pxd states the contract of each call. */
#ifndef UCOMM_REDUCE_H
#define UCOMM_REDUCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    UCOMM_BOOL,
    UCOMM_INT8, UCOMM_INT16, UCOMM_INT32, UCOMM_INT64,
    UCOMM_UINT8, UCOMM_UINT16, UCOMM_UINT32, UCOMM_UINT64,
    UCOMM_FLOAT16, UCOMM_BFLOAT16, UCOMM_FLOAT32, UCOMM_FLOAT64, UCOMM_LONGDOUBLE,
    UCOMM_COMPLEX64, UCOMM_COMPLEX128, UCOMM_CLONGDOUBLE,
    UCOMM_DTYPE_COUNT
};

enum {
    UCOMM_SUM, UCOMM_PROD, UCOMM_MIN, UCOMM_MAX, UCOMM_MEAN,
    UCOMM_LAND, UCOMM_LOR, UCOMM_LXOR,
    UCOMM_BAND, UCOMM_BOR, UCOMM_BXOR,
    UCOMM_OP_COUNT
};

#pragma GCC visibility push(hidden)

int ucomm_op_suits(int op, int dtype); /* not bool, since Cython calls it as returning int */
int64_t ucomm_itemsize(int dtype);
void ucomm_reduce(int op, int dtype, void *target, void *mirror, const void **sources,
                int source_count, int64_t count, int64_t divisor);
void ucomm_widen(int dtype, void *target, const void *source, int64_t count);
void ucomm_narrow(int dtype, void *target, const void *source, int64_t count);

/* The variants that this processor runs are numbered from 0, fastest first.
 * The name is NULL past the last. */
const char *ucomm_variant_name(int index);
const char *ucomm_active_variant(void);
void ucomm_use_variant(int index);

#pragma GCC visibility pop

#endif
