cimport cython
from libc.stdint cimport int64_t, uint32_t

from ucomm.core.cuda.driver cimport Device, Gpu
from ucomm.core.cuda.flags cimport FlagSlot, OwnedSlot
from ucomm.core.cuda.ipc cimport IpcOffer
from ucomm.core.cuda.watchdog cimport WatchdogEntry
from ucomm.core.transport.engine cimport Peer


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
