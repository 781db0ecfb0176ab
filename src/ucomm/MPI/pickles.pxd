from ucomm.core.buffer cimport Buffer
from ucomm.core.part cimport Part


cdef class Pickle:
    cdef object dumper
    cdef object loader
    cdef object protocol
    cdef object threshold


cdef Buffer pickled(obj, bint snapshot)
cdef object unpickled(Part* part, destination, bint keeps=*)
