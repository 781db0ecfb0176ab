"""A window's synchronization calls, for both APIs: flushes, locks, fences, and post/start."""

cimport cython
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport rank_argument
from ucomm.collectives.base.signature cimport FENCE
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.rma.lock cimport claim_lock, drop_claim, evict
from ucomm.core.rma.shm cimport release_guard, require_live_guard, take_guard
from ucomm.core.rma.state cimport (
    EVICT, GRANTED, LOCK, ORPHANED, SHARED, UNDECIDED, UNLOCK, UNLOCKED, Site, Target, claims_of)
from ucomm.core.sys.list cimport Link
from ucomm.core.sys.system cimport full_fence, load_acquire, now
from ucomm.core.transport.engine cimport CANCELLED, PENDING, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request, before_returning, failure, wait_for
from ucomm.runtime.comm_create cimport group_of
from ucomm.runtime.p2p.payloads cimport start_receiving, start_sending
from ucomm.runtime.rma.ops cimport NoteRequest, access_error
from ucomm.runtime.rma.state cimport WindowState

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
            if not wait_for(condition, deadline):
                raise errors.TimeoutError(f"timed out in {condition.describe()}")
    finally:
        before_returning(condition.worker)
    return 0


@cython.final
cdef class Flushed(Request):
    """Accesses that other threads start meanwhile do not hold it up."""

    cdef WindowState state
    cdef str call
    cdef int rank  # negative for all
    cdef int64_t serial  # of the last access that counts

    cdef bint is_met(self) except -1:
        cdef Site* site = &self.state.exposure.site
        lock(site.engine)
        cdef Link* link = site.busy_targets.next
        while link != &site.busy_targets and (
                (<Target*>link).answered > self.serial
                or (self.rank >= 0 and <Target*>link != &site.targets[self.rank])):
            link = link.next
        unlock(site.engine)
        return link == &site.busy_targets

    cdef str describe(self):
        cdef Site* site = &self.state.exposure.site
        cdef int rank
        ranks = [rank for rank in range(site.size)
                 if site.targets[rank].busy.next != NULL and self.rank in (-1, rank)]
        return f"{self.call}, waiting for {name_ranks(ranks)}" if ranks else self.call


cpdef int flush(WindowState state, str call, int rank, double deadline) except -1:
    """Wait for the accesses to one rank, or with -1 to all, and raise if any has failed."""
    cdef Site* site = &state.exposure.site
    cdef Flushed condition
    cdef int64_t outcome
    if site.direct:
        full_fence()
        return 0
    condition = Flushed.__new__(Flushed)
    condition.worker = state.exposure.worker
    condition.state = state
    condition.call = call
    condition.rank = rank
    lock(site.engine)
    condition.serial = site.serials
    unlock(site.engine)
    await_condition(condition, deadline)
    state.exposure.count_writes()
    for rank in range(max(rank, 0), site.size if rank < 0 else rank + 1):
        outcome, site.targets[rank].failure = site.targets[rank].failure, PENDING
        if outcome != PENDING:
            raise access_error(call, outcome, rank)
    return 0


cdef int change_claim(WindowState state, int owner, int kind, int value, double deadline) except -1:
    """Tell the queue for a rank's lock. If that takes a note, it is not waited for."""
    cdef Site* site = &state.exposure.site
    cdef Target* target = &site.targets[owner]
    cdef NoteRequest request
    if not site.direct:
        request = NoteRequest.__new__(NoteRequest)
        request.open(state, "lock", owner, kind)
        request.access.value = value
        request.access.args.low = target.claim
        request.send()
        request.release_to_caller()
        return 0
    take_guard(state.exposure, owner, deadline)
    lock(site.engine)
    if kind == LOCK:
        claim_lock(site, target.locks, owner, site.rank, value, target.claim)
    elif kind == UNLOCK:
        drop_claim(site, target.locks, owner, site.rank)
    else:
        evict(site, target.locks, owner, site.rank, value)
    unlock_after_change(site.engine)
    release_guard(target)
    return 0


@cython.final
cdef class Granted(Request):
    cdef WindowState state
    cdef int rank
    cdef int evicted

    cdef int standing(self) noexcept:
        """The state of the claim. In a direct window, a note serves only to wake this rank."""
        cdef Site* site = &self.state.exposure.site
        cdef Target* target = &site.targets[self.rank]
        lock(site.engine)
        cdef int state = target.claim_state
        unlock(site.engine)
        if site.direct and state >= 0:
            return claims_of(target.locks)[site.rank].state
        return state

    cdef bint is_met(self) except -1:
        cdef Site* site = &self.state.exposure.site
        cdef int state = self.standing()
        cdef int gone = ORPHANED - state if state <= ORPHANED else self.rank
        if state <= ORPHANED:
            raise errors.RankFailedError(
                f"lock: rank {gone} is gone while it holds the lock on rank {self.rank}'s window, "
                "whose contents may be half changed", [gone])
        if site.targets[self.rank].peer.absence != PENDING:
            raise failure("lock", site.targets[self.rank].peer.absence, self.rank)
        if state >= 0 and state != self.evicted and site.targets[state].peer.absence != PENDING:
            self.evicted = state
            change_claim(self.state, self.rank, EVICT, state, NEVER)
        if site.direct and state != GRANTED:
            require_live_guard(self.state.exposure, self.rank)
        return state == GRANTED

    cdef list obstacles(self):
        cdef int state = self.standing()
        slots = self.state.team.slots
        if state < 0:
            return None
        # The rank that keeps the queue may have news on its way here.
        keeper = [] if self.state.exposure.site.direct else [slots[self.rank]]
        return [{"any": [slots[state], *keeper], "team": slots}]

    cdef str describe(self):
        cdef int state = self.standing()
        return f"lock({self.rank}), waiting for rank {self.rank if state < 0 else state}"


cdef int acquire(WindowState state, int rank, int mode, double deadline) except -1:
    cdef Target* target = &state.exposure.site.targets[rank]
    cdef bint claimed = not state.exposure.site.direct  # a direct claim first needs the guard
    cdef Granted condition = Granted.__new__(Granted)
    condition.worker = state.exposure.worker
    condition.state = state
    condition.rank = rank
    condition.evicted = -1
    if rank == state.exposure.site.rank:
        state.await_device()
    if target.lock_mode != UNLOCKED or target.claiming:
        raise ValueError(
            f"lock: this rank holds or awaits the lock on rank {rank} already; threads share it")
    if state.exposure.site.closing:
        raise access_error("lock", CANCELLED, rank)
    target.claiming = True
    target.releasing = False
    lock(state.exposure.site.engine)
    target.claim += 1  # so that late word of an earlier claim is ignored
    target.claim_state = UNDECIDED
    unlock(state.exposure.site.engine)
    try:
        change_claim(state, rank, LOCK, mode, deadline)
        claimed = True
        await_condition(condition, deadline)
    except BaseException:
        if claimed and not state.exposure.site.engine.leaving:
            with suppress(errors.RankFailedError):
                change_claim(state, rank, UNLOCK, 0, NEVER)
        raise
    finally:
        target.claiming = False
    full_fence()
    target.lock_mode = mode
    return state.exposure.count_writes()


cdef int give_up_lock(WindowState state, int rank, double deadline) except -1:
    """The first half of ``release``, which does not wait for the target."""
    cdef Target* target = &state.exposure.site.targets[rank]
    if rank == state.exposure.site.rank:
        state.await_device()
    cdef int mode = target.lock_mode
    if mode == UNLOCKED:
        return 0
    target.lock_mode = UNLOCKED
    full_fence()
    try:
        change_claim(state, rank, UNLOCK, 0, deadline)
    except (errors.TimeoutError, KeyboardInterrupt):
        if state.exposure.site.direct:
            target.lock_mode = mode  # it did not get the guard
        raise
    return before_returning(state.exposure.worker)


cdef int release(WindowState state, int rank, double deadline) except -1:
    """Give up a lock and wait for the target, or repeat a call that gave up waiting."""
    cdef Site* site = &state.exposure.site
    cdef Target* target = &site.targets[rank]
    if target.lock_mode == UNLOCKED and not target.releasing:
        raise ValueError(f"unlock: this rank does not hold the lock on rank {rank}")
    target.releasing = False
    try:
        give_up_lock(state, rank, deadline)
        flush(state, "unlock", rank, deadline)
    except (errors.TimeoutError, KeyboardInterrupt):
        target.releasing = True
        raise
    if not site.direct and target.peer.absence != PENDING:
        raise failure("unlock", target.peer.absence, rank)
    return 0


cdef int give_up_locks(WindowState state, ranks) except -1:
    """Release locks without waiting for any target, as a call does that has failed already."""
    for rank in ranks:
        with suppress(errors.Error):
            give_up_lock(state, rank, NEVER)
    return 0


cdef int require_unlocked(WindowState state, str call) except -1:
    cdef int rank
    for rank in range(state.exposure.site.size):
        if state.exposure.site.targets[rank].lock_mode != UNLOCKED:
            raise ValueError(f"{call}: this rank holds the lock on rank {rank}; unlock it first")
        if state.exposure.site.targets[rank].claiming:
            raise ValueError(f"{call}: another thread is waiting for the lock on rank {rank}")
    return 0


cpdef int lock_all(WindowState state, double deadline) except -1:
    """Take a shared lock on every rank, or on none if that fails."""
    cdef int rank = 0
    require_unlocked(state, "lock_all")
    try:
        for rank in range(state.exposure.site.size):
            acquire(state, rank, SHARED, deadline)
    except BaseException:
        give_up_locks(state, range(rank))
        raise
    return 0


cpdef int unlock_all(WindowState state, double deadline) except -1:
    """Release every lock that this rank holds, and then raise the first failure."""
    cdef int rank
    cdef Target* targets = state.exposure.site.targets
    held = [rank for rank in range(state.exposure.site.size)
            if targets[rank].lock_mode != UNLOCKED or targets[rank].releasing]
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
    state.fenced = not last
    state.start_barrier(FENCE).run(deadline)
    full_fence()
    return state.exposure.count_writes()


cdef list ranks_argument(WindowState state, ranks, str call):
    if isinstance(ranks, Group):
        listed = ranks.translate(range(ranks.size), group_of(state.team))
        if None in listed:
            raise ValueError(f"{call}: rank {listed.index(None)} of the group is not in the window")
        return listed
    if not hasattr(ranks, "__iter__"):
        raise TypeError(f"{call}: expected a Group or a list of ranks, not {ranks!r}")
    return list(dict.fromkeys([
        rank_argument(rank, state.exposure.site.size, call, "rank") for rank in ranks]))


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
        state.exposure.site.targets[<int>rank].started = True
    return 0


cpdef int complete(WindowState state, double deadline) except -1:
    """End the access epoch that ``start`` has opened."""
    if state.access_group is None or state.posts is not None:
        raise ValueError("complete: no epoch has been started")
    flush(state, "complete", -1, deadline)
    targets, state.access_group = state.access_group, None
    for rank in targets:
        state.exposure.site.targets[<int>rank].started = False
        start_sending(state.team, None, rank, <int>COMPLETED, "complete").release_to_caller()
    return 0


cpdef int wait(WindowState state, timeout) except -1:
    """End the exposure epoch that ``post`` has opened, once its origins have completed."""
    if state.completions is None:
        raise ValueError("wait: there has been no post")
    wait_all(state.completions, timeout)
    state.completions = None
    full_fence()
    return state.exposure.count_writes()


cpdef int end_accesses(WindowState state, double deadline) except -1:
    """Complete this rank's accesses and refuse further ones, before the window is freed."""
    require_unlocked(state, "free")
    state.exposure.site.closing = True  # or another thread's access could outlast the flush
    try:
        return flush(state, "free", -1, deadline)
    except BaseException:
        state.exposure.site.closing = False
        raise
