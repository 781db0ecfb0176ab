from libc.stdint cimport int64_t

from ucomm.core.transport.engine cimport Engine


cdef int hold_lifelines(Engine* engine, int listener, dict lines) except -1
cdef void announce_parting(Engine* engine) noexcept nogil
cdef void cut_lifelines(Engine* engine) noexcept nogil
cdef void disown_lifelines(Engine* engine) noexcept nogil
cdef void mark_gone(Engine* engine, int slot, int64_t absence) noexcept nogil
