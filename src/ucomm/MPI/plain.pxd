cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t

from ucomm.core.part cimport Descriptor, Part
from ucomm.MPI.typemap cimport TypeMap


cdef struct Block:  # of a w-collective
    int64_t count
    int64_t offset
    int64_t dtype
    PyObject* layout  # stands for the datatype, for as long as it is kept alive


cdef bint types_clash(int expected, const Descriptor* arrived) noexcept
cdef void describe_run(Part* part, char* data, int64_t nbytes, int dtype) noexcept
cdef TypeMap natural_type(obj)
cdef tuple fields_of(spec, bint lists_are_pairs)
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


cdef inline bint runs_overlap(const Part* first, const Part* second) noexcept:
    """False where a part has gaps, since interleaved parts can be disjoint."""
    return first.layout == NULL and second.layout == NULL and (
        max(first.data, second.data)
        < min(first.data + first.descriptor.nbytes, second.data + second.descriptor.nbytes))
