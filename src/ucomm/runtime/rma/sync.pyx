"""A window's synchronization calls, for both APIs: flushes, locks, fences, and post/start."""

cimport cython
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport rank_argument
from ucomm.collectives.base.signature cimport FENCE
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.rma.protocol cimport drop_request, evict, request_lock
from ucomm.core.rma.state cimport (
    EVICT, GRANTED, LOCK, ORPHANED, SHARED, UNDECIDED, UNLOCK, UNLOCKED, RmaState, Target, queue_of)
from ucomm.core.rma.window cimport release_spinlock, require_live_holder, take_spinlock
from ucomm.core.sys.list cimport ListNode
from ucomm.core.sys.system cimport full_fence, load_acquire, now
from ucomm.core.transport.engine cimport CANCELLED, PENDING, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request, before_returning, failure, wait_for
from ucomm.runtime.p2p.payloads cimport start_receiving, start_sending
from ucomm.runtime.rma.window cimport RmaRequest, WindowState, access_error
from ucomm.runtime.team_calls cimport group_of

from contextlib import suppress

from ucomm import errors
from ucomm._util.format import name_ranks
from ucomm.core.worker.wait_any import wait_all
from ucomm.runtime.group import Group

cdef enum:  # tags on the window's own communicator
    POSTED
    COMPLETED


cdef int await_condition(Request condition, double deadline) except -1:
    cdef int64_t* events = &condition.worker.engine.events
    cdef int64_t seen = load_acquire(events)
    try:
        if not condition.is_met():
            spin_briefly(condition.worker.engine, events, seen)
            wait_for(condition, deadline)
    finally:
        before_returning(condition.worker)
    return 0


@cython.final
@cython.internal
cdef class FlushWait(Request):
    """A wait for the accesses so far. Those that other threads start meanwhile do not count."""

    cdef WindowState state
    cdef str call
    cdef int rank  # negative for all
    cdef int64_t serial  # of the last access that counts

    cdef bint is_met(self) except -1:
        cdef RmaState* rma = self.state.rma
        lock(rma.engine)
        cdef ListNode* link = rma.busy_targets.next
        while link != &rma.busy_targets and (
                (<Target*>link).answered > self.serial
                or (self.rank >= 0 and <Target*>link != &rma.targets[self.rank])):
            link = link.next
        unlock(rma.engine)
        return link == &rma.busy_targets

    cdef str describe(self):
        cdef RmaState* rma = self.state.rma
        cdef int rank
        ranks = [rank for rank in range(rma.size)
                 if rma.targets[rank].busy.next != NULL and self.rank in (-1, rank)]
        return f"{self.call}, waiting for {name_ranks(ranks)}" if ranks else self.call


cpdef int flush(WindowState state, str call, int rank, double deadline) except -1:
    """Wait for the accesses to one rank, or with -1 to all, and raise if any has failed."""
    cdef RmaState* rma = state.rma
    cdef FlushWait condition
    cdef int64_t outcome
    if rma.direct:
        full_fence()
        return 0
    condition = FlushWait.__new__(FlushWait)
    condition.worker = state.memory.worker
    condition.state = state
    condition.call = call
    condition.rank = rank
    lock(rma.engine)
    condition.serial = rma.serials
    unlock(rma.engine)
    await_condition(condition, deadline)
    state.memory.increment_versions()
    for rank in range(max(rank, 0), rma.size if rank < 0 else rank + 1):
        outcome, rma.targets[rank].failure = rma.targets[rank].failure, PENDING
        if outcome != PENDING:
            raise access_error(call, outcome, rank)
    return 0


cdef int update_lock_queue(
        WindowState state, int owner, int kind, int value, double deadline) except -1:
    """Update the queue for a rank's lock. If that takes a message, it is not waited for."""
    cdef RmaState* rma = state.rma
    cdef Target* target = &rma.targets[owner]
    cdef RmaRequest request
    if not rma.direct:
        request = RmaRequest.__new__(RmaRequest)
        request.open(state, "lock", owner, kind)
        request.access.value = value
        request.access.args.low = target.lock_serial
        request.send()
        request.release_to_caller()
        return 0
    take_spinlock(state.memory, owner, deadline)
    lock(rma.engine)
    if kind == LOCK:
        request_lock(rma, target.locks, owner, rma.rank, value, target.lock_serial)
    elif kind == UNLOCK:
        drop_request(rma, target.locks, owner, rma.rank)
    else:
        evict(rma, target.locks, owner, rma.rank, value)
    unlock_after_change(rma.engine)
    release_spinlock(target)
    return 0


@cython.final
@cython.internal
cdef class LockWait(Request):
    """A wait for the lock on a rank's window."""

    cdef WindowState state
    cdef int rank
    cdef int evicted

    cdef int request_state(self) noexcept:
        """Return the state of the request. In a direct window, messages only wake this rank."""
        cdef RmaState* rma = self.state.rma
        cdef Target* target = &rma.targets[self.rank]
        lock(rma.engine)
        cdef int state = target.lock_state
        unlock(rma.engine)
        if rma.direct and state >= 0:
            return queue_of(target.locks)[rma.rank].state
        return state

    cdef bint is_met(self) except -1:
        cdef RmaState* rma = self.state.rma
        cdef int state = self.request_state()
        cdef int gone = ORPHANED - state if state <= ORPHANED else self.rank
        if state <= ORPHANED:
            raise errors.RankFailedError(
                f"lock: rank {gone} is gone while it holds the lock on rank {self.rank}'s window, "
                "whose contents may be half changed", [gone])
        if rma.targets[self.rank].peer.departure != PENDING:
            raise failure("lock", rma.targets[self.rank].peer.departure, self.rank)
        if state >= 0 and state != self.evicted and rma.targets[state].peer.departure != PENDING:
            self.evicted = state
            update_lock_queue(self.state, self.rank, EVICT, state, NEVER)
        if rma.direct and state != GRANTED:
            require_live_holder(self.state.memory, self.rank)
        return state == GRANTED

    cdef list wait_for_edges(self):
        cdef int state = self.request_state()
        peer_indexes = self.state.team.peer_indexes
        if state < 0:
            return None
        # The rank that keeps the queue may have news on its way here.
        keeper = [] if self.state.rma.direct else [peer_indexes[self.rank]]
        return [{"any": [peer_indexes[state], *keeper], "team": peer_indexes}]

    cdef str describe(self):
        cdef int state = self.request_state()
        return f"lock({self.rank}), waiting for rank {self.rank if state < 0 else state}"


cdef int acquire(WindowState state, int rank, int mode, double deadline) except -1:
    """Wait for the lock on a rank's window."""
    cdef Target* target = &state.rma.targets[rank]
    cdef bint requested = not state.rma.direct  # a direct one first needs the spinlock
    cdef LockWait condition = LockWait.__new__(LockWait)
    condition.worker = state.memory.worker
    condition.state = state
    condition.rank = rank
    condition.evicted = -1
    if rank == state.rma.rank:
        state.await_device()
    if target.lock_mode != UNLOCKED or target.locking:
        raise ValueError(
            f"lock: this rank holds or awaits the lock on rank {rank} already; threads share it")
    if state.rma.closing:
        raise access_error("lock", CANCELLED, rank)
    target.locking = True
    target.unlocking = False
    lock(state.rma.engine)
    target.lock_serial += 1  # so that a late answer to an earlier request is ignored
    target.lock_state = UNDECIDED
    unlock(state.rma.engine)
    try:
        update_lock_queue(state, rank, LOCK, mode, deadline)
        requested = True
        await_condition(condition, deadline)
    except BaseException:
        if requested and not state.rma.engine.leaving:
            with suppress(errors.RankFailedError):
                update_lock_queue(state, rank, UNLOCK, 0, NEVER)
        raise
    finally:
        target.locking = False
    full_fence()
    target.lock_mode = mode
    return state.memory.increment_versions()


cdef int release_without_waiting(WindowState state, int rank, double deadline) except -1:
    """Release a lock without waiting for the target."""
    cdef Target* target = &state.rma.targets[rank]
    if rank == state.rma.rank:
        state.await_device()
    cdef int mode = target.lock_mode
    if mode == UNLOCKED:
        return 0
    target.lock_mode = UNLOCKED
    full_fence()
    try:
        update_lock_queue(state, rank, UNLOCK, 0, deadline)
    except (errors.TimeoutError, KeyboardInterrupt):
        if state.rma.direct:
            target.lock_mode = mode  # it did not get the spinlock
        raise
    return before_returning(state.memory.worker)


cdef int release(WindowState state, int rank, double deadline) except -1:
    """Give up a lock and wait for the target, or repeat a call that gave up waiting."""
    cdef RmaState* rma = state.rma
    cdef Target* target = &rma.targets[rank]
    if target.lock_mode == UNLOCKED and not target.unlocking:
        raise ValueError(f"unlock: this rank does not hold the lock on rank {rank}")
    target.unlocking = False
    try:
        release_without_waiting(state, rank, deadline)
        flush(state, "unlock", rank, deadline)
    except (errors.TimeoutError, KeyboardInterrupt):
        target.unlocking = True
        raise
    if not rma.direct and target.peer.departure != PENDING:
        raise failure("unlock", target.peer.departure, rank)
    return 0


cdef int release_all_without_waiting(WindowState state, ranks) except -1:
    """Release locks without waiting for any target, as a call does that has failed already."""
    for rank in ranks:
        with suppress(errors.Error):
            release_without_waiting(state, rank, NEVER)
    return 0


cdef int require_unlocked(WindowState state, str call) except -1:
    cdef int rank
    for rank in range(state.rma.size):
        if state.rma.targets[rank].lock_mode != UNLOCKED:
            raise ValueError(f"{call}: this rank holds the lock on rank {rank}; unlock it first")
        if state.rma.targets[rank].locking:
            raise ValueError(f"{call}: another thread is waiting for the lock on rank {rank}")
    return 0


cpdef int lock_all(WindowState state, double deadline) except -1:
    """Take a shared lock on every rank, or on none if that fails."""
    cdef int rank = 0
    require_unlocked(state, "lock_all")
    try:
        for rank in range(state.rma.size):
            acquire(state, rank, SHARED, deadline)
    except BaseException:
        release_all_without_waiting(state, range(rank))
        raise
    return 0


cpdef int unlock_all(WindowState state, double deadline) except -1:
    """Release every lock that this rank holds, and then raise the first failure."""
    cdef int rank
    cdef Target* targets = state.rma.targets
    held = [rank for rank in range(state.rma.size)
            if targets[rank].lock_mode != UNLOCKED or targets[rank].unlocking]
    if not held:
        raise ValueError("unlock_all: this rank holds no lock")
    failures = []
    for rank in held:
        try:
            release(state, rank, deadline)
        except errors.Error as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return 0


# Active targets

cpdef int fence(WindowState state, bint last, double deadline) except -1:
    """Complete all ranks' accesses, and open an epoch unless this fence is the ``last``."""
    require_unlocked(state, "fence")
    flush(state, "fence", -1, deadline)
    state.await_device()
    state.rma.fenced = not last
    state.start_barrier(FENCE).run(deadline)
    full_fence()
    return state.memory.increment_versions()


cdef list ranks_argument(WindowState state, ranks, str call):
    if isinstance(ranks, Group):
        listed = ranks.translate(range(ranks.size), group_of(state.team))
        if None in listed:
            raise ValueError(f"{call}: rank {listed.index(None)} of the group is not in the window")
        return listed
    if not hasattr(ranks, "__iter__"):
        raise TypeError(f"{call}: expected a Group or a list of ranks, not {ranks!r}")
    return list(dict.fromkeys([
        rank_argument(rank, state.rma.size, call, "rank") for rank in ranks]))


cpdef int post(WindowState state, ranks) except -1:
    """Open an exposure epoch for a Group or a list of origins."""
    cdef list origins = ranks_argument(state, ranks, "post")
    if state.completions is not None:
        raise ValueError("post: the last post has not been ended by wait")
    state.await_device()
    full_fence()
    state.completions = [
        start_receiving(state.team, rank, <int>COMPLETED, None, None, "the window's wait")
        .release_to_caller() for rank in origins]
    for rank in origins:
        start_sending(state.team, None, rank, <int>POSTED, "post").release_to_caller()
    return 0


cpdef int start(WindowState state, ranks, double deadline) except -1:
    """Open an access epoch on a Group or a list of targets, once each has posted."""
    cdef list targets = ranks_argument(state, ranks, "start")
    if state.access_group is not None and (state.posts is None or state.access_group != targets):
        raise ValueError("start: the last start has not been ended by complete")
    if state.access_group is None:  # otherwise this repeats a call that gave up
        state.access_group = targets
        state.posts = [
            start_receiving(state.team, rank, <int>POSTED, None, None, "the window's start")
            .release_to_caller() for rank in targets]
    wait_all(state.posts, None if deadline == NEVER else max(deadline - now(), 0))
    state.posts = None
    full_fence()
    for rank in targets:
        state.rma.targets[<int>rank].started = True
    return 0


cpdef int complete(WindowState state, double deadline) except -1:
    """End the access epoch that ``start`` has opened."""
    if state.access_group is None or state.posts is not None:
        raise ValueError("complete: no epoch has been started")
    flush(state, "complete", -1, deadline)
    targets, state.access_group = state.access_group, None
    for rank in targets:
        state.rma.targets[<int>rank].started = False
        start_sending(state.team, None, rank, <int>COMPLETED, "complete").release_to_caller()
    return 0


cpdef int wait(WindowState state, timeout) except -1:
    """End the exposure epoch that ``post`` has opened, once its origins have completed."""
    if state.completions is None:
        raise ValueError("wait: there has been no post")
    wait_all(state.completions, timeout)
    state.completions = None
    full_fence()
    return state.memory.increment_versions()


cpdef int end_accesses(WindowState state, double deadline) except -1:
    """Complete this rank's accesses and refuse further ones, before the window is freed."""
    require_unlocked(state, "free")
    state.rma.closing = True  # or another thread's access could outlast the flush
    try:
        return flush(state, "free", -1, deadline)
    except BaseException:
        state.rma.closing = False
        raise
