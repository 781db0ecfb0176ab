from libc.stdint cimport uint64_t

from ucomm.core.transport.engine cimport Engine


cdef int start_quiesce_thread(Engine* engine, uint64_t name) except -1
cdef void stop_quiesce_thread(Engine* engine) noexcept nogil
cdef void close_quiesce_listener(Engine* engine) noexcept nogil
cdef int set_fifos(Engine* engine, list queues) except -1
cdef bint has_gaps(Engine* engine) noexcept nogil
cdef void repair_fifos(Engine* engine) noexcept nogil
cdef void signal_fifos(Engine* engine) noexcept nogil
cdef int repair_without_peers(Engine* engine) except -1
