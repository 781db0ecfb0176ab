from libc.stdint cimport uint32_t, uint64_t

from ucomm.core.transport.engine cimport Engine


cdef int answer_echoes(Engine* engine, uint64_t name) except -1
cdef void stop_echoes(Engine* engine) noexcept nogil
cdef void disown_echoes(Engine* engine) noexcept nogil
cdef bint await_echo(
    uint64_t name, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil
cdef bint await_echoes(
    uint32_t family, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil
