from libc.stdint cimport int64_t

from ucomm.core.transport.engine cimport Engine, Sleeper


cdef struct Wait:  # it ends when `watched[0] != seen`, or when the clock passes `until`
    const int64_t* watched
    int64_t seen
    double until
    double idle_since  # 0 while things are happening
    bint background  # never spin for long, and give way to the application's threads

cdef enum:  # why a wait returned
    CHANGED
    COLLECT  # finished operations need a thread with the GIL
    PAUSED  # time is up, or a signal has come


cdef bint drive(Engine* engine) noexcept nogil
cdef bint spin_briefly(Engine* engine, const int64_t* watched, int64_t seen) noexcept
cdef bint join_sleepers(Engine* engine, Wait* state, Sleeper* sleeper) noexcept nogil
cdef void leave_sleepers(Engine* engine, Sleeper* sleeper) noexcept nogil
cdef double nap_seconds(double idle) noexcept nogil
cdef int wait(Engine* engine, Wait* state) noexcept nogil
cdef bint serve(Engine* engine) noexcept nogil
