from ucomm.core.sys.list cimport Link


# A check that the watchdog thread runs. Embed it as the first field of the state to be checked.
cdef struct Watch:
    Link link
    void (*check)(Watch* watch) noexcept nogil  # must call neither the driver nor Python


cdef int start_watching(Watch* watch) except -1
cdef void stop_watching(Watch* watch) noexcept nogil
cdef void check_now(Watch* watch) noexcept nogil
