from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part


cdef class Pickle:
    cdef object dumper
    cdef object loader
    cdef object protocol
    cdef object threshold


cdef Buffer pickled(obj, bint snapshot)
cdef object unpickled(Part* part, destination, bint keeps=*)
