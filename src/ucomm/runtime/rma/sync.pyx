"""Waiting for a window's accesses to complete, and for its locks."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.rma.lock cimport claim_lock, drop_claim, evict
from ucomm.core.rma.shm cimport release_guard, require_live_guard, take_guard
from ucomm.core.rma.state cimport (
    EVICT, GRANTED, LOCK, ORPHANED, UNDECIDED, UNLOCK, UNLOCKED, Site, Target, claims_of)
from ucomm.core.sys.list cimport Link
from ucomm.core.sys.system cimport full_fence, load_acquire
from ucomm.core.transport.engine cimport CANCELLED, PENDING, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request, before_returning, failure, wait_for
from ucomm.runtime.rma.ops cimport NoteRequest, access_error
from ucomm.runtime.rma.state cimport WindowState

from contextlib import suppress

from ucomm import errors
from ucomm._util.format import name_ranks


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


cdef int flush(WindowState state, str call, int rank, double deadline) except -1:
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
        request.access.low = target.claim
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
    return 0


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
