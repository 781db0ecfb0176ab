from ucomm.core.transport.engine cimport Engine


cdef int keep_queues(Engine* engine, list queues) except -1
cdef bint has_gaps(Engine* engine) noexcept nogil
cdef void mend_queues(Engine* engine) noexcept nogil
cdef void ring_queues(Engine* engine) noexcept nogil
cdef int mend_without_peers(Engine* engine) except -1
