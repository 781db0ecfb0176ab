"""Orders the CUDA streams of different processes, so that one can work on the others' arrays."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT32_MAX, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from posix.unistd cimport usleep

from ucomm.core.cuda.driver cimport (
    PORTABLE_AND_MAPPED, Device, cuda, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
    require, this_process)
from ucomm.core.cuda.ipc cimport IpcOffer, open_offer
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.shared_memory cimport SharedMemory
from ucomm.core.sys.system cimport compare_and_swap, full_fence, load_acquire, store_release
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport DEVICE_FAILED, PEER_LEFT, PENDING, Peer, departure_of

import threading
from collections import deque


# Flags in host shared memory, with which the CUDA streams of different processes synchronize.
#
# A stream sets a flag with cuStreamWriteValue32 and waits for one with cuStreamWaitValue64. Neither
# runs a kernel, so the GPU need not switch to that process. Streams write only the low half of a
# flag, and wait until all 64 bits are at least some value. So the CPU can release every present and
# future waiter by setting the high half, which is called *poisoning* the flag.
#
# Each use of a slot has a higher value than the last, so flags need no reset. A CUDA graph replays
# constants, so there the value is always 1, and the waiter resets the flag.
#
# The context must be current in all calls.

cdef enum:
    SLOTS = 1024  # per page; the first holds only the id of the owning process
    AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ
    SLOTS_TRIED = 4  # released slots to look at before taking a new one

cdef uint64_t process = this_process()
cdef int64_t serial = 0
# (memory, device address) by process and segment id. They are few and small, so none is freed.
cdef dict pages = {}
cdef object page_lock = threading.Lock()
cdef tuple used = (deque(), deque())  # released slots: of ordinary calls, and of graphs
cdef list unused = []  # slots that have never been used


@cython.final
cdef class OwnedSlot:
    """A flag slot that this process owns, from ``acquire_flags``."""


cdef size_t register(SharedMemory memory, uint64_t owner) except 0:
    """Register a page with the driver, and return the address at which streams see it."""
    cdef char* on_device
    cdef int status
    with nogil:
        status = cuda.register_host(memory.data, memory.nbytes, PORTABLE_AND_MAPPED)
    require(status, "cuMemHostRegister")
    status = cuda.device_pointer(&on_device, memory.data, 0)
    pages[owner, memory.identity] = memory, 0 if status else <size_t>on_device  # it is pinned now
    require(status, "cuMemHostGetDevicePointer")
    return <size_t>on_device


cdef int add_page() except -1:
    cdef SharedMemory memory = SharedMemory(SLOTS * sizeof(FlagSlot))
    cdef FlagSlot* on_device = <FlagSlot*>register(memory, process)
    cdef OwnedSlot flags
    cdef int index
    (<uint64_t*>memory.data)[0] = process
    for index in range(1, SLOTS):
        flags = OwnedSlot.__new__(OwnedSlot)
        flags.slot, flags.on_device = <FlagSlot*>memory.data + index, on_device + index
        flags.ref = SlotRef(process, 0, memory.identity, index, 0, 0)
        unused.append(flags)
    return 0


cdef OwnedSlot acquire_flags(bint for_graph):
    """Take a slot for one use, with a new serial number and flag value."""
    global serial
    cdef OwnedSlot flags = None
    free = used[for_graph]
    for _ in range(min(len(free), <int>SLOTS_TRIED)):
        flags = free.popleft()
        if for_graph or not flags.is_written or is_set(&flags.slot.ready, flags.ref.value):
            break
        free.append(flags)  # that write could come after the next use's
        flags = None
    if flags is None:
        while not unused:
            add_page()
        flags = unused.pop()
    if for_graph:
        memset(flags.slot, 0, sizeof(FlagSlot))
    serial += 1
    flags.slot.claim = flags.ref.serial = serial
    flags.ref.value = 1 if for_graph else flags.ref.value + 1
    flags.for_graph, flags.is_written = for_graph, False
    return flags


cdef int release_flags(OwnedSlot flags) except -1:
    """Make a slot available again, unless it has seen a failure or its values have run out."""
    cdef FlagSlot* slot = flags.slot
    if not (slot.failure or slot.owner_faulted or is_poisoned(&slot.ready)
            or is_poisoned(&slot.done) or flags.ref.value == INT32_MAX):
        used[flags.for_graph].append(flags)
    return 0


cdef bint find_slot(const SlotRef* ref, FlagSlot** slot, FlagSlot** on_device) except -1:
    """Map another rank's slot. False if this process cannot share memory with that one."""
    cdef SharedMemory memory
    key = ref.process, ref.page
    if key not in pages:
        with page_lock:
            if key not in pages:
                try:
                    memory = SharedMemory(SLOTS * sizeof(FlagSlot), ref.page)
                except MemoryError:
                    return False
                if (<uint64_t*>memory.data)[0] != ref.process:  # of another IPC namespace
                    return False
                register(memory, ref.process)
    memory, address = pages[key]
    slot[0] = <FlagSlot*>memory.data + ref.index
    on_device[0] = <FlagSlot*><size_t>address + ref.index
    return address != 0 and 0 < ref.index < SLOTS


cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1:
    """Enqueue a write of the value to the flag, which is a device address."""
    cdef int status
    with nogil:  # the call blocks while the stream's queue is full
        status = cuda.write_value(stream, flag, value, 0)
    return require(status, "cuStreamWriteValue32")


cdef int wait_for_flag(void* stream, int64_t* flag, uint32_t value, bint resets) except -1:
    """Enqueue a wait until the flag reaches the value; if ``resets``, then a write of 0."""
    cdef int status
    with nogil:
        status = cuda.wait_for_value(stream, flag, value, AT_LEAST)
    require(status, "cuStreamWaitValue64")
    return write_flag(stream, flag, 0) if resets else 0


# A native thread that unblocks CUDA streams which are waiting for a failed rank.
#
# The program may be waiting for such a stream inside the driver, even with the GIL held. So this
# thread uses neither the driver, the GIL nor an engine's lock. It runs each registered check every
# 25 ms, and exits after two seconds without any.

cdef enum:
    INTERVAL_MICROSECONDS = 25000
    IDLE_ROUNDS = 80

cdef pthread_mutex_t mutex
cdef ListNode watches  # the registered entries, guarded by `mutex`
cdef bint is_running = False
cdef int idle_rounds = 0
make_empty(&watches)


cdef void* run_watchdog(void* _argument) noexcept nogil:
    global is_running, idle_rounds
    cdef ListNode* link
    cdef bint goes_on = True
    while goes_on:
        usleep(INTERVAL_MICROSECONDS)
        pthread_mutex_lock(&mutex)
        link = watches.next
        while link != &watches:
            (<WatchdogEntry*>link).check(<WatchdogEntry*>link)
            link = link.next
        idle_rounds += is_empty(&watches)
        goes_on = is_running = idle_rounds < IDLE_ROUNDS
        pthread_mutex_unlock(&mutex)
    return NULL


cdef int start_watching(WatchdogEntry* watch) except -1:
    """Register an entry unless it is already, and start the thread if necessary."""
    global is_running, idle_rounds
    pthread_mutex_lock(&mutex)
    idle_rounds = 0
    is_running = is_running or start_native_thread(run_watchdog, NULL)
    if is_running and watch.link.next == NULL:
        insert_before(&watches, &watch.link)
    pthread_mutex_unlock(&mutex)
    if watch.link.next == NULL:
        raise MemoryError("cannot start the thread that watches for failed ranks")
    return 0


cdef void stop_watching(WatchdogEntry* watch) noexcept nogil:
    """Unregister an entry. Its check is not running once this returns."""
    if watch.link.next != NULL:
        pthread_mutex_lock(&mutex)
        detach(&watch.link)
        pthread_mutex_unlock(&mutex)


cdef void check_now(WatchdogEntry* watch) noexcept nogil:
    """Run an entry's check on this thread, if it is registered."""
    pthread_mutex_lock(&mutex)
    if watch.link.next != NULL:
        watch.check(watch)
    pthread_mutex_unlock(&mutex)


# Handoffs: one rank, the *leader*, runs kernels on the arrays of others, its *followers*.
#
# The arrays are mapped by CUDA IPC, and two flags per follower order the ranks' streams::
#
#     follower                                leader
#     offer: write READY      --- message --> accept, for each follower; claim
#                                             await_followers: wait for each READY
#                                             (the caller launches kernels)
#     await_leader: wait DONE <-- message --- signal_followers: write each DONE
#
# A wait is enqueued only after the write that it waits for has been. So no stream ever waits for a
# host, and a driver call that blocks until all streams are idle cannot deadlock. The caller sends
# the messages, has the context current, keeps the worker alive, and ends with ``release``.
#
# If a rank fails midway, the watchdog thread stores a failure code in the slots and poisons the
# flag that the rank would have set. A follower is never released while the leader may still write
# to its arrays.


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
