cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.cuda.driver cimport Device
from ucomm.core.datatype.view cimport Block


cdef enum:
    MAX_STAGING_BYTES = 67108864  # the largest staging buffer; larger calls go in rounds


@cython.final
@cython.no_gc_clear
cdef class StagingBuffer:
    cdef Device device
    cdef Block* block
    cdef void* event  # recorded at the end of the last use
    cdef void* last_stream  # on which that was
    cdef uint64_t capture  # the id of the graph capture that it belongs to, or 0
    cdef object __weakref__

    cdef int begin_use(self, void* stream) except -1
    cdef int end_use(self, void* stream) except -1


cdef StagingBuffer staging_buffer_for(
    StagingBuffer last, Device device, int64_t nbytes, void* stream, bint in_graph)
