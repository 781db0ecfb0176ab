from ucomm.collectives.base.queue cimport CollQueue, Task


cdef enum:
    MAX_SEGMENTS = 64  # per rank; the system's supply of them is shared with UCX and others


cdef bytes create_segment(CollQueue* queue)
cdef bint attach_segments(CollQueue* queue, list offers) except -1
cdef bint has_reached(CollQueue* queue, int rank, const Task* task) noexcept nogil
cdef void release_segments(CollQueue* queue) noexcept nogil
