from ucomm.collectives.base.queue cimport CollQueue, Task


cdef bytes offer_segment(CollQueue* queue)
cdef bint accept_segment(CollQueue* queue, bytes offered) except -1
cdef void withdraw_offer(CollQueue* queue) noexcept nogil
cdef bint has_reached(CollQueue* queue, int rank, const Task* task) noexcept nogil
cdef void release_segments(CollQueue* queue) noexcept nogil
