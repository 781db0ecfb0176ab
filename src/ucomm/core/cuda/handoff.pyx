"""Handoffs: one rank, the *leader*, runs kernels on the arrays of others, its *followers*.

The arrays are mapped by CUDA IPC, and two flags per follower order the ranks' streams::

    follower                                leader
    offer: write READY      --- message --> accept, for each follower; claim
                                            await_followers: wait for each READY
                                            (the caller launches kernels)
    await_leader: wait DONE <-- message --- signal_followers: write each DONE

A wait is enqueued only after the write that it waits for has been. So no stream ever waits for a
host, and a driver call that blocks until all streams are idle cannot deadlock. The caller sends the
messages, has the context current, keeps the worker alive, and ends with ``release``.

If a rank fails midway, the watchdog thread stores a failure code in the slots and poisons the flag
that the rank would have set. A follower is never released while the leader may still write to its
arrays.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from ucomm.core.cuda.driver cimport Device, cuda
from ucomm.core.cuda.flags cimport (
    SlotRef, acquire_flags, failure_code, find_slot, is_set, release_flags, wait_for_flag,
    write_flag)
from ucomm.core.cuda.ipc cimport IpcOffer, open_offer
from ucomm.core.cuda.watchdog cimport WatchdogEntry, check_now, start_watching, stop_watching
from ucomm.core.sys.system cimport compare_and_swap, full_fence, load_acquire, store_release
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING, Peer, departure_of


cdef inline void poison(int64_t* flag) noexcept nogil:
    """Release all waits for a flag, now and later, by setting its high half."""
    full_fence()  # the failure is seen first
    (<volatile uint32_t*>flag)[1] = 1


cdef inline bint awaits_signal(const HandoffState* state, const Partner* follower) noexcept nogil:
    """Whether a follower still waits for DONE. After that its slot may serve another call."""
    return state.in_graph or not is_set(&follower.slot.done, follower.value)


cdef void record_failure(HandoffState* state, int64_t failure) noexcept nogil:
    """On the leader: store the failure code, also in the slots of the followers that still wait."""
    cdef int index
    compare_and_swap(&state.failure, 0, failure)
    for index in range(state.claimed):
        if awaits_signal(state, &state.partners[index]):
            compare_and_swap(&state.partners[index].slot.failure, 0, failure)


cdef void check_leader(WatchdogEntry* watch) noexcept nogil:
    """A follower's watchdog check: report our own fault, and stop waiting for a lost leader."""
    cdef HandoffState* state = <HandoffState*>watch
    cdef Partner* leader = state.partners
    cdef FlagSlot* slot = leader.slot
    cdef int64_t departure = departure_of(leader.peer)
    if state.gpu.faulted:
        store_release(&slot.owner_faulted, True)
    if departure == PENDING or (not state.in_graph and is_set(&slot.done, leader.value)):
        return
    # A graph may outlive a rank that has left. Only a replay then leaves READY set.
    if not state.in_graph or departure != PEER_LEFT or is_set(&slot.ready, 1):
        compare_and_swap(&slot.failure, 0, failure_code(departure, leader.rank))
    poison(&slot.done)


cdef void check_followers(WatchdogEntry* watch) noexcept nogil:
    """The leader's watchdog check: stop waiting for followers that have failed or left."""
    cdef HandoffState* state = <HandoffState*>watch
    cdef Partner* follower
    cdef int64_t outcome
    cdef int index
    if state.gpu.faulted:
        fail_followers(state, failure_code(DEVICE_FAILED, state.rank))
    for index in range(state.claimed):
        follower = &state.partners[index]
        outcome = DEVICE_FAILED if load_acquire(&follower.slot.owner_faulted) else (
            departure_of(follower.peer))
        if outcome == PENDING or (
                not state.in_graph and is_set(&follower.slot.ready, follower.value)):
            continue
        if not state.in_graph or outcome != PEER_LEFT or is_set(&follower.slot.done, 1):
            record_failure(state, failure_code(outcome, follower.rank))
        poison(&follower.slot.ready)


cdef void fail_followers(HandoffState* state, int64_t failure) noexcept nogil:
    """Fail and release the followers that the leader's stream will never signal."""
    cdef int index
    record_failure(state, failure)
    for index in range(state.claimed):
        if awaits_signal(state, &state.partners[index]):
            poison(&state.partners[index].slot.done)


@cython.final
cdef class Handoff:
    """One rank's side of a handoff."""

    def __dealloc__(self):
        stop_watching(&self.state.watch)
        PyMem_Free(self.state.partners)

    # A follower

    cdef bytes offer(self, IpcOffer offer):
        """Enqueue the write of READY, and return the message for the leader."""
        cdef SlotRef* ref = &self.flags.ref
        write_flag(self.stream, &self.flags.on_device.ready, ref.value)
        self.flags.is_written = True
        start_watching(&self.state.watch)
        return (<char*>ref)[:sizeof(SlotRef)] + offer.encode()

    cdef bint cancel(self) noexcept:
        """Cancel the offer.

        False if the leader has claimed it, and so has the arrays until DONE.
        """
        return self.flags.slot.claim == 0 or compare_and_swap(
            &self.flags.slot.claim, self.flags.ref.serial, 0)

    cdef int await_leader(self) except -1:
        """Enqueue the wait for DONE. Call it only once the leader says its work is enqueued."""
        return wait_for_flag(
            self.stream, &self.flags.on_device.done, self.flags.ref.value, self.state.in_graph)

    # The leader

    cdef IpcOffer accept(self, const char* message, Peer* peer, int rank):
        """Map a follower's flags and arrays, and return its views. None if that is impossible."""
        cdef Partner* follower = &self.state.partners[self.state.count]
        cdef SlotRef ref
        memcpy(&ref, message, sizeof(SlotRef))
        if not find_slot(&ref, &follower.slot, &follower.on_device):
            return None
        cdef IpcOffer offer = open_offer(self.device, ref.process, message + sizeof(SlotRef))
        if offer is not None:
            follower.peer, follower.rank = peer, rank
            follower.value, follower.serial = ref.value, ref.serial
            self.state.count += 1
            self.offers.append(offer)
        return offer

    cdef bint claim(self) except -1:
        """Take the accepted offers, so that they cannot be cancelled; False if one has been.

        ``signal_followers`` or ``abort`` must follow.
        """
        cdef Partner* follower
        while self.state.claimed < self.state.count:
            follower = &self.state.partners[self.state.claimed]
            if not compare_and_swap(&follower.slot.claim, follower.serial, -1):
                return False
            self.state.claimed += 1
        start_watching(&self.state.watch)
        return True

    cdef int await_followers(self) except -1:
        cdef Partner* follower
        cdef int index
        for index in range(self.state.count):
            follower = &self.state.partners[index]
            wait_for_flag(
                self.stream, &follower.on_device.ready, follower.value, self.state.in_graph)
        return 0

    cdef int signal_followers(self) except -1:
        cdef Partner* follower
        cdef int index
        for index in range(self.state.count):
            follower = &self.state.partners[index]
            write_flag(self.stream, &follower.on_device.done, follower.value)
        return 0

    cdef void abort(self, int64_t failure) noexcept:
        """Fail the followers after an error in enqueueing, once the enqueued work has drained."""
        record_failure(&self.state, failure)
        if not self.state.in_graph and self.state.claimed == self.state.count:
            with nogil:
                cuda.sync_stream(self.stream)
        fail_followers(&self.state, failure)

    # Both

    cdef int64_t failure(self) noexcept:
        """Return the handoff's failure code, or 0."""
        if self.state.in_graph or self.state.gpu.faulted:
            check_now(&self.state.watch)
        if self.flags is not None:
            return load_acquire(&self.flags.slot.failure)
        return load_acquire(&self.state.failure)

    cdef int release(self) except -1:
        """Let go of the flags and mappings, once the work has finished or can no longer run."""
        cdef IpcOffer offer
        self.state.failure = self.failure()
        stop_watching(&self.state.watch)
        if self.flags is not None:
            if not (self.cancel() and self.state.in_graph):  # or a replay might yet set READY
                release_flags(self.flags)
            self.flags = None
        for offer in self.offers or ():
            offer.release()
        return 0


cdef Handoff new_handoff(Device device, void* stream, bint in_graph, int rank, int partners):
    cdef Handoff handoff = Handoff.__new__(Handoff)
    handoff.device, handoff.stream = device, stream
    handoff.state.gpu, handoff.state.in_graph, handoff.state.rank = device.gpu, in_graph, rank
    handoff.state.partners = <Partner*>PyMem_Malloc(partners * sizeof(Partner) + 1)
    if handoff.state.partners == NULL:
        raise MemoryError()
    return handoff


cdef Handoff follow(
        Device device, void* stream, bint in_graph, int rank, Peer* leader, int leaders_rank):
    """Create a follower's side of a handoff. The ranks are for error messages."""
    cdef Handoff handoff = new_handoff(device, stream, in_graph, rank, 1)
    handoff.flags = acquire_flags(in_graph)
    handoff.state.watch.check = check_leader
    handoff.state.partners[0] = Partner(
        leader, leaders_rank, handoff.flags.slot, NULL, handoff.flags.ref.value, 0)
    return handoff


cdef Handoff lead(Device device, void* stream, bint in_graph, int rank, int followers):
    """Create the leader's side of a handoff with this many followers."""
    cdef Handoff handoff = new_handoff(device, stream, in_graph, rank, followers)
    handoff.state.watch.check = check_followers
    handoff.state.leads, handoff.offers = True, []
    return handoff
