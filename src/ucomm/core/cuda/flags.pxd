cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from ucomm.core.sys.system cimport load_acquire


# The flags of one handoff, in one cache line of the follower's shared memory.
cdef struct FlagSlot:
    int64_t ready  # set by the owner's stream: its arrays are ready
    int64_t done  # set by the leader's stream: it has finished with them
    int64_t claim  # the offer's serial number; -1 once the leader takes it, 0 if it is cancelled
    int64_t failure  # a failure code, or 0
    int64_t owner_faulted  # the owner's context has a sticky error
    int64_t unused[3]

# Identifies one use of a slot to another rank.
cdef struct SlotRef:
    uint64_t process  # the owner, as `this_process` gives it
    int64_t serial  # of this use
    int32_t page  # the id of the shared-memory segment
    int32_t index  # of the slot in the page
    uint32_t value  # that the flags are set to in this use
    uint32_t unused


@cython.final
cdef class OwnedSlot:
    cdef FlagSlot* slot  # as the CPU sees it
    cdef FlagSlot* on_device  # as streams see it
    cdef SlotRef ref
    cdef bint for_graph
    cdef bint is_written  # a stream will set `ready`, or has


cdef uint64_t this_process() noexcept
cdef OwnedSlot acquire_flags(bint for_graph)
cdef int release_flags(OwnedSlot flags) except -1
cdef bint find_slot(const SlotRef* ref, FlagSlot** slot, FlagSlot** on_device) except -1
cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1
cdef int wait_for_flag(void* stream, int64_t* flag, uint32_t value, bint resets) except -1


cdef inline bint is_set(const int64_t* flag, uint32_t value) noexcept nogil:
    """Whether a stream has written the value, or a later one."""
    return <uint32_t>load_acquire(flag) >= value


cdef inline bint is_poisoned(const int64_t* flag) noexcept nogil:
    return load_acquire(flag) >> 32 != 0


cdef inline int64_t failure_code(int64_t outcome, int rank) noexcept nogil:
    """Pack an engine outcome and the rank at fault into a *failure code*, which is never 0."""
    return outcome << 32 | rank
