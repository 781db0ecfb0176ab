cimport cython
from libc.stdint cimport int64_t

from ucomm.core.datatype.layout cimport Layout


@cython.final
cdef class TypeMap:
    cdef readonly Layout layout  # of one item
    cdef readonly int64_t size
    cdef readonly int64_t extent
    cdef int64_t true_low  # displacements of an item's lowest byte, and of the one past its last
    cdef int64_t true_high
    cdef readonly bint dense  # one run from displacement 0, and the extent is the size
    cdef readonly int dtype  # the engine's DType, if all elements share one; else -1
    cdef public bint committed  # false again once freed
    cdef public str name
    cdef readonly tuple members  # (TypeMap, count) in packed order; empty for an element
    cdef int64_t elements
    cdef readonly TypeMap base  # the one predefined type that it consists of, or None
    cdef readonly object contents
    cdef readonly dict attributes


@cython.final
cdef class OpState:
    cdef readonly int code  # the engine's Op, or -1
    cdef readonly bint commutative
    cdef readonly str name  # empty for a user's
    cdef readonly object function  # of two objects; a user's takes a datatype too


cpdef TypeMap typemap_of(datatype, str call)
