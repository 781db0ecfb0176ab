from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView


cdef class Pickle:
    cdef object dumper
    cdef object loader
    cdef object protocol
    cdef object threshold


cdef Buffer pickled(obj, bint snapshot)
cdef object unpickled(BufferView* view, destination, bint keeps=*)
