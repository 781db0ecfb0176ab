cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from ucomm.core.sys.system cimport load_acquire


cdef struct Slot:  # one cache line. A stream writes only the low half of a flag.
    int64_t ready  # the owner's flag
    int64_t done  # the leader's flag
    int64_t claim  # the serial number of the offer, while neither side has taken it
    int64_t failure  # why the result cannot be trusted; see `as_failure`
    int64_t owner_faulted
    int64_t unused[3]

cdef struct Ticket:  # names a slot for one use, to another rank
    uint64_t process
    int64_t serial
    int32_t page
    int32_t index
    uint32_t value  # that the flags get
    uint32_t unused


@cython.final
cdef class Flags:
    cdef Slot* slot
    cdef Slot* on_device
    cdef Ticket ticket
    cdef bint for_graph
    cdef bint is_written  # a stream will set `ready`, or has


cdef uint64_t this_process() noexcept
cdef Flags take_flags(bint for_graph)
cdef int give_back_flags(Flags flags) except -1
cdef bint find_slot(const Ticket* ticket, Slot** slot, Slot** on_device) except -1
cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1
cdef int wait_for_flag(void* stream, int64_t* flag, uint32_t value, bint resets) except -1


cdef inline bint is_set(const int64_t* flag, uint32_t value) noexcept nogil:
    """Whether a stream has written the value, or a later one."""
    return <uint32_t>load_acquire(flag) >= value


cdef inline bint is_poisoned(const int64_t* flag) noexcept nogil:
    return load_acquire(flag) >> 32 != 0


cdef inline int64_t as_failure(int64_t outcome, int rank) noexcept nogil:
    """An outcome of the engine's and the rank to blame, in one word that is never 0."""
    return outcome << 32 | rank
