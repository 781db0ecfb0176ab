from libc.stdint cimport int64_t

# The dtypes and operators that have reduction kernels, in the same order as in kernels/reduce.h.
cdef enum DType:
    BOOL = 0
    INT8
    INT16
    INT32
    INT64
    UINT8
    UINT16
    UINT32
    UINT64
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    LONGDOUBLE
    COMPLEX64
    COMPLEX128
    CLONGDOUBLE

cdef enum Op:
    SUM = 0
    PROD
    MIN
    MAX
    MEAN
    LAND
    LOR
    LXOR
    BAND
    BOR
    BXOR

cdef int64_t[CLONGDOUBLE + 1] ITEMSIZES  # by dtype

# The rest point to the routines in kernels/, which only this module links.

# Whether there is a kernel for this operator and dtype. Numbers out of range give False.
cdef bint (*op_suits)(int op, int dtype) noexcept nogil

# Write ((s0 op s1) op s2)... to `target` and, unless it is NULL, to `mirror`. Either may be
# exactly one of the sources. `op` must suit `dtype`. Only MEAN uses `divisor`.
cdef void (*reduce_inputs)(int op, int dtype, void* target, void* mirror, const void** sources,
                           int source_count, int64_t count, int64_t divisor) noexcept nogil

# Convert 16-bit floats of `dtype` to float32, and back. The 16-bit items may lie within the others:
# in their second half before widening, and in their first half after narrowing.
cdef void (*widen_items)(int dtype, void* target, const void* source, int64_t count) noexcept nogil
cdef void (*narrow_items)(int dtype, void* target, const void* source, int64_t count) noexcept nogil
