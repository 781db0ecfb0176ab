from ucomm.core.engine cimport Engine


cdef int hold_lifelines(Engine* engine, int listener, dict lines) except -1
cdef void cut_lifelines(Engine* engine) noexcept nogil
cdef void disown_lifelines(Engine* engine) noexcept nogil
