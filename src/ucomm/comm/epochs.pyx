"""Waiting for a window's accesses to complete, and for its locks."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.comm.accesses cimport NoteRequest, access_error
from ucomm.comm.window_state cimport WindowState
from ucomm.core.direct cimport release_guard, take_guard
from ucomm.core.engine cimport PENDING, lock, unlock, unlock_after_change
from ucomm.core.links cimport is_empty
from ucomm.core.locking cimport claim_lock, drop_claim, evict
from ucomm.core.progress cimport spin_briefly
from ucomm.core.request cimport NEVER, Request, before_returning, failure, wait_for
from ucomm.core.site cimport (
    EVICT, GRANTED, LOCK, ORPHANED, UNDECIDED, UNLOCK, UNLOCKED, Site, Target, claims_of)
from ucomm.core.system cimport full_fence, load_acquire

from ucomm.core import errors
from ucomm.core.wording import name_ranks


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
    cdef WindowState state
    cdef str call
    cdef int rank  # negative for all

    cdef bint is_met(self) except -1:
        cdef Site* site = &self.state.exposure.site
        lock(site.engine)
        cdef bint met = is_empty(&site.busy_targets) or (
            self.rank >= 0 and site.targets[self.rank].busy.next == NULL)
        unlock(site.engine)
        return met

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
    await_condition(condition, deadline)
    for rank in range(max(rank, 0), site.size if rank < 0 else rank + 1):
        outcome, site.targets[rank].failure = site.targets[rank].failure, PENDING
        if outcome != PENDING:
            raise access_error(call, outcome, rank)
    return 0


cdef Request change_claim(WindowState state, str call, int owner, int kind, int value):
    """Tell the queue for a rank's lock. Returns what to wait for, if that takes a note."""
    cdef Site* site = &state.exposure.site
    cdef Target* target = &site.targets[owner]
    cdef NoteRequest request
    if not site.direct:
        request = NoteRequest.__new__(NoteRequest)
        request.open(state, call, owner, kind)
        request.access.value = value
        request.access.low = target.claim
        request.access.confirms = kind == UNLOCK
        request.send()
        return request
    take_guard(state.exposure, owner, NEVER)
    lock(site.engine)
    if kind == LOCK:
        claim_lock(site, target.locks, owner, site.rank, value, target.claim)
    elif kind == UNLOCK:
        drop_claim(site, target.locks, owner, site.rank)
    else:
        evict(site, target.locks, owner, site.rank, value)
    unlock_after_change(site.engine)
    release_guard(target)
    return None


cdef int change_claim_soon(WindowState state, int owner, int kind, int value) except -1:
    cdef Request request = change_claim(state, "lock", owner, kind, value)
    if request is not None:
        request.release_to_caller()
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
            change_claim_soon(self.state, self.rank, EVICT, state)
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
    target.claiming = True
    lock(state.exposure.site.engine)
    target.claim += 1  # so that late word of an earlier claim is ignored
    target.claim_state = UNDECIDED
    unlock(state.exposure.site.engine)
    try:
        change_claim_soon(state, rank, LOCK, mode)
        await_condition(condition, deadline)
    except BaseException:
        if not state.exposure.site.engine.leaving:
            change_claim_soon(state, rank, UNLOCK, 0)
        raise
    finally:
        target.claiming = False
    full_fence()
    target.lock_mode = mode
    return 0


cdef int release(WindowState state, int rank, double deadline) except -1:
    """The target answers in order, so once it has let go, all accesses to it are complete."""
    cdef Target* target = &state.exposure.site.targets[rank]
    if target.lock_mode == UNLOCKED:
        raise ValueError(f"unlock: this rank does not hold the lock on rank {rank}")
    if rank == state.exposure.site.rank:
        state.await_device()
    target.lock_mode = UNLOCKED
    full_fence()
    cdef Request request = change_claim(state, "unlock", rank, UNLOCK, 0)
    if request is None:
        return before_returning(state.exposure.worker)
    request.run(deadline)
    return flush(state, "unlock", rank, deadline)
