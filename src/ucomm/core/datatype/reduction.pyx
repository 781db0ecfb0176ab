"""Elementwise reductions on the host, with vector kernels chosen for the processor at import.

The bits of a result depend only on the operands and their order, not on the processor. To that end
every NaN comes out as the positive quiet NaN, and min and max take -0.0 to be less than 0.0.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t


cdef extern from "kernels/reduce.h" nogil:
    bint ucomm_op_suits(int op, int dtype)
    int64_t ucomm_itemsize(int dtype)
    void ucomm_reduce(int, int, void*, void*, const void**, int, int64_t, int64_t)
    void ucomm_widen(int dtype, void* target, const void* source, int64_t count)
    void ucomm_narrow(int dtype, void* target, const void* source, int64_t count)
    const char* ucomm_variant_name(int index)
    const char* ucomm_active_variant()
    void ucomm_use_variant(int index)


DTYPE_NAMES = (
    "bool",
    "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "longdouble",
    "complex64", "complex128", "clongdouble",
)
OP_NAMES = ("sum", "prod", "min", "max", "mean", "land", "lor", "lxor", "band", "bor", "bxor")

ucomm_use_variant(0)
ITEMSIZES[:] = [ucomm_itemsize(code) for code in range(len(DTYPE_NAMES))]

op_suits = ucomm_op_suits
reduce_inputs = ucomm_reduce
widen_items = ucomm_widen
narrow_items = ucomm_narrow


def variants():
    """Return the instruction sets with kernels that this processor can run, fastest first."""
    names = []
    while ucomm_variant_name(len(names)) != NULL:
        names.append(ucomm_variant_name(len(names)).decode())
    return tuple(names)


def active_variant():
    """Return the name of the kernel variant in use."""
    return ucomm_active_variant().decode()


def use_variant(name):
    """Switch the whole process to one of `variants()`. Results do not change."""
    ucomm_use_variant(position_of(name, variants(), "kernel variant"))


def reduce_buffers(op, dtype, target, sources, *, mirror=None, int64_t divisor=1):
    """Reduce equally long contiguous buffers from left to right, into `target` and `mirror`."""
    cdef int op_code = position_of(op, OP_NAMES, "op")
    cdef int dtype_code = position_of(dtype, DTYPE_NAMES, "dtype")
    if not op_suits(op_code, dtype_code):
        raise TypeError(f"op {op!r} does not suit dtype {dtype}")
    if divisor < 1:
        raise ValueError(f"the divisor must be positive, not {divisor}")
    # The views pin the memory for as long as its addresses are in use.
    cdef list views = [memoryview(source) for source in sources]
    if not views:
        raise ValueError("a reduction needs at least one source")
    cdef int64_t nbytes = views[0].nbytes
    cdef int64_t count = nbytes // ITEMSIZES[dtype_code]
    if nbytes % ITEMSIZES[dtype_code]:
        raise ValueError(f"{nbytes} bytes are not a whole number of {dtype} items")
    cdef void* target_address = address_of(target, nbytes, PyBUF_WRITABLE)
    cdef void* mirror_address = NULL
    if mirror is not None:
        mirror_address = address_of(mirror, nbytes, PyBUF_WRITABLE)
    cdef bytearray storage = bytearray(len(views) * sizeof(void*))
    cdef const void** addresses = <const void**><char*>storage
    cdef Py_ssize_t index
    for index in range(len(views)):
        addresses[index] = address_of(views[index], nbytes, PyBUF_SIMPLE)
    reduce_inputs(
        op_code, dtype_code, target_address, mirror_address, addresses, len(views), count, divisor)


cdef int position_of(name, tuple names, str kind) except -1:
    """Return the index of a name in `names`, or raise an error that lists them."""
    if name not in names:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(names)}")
    return names.index(name)


cdef void* address_of(exporter, int64_t nbytes, int flags) except? NULL:
    """Return the address of a contiguous buffer, which must have exactly `nbytes`."""
    cdef Py_buffer view
    PyObject_GetBuffer(exporter, &view, flags)
    cdef void* address = view.buf
    cdef int64_t length = view.len
    PyBuffer_Release(&view)
    if length != nbytes:
        raise ValueError(f"buffers differ in length: {length} and {nbytes} bytes")
    return address
