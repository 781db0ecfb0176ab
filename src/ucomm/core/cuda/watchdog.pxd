from ucomm.core.sys.list cimport ListNode


# A check that the watchdog thread runs. Embed it as the first field of the state to be checked.
cdef struct WatchdogEntry:
    ListNode link
    void (*check)(WatchdogEntry* watch) noexcept nogil  # must call neither the driver nor Python


cdef int start_watching(WatchdogEntry* watch) except -1
cdef void stop_watching(WatchdogEntry* watch) noexcept nogil
cdef void check_now(WatchdogEntry* watch) noexcept nogil
