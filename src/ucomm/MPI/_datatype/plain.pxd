cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport runs_overlap
from ucomm.core.datatype.view cimport Part
from ucomm.MPI._datatype.msgbuffer cimport types_clash


cdef struct Block:  # of a w-collective
    int64_t count
    int64_t offset
    int64_t dtype
    PyObject* layout  # stands for the datatype, for as long as it is kept alive


cdef PyObject* plain_array(spec, int blocks) noexcept
cdef PyObject* plain_vector(spec, list table) except? NULL
cdef PyObject* plain_typed_vector(spec, int blocks, Block* table) except? NULL
cdef PyObject* describe_flat(Part* part, spec, bint writable) noexcept


cdef inline int64_t item_count(cnp.ndarray array) noexcept:
    cdef int64_t count = 1
    cdef int axis
    for axis in range(array.ndim):
        count *= array.shape[axis]
    return count
