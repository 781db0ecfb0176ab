from ucomm.core.sys.list cimport Link


cdef struct Watch:
    Link link
    void (*check)(Watch* watch) noexcept nogil  # calls neither the driver nor Python


cdef int start_watching(Watch* watch) except -1
cdef void stop_watching(Watch* watch) noexcept nogil
cdef void check_now(Watch* watch) noexcept nogil
