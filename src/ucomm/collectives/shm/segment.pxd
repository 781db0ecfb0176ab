from ucomm.collectives.base.queue cimport Queue, Task


cdef enum:
    MAX_SEGMENTS = 64  # per rank; the system's supply of them is shared with UCX and others


cdef bytes create_segment(Queue* queue)
cdef bint attach_segments(Queue* queue, list offers) except -1
cdef bint has_reached(Queue* queue, int rank, const Task* task) noexcept nogil
cdef void release_segments(Queue* queue) noexcept nogil
