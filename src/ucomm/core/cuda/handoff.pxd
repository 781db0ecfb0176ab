cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from ucomm.core.cuda.driver cimport Device, Gpu
from ucomm.core.cuda.ipc cimport IpcOffer
from ucomm.core.sys.list cimport ListNode
from ucomm.core.sys.system cimport load_acquire
from ucomm.core.transport.engine cimport Peer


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


cdef OwnedSlot acquire_flags(bint for_graph)
cdef int release_flags(OwnedSlot flags) except -1
cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1


cdef inline bint is_set(const int64_t* flag, uint32_t value) noexcept nogil:
    """Whether a stream has written the value, or a later one."""
    return <uint32_t>load_acquire(flag) >= value


cdef inline bint is_poisoned(const int64_t* flag) noexcept nogil:
    return load_acquire(flag) >> 32 != 0


cdef inline int64_t failure_code(int64_t outcome, int rank) noexcept nogil:
    """Pack an engine outcome and the rank at fault into a *failure code*, which is never 0."""
    return outcome << 32 | rank


# A check that the watchdog thread runs. Embed it as the first field of the state to be checked.
cdef struct WatchdogEntry:
    ListNode link
    void (*check)(WatchdogEntry* watch) noexcept nogil  # must call neither the driver nor Python


cdef int start_watching(WatchdogEntry* watch) except -1
cdef void stop_watching(WatchdogEntry* watch) noexcept nogil
cdef void check_now(WatchdogEntry* watch) noexcept nogil


# The other side of a handoff: a follower as the leader sees it, or the reverse.
cdef struct Partner:
    Peer* peer
    int rank
    FlagSlot* slot  # the follower's flags, as the CPU sees them
    FlagSlot* on_device  # the same, as streams see them
    uint32_t value  # that the flags are set to
    int64_t serial  # of the offer

# The part of a handoff that the watchdog thread reads.
cdef struct HandoffState:
    WatchdogEntry watch
    Gpu* gpu
    int rank
    bint leads
    bint in_graph  # it is being captured in a CUDA graph
    int count  # of the followers that the leader has accepted
    int claimed  # how many of their offers it has claimed
    Partner* partners
    int64_t failure  # the leader's copy of the failure code


@cython.final
cdef class Handoff:
    cdef HandoffState state
    cdef Device device
    cdef void* stream
    cdef OwnedSlot flags  # None on the leader
    cdef list offers  # that the leader has opened

    cdef bytes offer(self, IpcOffer offer)
    cdef bint cancel(self) noexcept
    cdef int await_leader(self) except -1

    cdef IpcOffer accept(self, const char* message, Peer* peer, int rank)
    cdef bint claim(self) except -1
    cdef int await_followers(self) except -1
    cdef int signal_followers(self) except -1
    cdef void abort(self, int64_t failure) noexcept

    cdef int64_t failure(self) noexcept
    cdef int release(self) except -1


cdef Handoff follow(
    Device device, void* stream, bint in_graph, int rank, Peer* leader, int leaders_rank)
cdef Handoff lead(Device device, void* stream, bint in_graph, int rank, int followers)
