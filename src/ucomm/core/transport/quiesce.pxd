from libc.stdint cimport uint64_t

from ucomm.core.transport.engine cimport Engine


cdef int answer_echoes(Engine* engine) except -1
cdef void stop_echoes(Engine* engine) noexcept nogil
cdef void disown_echoes(Engine* engine) noexcept nogil
cdef bint await_echo(
    uint64_t name, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil
