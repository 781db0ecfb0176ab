"""Starts collectives, runs those of several steps, and sets up a team before its first one.

A *composite* is a generator that yields tasks and is sent their results. It keeps a place in the
queue, and its steps go in ahead of that. Whichever thread collects a finished step runs the
generator on, so a composite advances while Python computes, too.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize

from ucomm.collectives.base.queue cimport EVERYONE, abandon, release_place
from ucomm.collectives.base.signature cimport ALLGATHER, NEIGHBOR_ALLTOALL, SETUP, kind_name
from ucomm.collectives.shm.segment cimport (
    accept_segment, offer_segment, release_segments, withdraw_offer)
from ucomm.collectives.tasks.diagnostics cimport revocation_error
from ucomm.collectives.tasks.request cimport (
    Collective, Exchange, bind, incoming, open_table, outgoing, tasks_of)
from ucomm.collectives.tasks.team cimport BEING_SET_UP, SET_UP, UNTRIED, Team
from ucomm.core.buffers.buffer cimport Scope, take_scope
from ucomm.core.datatype.view cimport describe_bytes
from ucomm.core.sys.interrupts cimport despite_interrupt, is_interrupt, postpone
from ucomm.core.transport.engine cimport DISAGREED, lock, unlock, unlock_after_change
from ucomm.core.worker.request cimport NEVER, Request
from ucomm.core.worker.worker cimport require_endpoint, require_open

from importlib import import_module

from ucomm._util.format import name_ranks, warn
from ucomm.core.ucx import resource_limits
from ucomm.errors import ClosedError, Error

cdef enum:
    DIRECT_SETUP_RANKS = 16  # the most that exchange their set-up messages in pairs

cdef bint has_warned = False
cdef object on_gpus = None  # from the CUDA back end, which loads on first use


cdef int open_composite(Composite composite, Team team, int kind, int root, steps) except -1:
    bind(composite, &composite.state, team, kind, root)
    composite.steps = steps
    composite.is_composite = True
    return 0


cdef Composite new_composite(Team team, int kind, int root, steps):
    cdef Composite composite = Composite.__new__(Composite)
    open_composite(composite, team, kind, root, steps)
    return composite


cdef class Composite(Collective):
    """A collective whose steps a generator yields."""

    cdef bint has_device_data(self) except -1:
        return self.subject is not None and self.subject.has_device_data()

    cdef int resume(self, Request finished) except -1:
        """Run on from a finished step, or with None from the start, until a step is pending."""
        cdef Collective step = <Collective>finished
        try:
            while True:
                step = next_step(self, step)
                step.is_step = True
                plan_step(step)
                step.submit(&self.state)
                if step.hold_for(self):
                    return 0
        except StopIteration as stop:
            self.value = stop.value
        except BaseException as error:
            self.failure = error
            if step is not None and step.operation.outcome == DISAGREED:
                self.disputed = step.task.signature.sequence
            if is_interrupt(error):
                postpone(error)
                self.failure = ClosedError(
                    f"{kind_name(self.state.signature.kind)} was interrupted where it cannot go "
                    "on, so the communicator is revoked")
            if self.failure is not error or not isinstance(error, Exception) or (
                    step is not None and step.task.signature.sequence == 0):
                revoke(self.team)  # the other ranks would wait for the steps left out
            elif step is None:
                lock(self.worker.engine)
                self.state.refusals += 1
                unlock(self.worker.engine)
        self.steps = self.subject = None
        if not self.disputed:
            self.described = None
        return self.conclude()

    cdef int conclude(self) except -1:
        """Give up the place in the queue, once the generator has ended."""
        lock(self.worker.engine)
        release_place(&self.state)
        unlock_after_change(self.worker.engine)
        return 0

    cdef object finalize(self):
        if self.disputed:
            raise revocation_error(
                self.team, &self.state.signature, self.disputed, self, self.described)
        if self.failure is not None:
            raise self.failure
        return self.value


cdef int plan_step(Collective step) except -1:
    return despite_interrupt(lambda: step.plan())


cdef Collective next_step(Composite composite, Collective finished):
    try:
        result = None if finished is None else despite_interrupt(lambda: finished.finalize())
    except Exception as error:
        return composite.steps.throw(error)
    return composite.steps.send(result)


cdef void revoke(Team team) noexcept:
    lock(team.worker.engine)
    abandon(&team.queue)
    unlock_after_change(team.worker.engine)


def _single_step(request):
    return (yield request)


cdef Collective consider_gpus(Collective request):
    """Take the call's scope. Returns the request, or one that first tries it on the GPUs."""
    global on_gpus
    cdef Scope scope = take_scope()
    if (scope is None
            or not (scope.stream or scope.device_arrays_seen)) and not request.has_device_data():
        return request
    if on_gpus is None:
        on_gpus = import_module("ucomm.collectives.cuda.call").on_gpus
    return on_gpus(request, scope)


cdef Collective start_after_setup(Collective request):
    """Start a composite, or any collective on a team that is not set up or has a call given up."""
    cdef Team team = request.team
    cdef Collective setup, composite
    require_open(team.worker)
    if team.given_up != NULL:
        revoke(team)  # or this call would pair up with the one the others are still in
        team.given_up = NULL
    if team.segment_state == UNTRIED:
        team.segment_state = BEING_SET_UP
        setup = new_composite(team, SETUP, -1, _share_segments(team))
        setup.submit(NULL)
        setup.hold()
        setup.resume(None)
    if not request.is_composite:
        if team.segment_state == SET_UP:
            request.plan()
            request.submit(NULL)
            return request
        composite = new_composite(team, 0, -1, _single_step(request))
        composite.task.signature, composite.described = request.task.signature, request.described
        request = composite
    request.submit(NULL)
    if team.segment_state == SET_UP:
        request.resume(None)
    else:
        team.deferred.append(request)
    return request


@cython.final
@cython.internal
cdef class OobAllgather(Exchange):
    """An allgather of bytes by messages, whatever algorithm the program has chosen."""

    cdef object finalize(self):
        cdef int rank
        self.raise_failure()
        return [
            PyBytes_FromStringAndSize(
                incoming(self, rank).data, incoming(self, rank).descriptor.nbytes)
            for rank in range(self.state.receives)]


cdef OobAllgather oob_allgather(Team team, bytes text):
    """Few ranks send directly, which loads no algorithms and shows exactly who is missing."""
    cdef OobAllgather request = OobAllgather.__new__(OobAllgather)
    cdef int size = team.queue.size
    cdef bint is_direct = size <= DIRECT_SETUP_RANKS
    cdef int family = NEIGHBOR_ALLTOALL if is_direct else ALLGATHER
    cdef int rank
    open_table(request, team, SETUP, family, size if is_direct else 1, size, -1)
    request.algorithm = despite_interrupt(
        lambda: team.named(family, "direct" if is_direct else "bruck"))
    request.state.by_occurrence = is_direct
    request.keep(text)
    for rank in range(request.state.sends):
        describe_bytes(outgoing(request, rank), text, len(text))
        outgoing(request, rank).peer = rank if is_direct else EVERYONE
    for rank in range(size):
        incoming(request, rank).peer = rank
    return request


cdef int connect_all(Team team) except -1:
    """In shared memory any rank may have to wake any other, which takes a connection."""
    cdef int rank
    for rank in range(team.queue.size):
        require_endpoint(team.worker, team.queue.peers[rank])
    return 0


cdef int warn_of_messages(Team team, list offers, list outcomes) except -1:
    """Warn once that shared memory failed, unless the ranks are meant to use a network."""
    global has_warned
    cdef int rank
    if has_warned or team.queue.rank or not all([
            team.queue.peers[rank].shares_memory for rank in range(1, team.queue.size)]):
        return 0
    has_warned = True
    failed = [rank for rank, said in enumerate(outcomes if all(offers) else offers) if not said]
    warn(
        f"a communicator's collectives use messages, which is slower: its {name_ranks(failed)} "
        f"could not map shared memory. Free those that are not needed. "
        f"{resource_limits.SHARED_MEMORY_REMEDY}")
    return 0


def _share_segments(Team team):
    """The steps that map a team's shared-memory segment. If any rank cannot, all do without."""
    cdef bint shared = False
    try:
        offers = yield oob_allgather(
            team, b"ready" if team.queue.rank else offer_segment(&team.queue))
        despite_interrupt(lambda: connect_all(team))
        success = b"host" if team.worker.engine.current_device == NULL else b"cuda"
        outcomes = yield oob_allgather(
            team, success if accept_segment(&team.queue, offers[0]) else b"")
        shared = all(outcomes)
        team.compares_memory_types = shared and b"cuda" in outcomes
        if not shared:
            if all(offers):  # a segment may have gone with its rank, and then this raises
                yield oob_allgather(team, b"")
            despite_interrupt(lambda: warn_of_messages(team, offers, outcomes))
    finally:
        lock(team.worker.engine)
        withdraw_offer(&team.queue)
        if not shared:
            release_segments(&team.queue)
        unlock(team.worker.engine)
        team.segment_state = SET_UP
        while team.deferred:
            (<Collective>team.deferred.pop(0)).resume(None)


def finalize_collectives(Team team, bint failing):
    """At exit: drop the collectives that nobody will finish; finish those that need Python or CUDA.

    The exit handler sees to the others, once both may be gone. Returns whether there are any.
    """
    cdef Collective request
    if team.worker.engine.leaving:
        return False
    requests = [request for request in tasks_of(team)
                if request.whole is None or request.whole.operation == NULL]  # or it is awaited
    if failing or any([
            request.interrupted or request.operation.holder == NULL for request in requests]):
        if requests:
            revoke(team)
    for request in requests:
        if (request.is_composite or request.task.proceed != NULL) and not failing:
            try:
                request.await_outcome(NEVER)
            except Error:
                revoke(team)
                raise
    if not failing:
        team.finish_stream_work()
    return bool(tasks_of(team))
