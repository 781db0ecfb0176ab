from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView


cdef Buffer pickled(obj, bint snapshot)
cdef object unpickled(BufferView* view, destination, bint keeps=*)
