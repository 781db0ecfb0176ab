"""The steps of a collective on device arrays, as generators for a program.

The ranks vote, so signatures are compared before any work is enqueued. In the usual case one vote is
all: where ranks share a GPU their offers go with it, and rank 0 enqueues the work before its verdict.
Otherwise the tally tells every rank alike what is missing, and they vote again once it is there:
which route their GPUs allow, or memory for parts of unknown size. If a rank cannot take part, all
run the collective as on the host.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.collectives.ballots cimport child_count, first_child, parent_of
from ucomm.collectives.collective cimport Collective, Exchange
from ucomm.collectives.cuda.operands cimport Operands, operands_of
from ucomm.collectives.cuda.over_nccl cimport enqueue_phase, needs_kernel, plan_nccl
from ucomm.collectives.cuda.pauses cimport in_background, until_finished
from ucomm.collectives.cuda.shared_gpu cimport choose_staged, lead_round, offer_of
from ucomm.collectives.cuda.sizes cimport describing, make_room_for, restore_parts
from ucomm.collectives.cuda.vote cimport (
    ENQUEUED, IN_GRAPH, NEW_DEVICE, NOT_IN_GRAPH, NOT_ORDERED, ORDERED, UNABLE, UNSIZED, Tally,
    Vote, new_vote)
from ucomm.collectives.cuda.work cimport AT_DONE, NOWHERE, ON_STREAM, TeamGpu, Work
from ucomm.collectives.program cimport Program
from ucomm.collectives.queue cimport Queue, fail, fail_from_next
from ucomm.collectives.signature cimport BARRIER, hears_from_all, kind_name
from ucomm.collectives.team cimport Team
from ucomm.core.cuda.completion cimport Outstanding, error_of
from ucomm.core.cuda.flags cimport as_failure, this_process
from ucomm.core.cuda.handoff cimport Handoff, follow, lead
from ucomm.core.cuda.nccl_comm cimport NcclComm, join
from ucomm.core.engine cimport ABANDONED, DEVICE_FAILED, DONE, lock, unlock_after_change
from ucomm.core.progress cimport drive
from ucomm.core.wire cimport EAGER_LIMIT
from ucomm.core.worker cimport require_endpoint

import functools
import pickle
from contextlib import suppress

from ucomm.collectives.cuda import routes
from ucomm.core import errors
from ucomm.core.cuda import nccl
from ucomm.core.wording import warn

cdef double LOOK_SECONDS = 0.1
cdef int MESSAGES = routes.Route.MESSAGES
cdef int CUDA_IPC = routes.Route.CUDA_IPC
cdef int NCCL = routes.Route.NCCL


cdef class Attempt:
    """One reduction or exchange, on its way through the votes."""

    cdef Work work
    cdef Operands operands
    cdef Tally tally  # this rank's, and after a vote everybody's
    cdef Vote vote  # the last
    cdef bint owes_verdict
    cdef Handoff handoff  # that this rank has offered, while the verdict is out
    cdef bytes saved_parts  # once the incoming parts have memory
    cdef bint is_unable
    cdef bint is_refused  # with an error that leaves no other rank in the middle of the call


cdef inline Collective subject_of(Collective request):
    return (<Program>request).subject if request.is_program else request


cdef bint is_willing(Work work, Operands operands) except -1:
    """Whether to vote. Without shared memory, a rank that has finished its side of a rooted call
    on the host would answer only in its next call, unless it knows that the others vote.
    """
    cdef Team team = work.team
    cdef Collective request = operands.request
    if work.gpu.route == MESSAGES or not operands.are_on_device() or (
            team.forced and kind_name(request.family) in team.forced):
        return False
    return work.scope.stream or work.in_graph or (request.has_device_data() and (
        team.queue.segments != NULL or team.queue.size == 1 or team.queue.ballots.declines_unasked
        or (request.task.signature.root == -1 and hears_from_all(request.task.signature.kind))))


def run(Work work, Collective request):
    """Run a call, and return its result. A program of reductions tries each step on the GPUs."""
    cdef Outstanding outstanding = work.team.stream_work()
    cdef Program program
    turn = work.take_turn()
    if turn is not None:
        yield turn
    if outstanding.failure():
        revoke(work.team, outstanding.first_failure, False)
        outstanding.has_raised = True
        raise error_of(
            kind_name(request.task.signature.kind), outstanding.first_failure, work.team.queue.rank)
    if subject_of(request) is not None:
        return (yield from run_step(work, request))
    program, result = request, None
    while True:
        try:
            step = program.steps.send(result)
        except StopIteration as stop:
            return stop.value
        result = yield from run_step(work, step)


def run_step(Work work, Collective request):
    cdef Collective subject = subject_of(request)
    cdef Attempt attempt = Attempt.__new__(Attempt)
    attempt.work = work
    attempt.operands = operands_of(subject, work.device, work.stream, work.in_graph)
    work.completion.kept.append(subject)
    cdef bint is_enqueued = False
    try:
        work.await_arrays()
        if is_willing(work, attempt.operands):
            is_enqueued = yield from try_on_gpus(attempt)
        if not is_enqueued:
            yield from fall_back(attempt)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from clean_up(attempt, error)
        raise
    if not is_enqueued:
        return (yield from (<Program>request).steps) if request.is_program else (yield request)
    work.team.count_route(subject.family, "nccl" if work.gpu.route == NCCL else "cuda_ipc")
    attempt.operands.drop_events()
    subject.operation.outcome = DONE
    if attempt.operands.exchange != NULL and (<Exchange>subject).reads_parts():
        yield from finish_work(work, subject)
    return subject.settle()


cdef int refuse_capture(Work work, Collective request, str reason) except -1:
    if work.in_graph:
        raise BufferError(
            f"{kind_name(request.task.signature.kind)} cannot be captured in a CUDA graph: {reason}")
    return 0


def finish_work(Work work, Collective request):
    """Wait for the GPU, since the host is to go on with the data."""
    refuse_capture(work, request, "the host would have to read what arrives. Pass arrays that fit")
    work.mark_end()
    yield until_finished(work.team, work.completion)
    if work.completion.failure():
        raise error_of(kind_name(request.task.signature.kind), work.completion.failure(),
                       work.team.queue.rank)


def fall_back(Attempt attempt):
    """Get ready to run the collective as on the host."""
    cdef Work work = attempt.work
    cdef Operands operands = attempt.operands
    cdef Collective subject = operands.request
    if operands.exchange != NULL and operands.exchange.gate == NULL and not (
            subject.has_device_data() or attempt.vote is not None):
        return  # as for a container's numbers, which its arrays need not wait for
    attempt.is_refused = work.in_graph and not (attempt.vote and attempt.vote.state.is_declined)
    refuse_capture(
        work, subject,
        "its data would have to pass through the host. Every rank must pass device arrays, and "
        "the ranks must share one GPU, or have one each and NCCL")
    if attempt.saved_parts is not None:
        restore_parts(subject, attempt.saved_parts)
    work.hand_back_arrays()
    if subject.family == BARRIER:
        work.end = ON_STREAM
        yield from finish_work(work, subject)
    elif operands.exchange == NULL and operands.reduction.input.residence != NULL and (
            operands.reduction.count * operands.reduction.itemsize > EAGER_LIMIT):
        yield from load_kernel(operands)


def load_kernel(Operands operands):
    name = operands.kernel_name()
    if name is not None and name not in operands.device.kernels:
        yield in_background(
            operands.request.team, functools.partial(operands.device.load_kernel, name))


# Votes

cdef Vote cast_vote(Attempt attempt, bytes message):
    cdef Team team = attempt.work.team
    cdef Queue* queue = &team.queue
    cdef int index
    if attempt.vote is None and attempt.work.gpu.route < 0:
        for index in range(child_count(queue.rank, queue.size)):
            require_endpoint(team.worker, queue.peers[first_child(queue.rank) + index])
        if queue.rank:
            require_endpoint(team.worker, queue.peers[parent_of(queue.rank)])
    attempt.vote = new_vote(team, &attempt.tally, message, attempt.vote is None)
    return attempt.vote


cdef int read_tally(Attempt attempt) except -1:
    """After a vote that nobody has declined."""
    attempt.tally = attempt.vote.state.tally
    attempt.tally.signature = attempt.operands.request.task.signature
    attempt.owes_verdict = attempt.work.team.queue.rank == 0
    return 0


cdef int announce(Attempt attempt, bytes message) except -1:
    if attempt.owes_verdict:
        attempt.vote.state.tally.flags = attempt.tally.flags
        attempt.vote.announce(message)
        attempt.owes_verdict = False
    return 0


cdef void clear_tally(Attempt attempt) noexcept:
    memset(&attempt.tally, 0, sizeof(Tally))
    attempt.tally.signature = attempt.operands.request.task.signature


cdef bytes prepare_vote(Attempt attempt):
    """Fill in this rank's tally, and return its message. The context is current."""
    cdef Work work = attempt.work
    cdef Operands operands = attempt.operands
    cdef Tally* tally = &attempt.tally
    cdef int64_t arena_bytes = 0
    clear_tally(attempt)
    operands.await_events()
    if attempt.saved_parts is None:
        operands.count_in(tally)
    tally.flags |= IN_GRAPH if work.in_graph else NOT_IN_GRAPH
    tally.flags |= NEW_DEVICE if work.gpu.route < 0 else UNABLE if attempt.is_unable else 0
    if tally.flags & (NEW_DEVICE | UNABLE | UNSIZED):
        return b""
    if work.gpu.route == NCCL:
        arena_bytes = plan_nccl(operands, tally)
    else:
        choose_staged(operands, work.gpu.leader_is_local)
        arena_bytes, tally.rounds = operands.arena_bytes(), operands.rounds()
    if arena_bytes:
        operands.arena = work.take_arena(arena_bytes)
        tally.flags |= UNABLE if operands.arena is None else 0
    if work.gpu.route == NCCL or tally.rounds:
        return b""
    return offer(attempt, 0, 0)


cdef bint is_settled(const Tally* tally) noexcept:
    """Whether the ranks have all that they need, and are making one kind of call."""
    return not (
        tally.checksum or tally.flags & (NEW_DEVICE | UNABLE | UNSIZED)
        or is_split(tally, IN_GRAPH | NOT_IN_GRAPH) or is_split(tally, ORDERED | NOT_ORDERED))


cdef inline bint is_split(const Tally* tally, unsigned pair) noexcept:
    return tally.flags & pair == pair


def try_on_gpus(Attempt attempt):
    """Returns whether the work is enqueued."""
    cdef Work work = attempt.work
    cdef Tally* tally = &attempt.tally
    while True:
        with work.device:
            message = prepare_vote(attempt)
        if (yield cast_vote(attempt, message)) is None:
            return take_verdict(attempt)
        read_tally(attempt)
        if attempt.owes_verdict and work.gpu.route == CUDA_IPC and is_settled(tally):
            if attempt.operands.exchange == NULL:
                yield from load_kernel(attempt.operands)
            if not tally.rounds:
                with work.device:
                    lead_offers(attempt, 0, 0)
        announce(attempt, b"")
        if take_verdict(attempt):
            return True
        if is_settled(tally):
            return (yield from (run_over_nccl if work.gpu.route == NCCL else run_rounds)(attempt))
        if is_split(tally, IN_GRAPH | NOT_IN_GRAPH):
            attempt.is_refused = True
            raise errors.MismatchError(
                f"{kind_name(tally.signature.kind)}: some ranks are capturing this call in a CUDA "
                "graph, and others are not. All must capture it, and replay it equally often")
        if tally.flags & NEW_DEVICE:
            yield from compare_gpus(attempt)
            if work.gpu.route == MESSAGES:
                return False
        elif tally.flags & UNABLE or is_split(tally, ORDERED | NOT_ORDERED):
            return False
        else:
            yield from find_room(attempt)


def find_room(Attempt attempt):
    cdef Work work = attempt.work
    cdef Exchange request = attempt.operands.request
    described = describing(request)
    yield described
    work.scope.open()
    try:
        attempt.saved_parts = make_room_for(request, described)
    finally:
        work.scope.close()
    attempt.is_unable = attempt.saved_parts is None or not attempt.operands.are_on_device()
    work.note_arrays()
    work.await_arrays()


def compare_gpus(Attempt attempt):
    """Choose the route, and make NCCL's communicator if it is that."""
    cdef Team team = attempt.work.team
    cdef TeamGpu gpu = attempt.work.gpu
    cdef Queue* queue = &team.queue
    place = routes.place_of(
        gpu.device.uuid, team.hosts[queue.rank], this_process(), gpu.device.has_flags)
    clear_tally(attempt)
    verdict = yield cast_vote(attempt, pickle.dumps(place))
    read_tally(attempt)
    if queue.rank == 0:
        route = routes.choose([*map(pickle.loads, attempt.vote.messages())])
        verdict = pickle.dumps((route, place.process, new_nccl_id() if route == NCCL else None))
        announce(attempt, verdict)
    route, leader, nccl_id = pickle.loads(verdict)
    gpu.nccl, gpu.leader_is_local = None, leader == place.process
    if route == NCCL:
        route = NCCL if nccl_id and (yield from join_nccl(attempt, nccl_id)) else MESSAGES
    gpu.route = route
    queue.ballots.declines_unasked = route != MESSAGES and queue.segments == NULL


cdef bytes new_nccl_id():
    try:
        return nccl.unique_id()
    except errors.Error as error:
        warn(f"collectives between GPUs go over UCX, which is slower: {error}")
        return None


def all_can(Attempt attempt, bint can):
    clear_tally(attempt)
    attempt.tally.flags = 0 if can else UNABLE
    yield cast_vote(attempt, b"")
    read_tally(attempt)
    announce(attempt, b"")
    return not attempt.tally.flags & UNABLE


def join_nccl(Attempt attempt, bytes nccl_id):
    """Returns whether all ranks have NCCL, and so have joined."""
    cdef Team team = attempt.work.team
    cdef NcclComm comm
    if not (yield from all_can(attempt, nccl.load())):
        return False
    comm = join(team.worker, attempt.work.device, nccl_id, team.queue.peers, team.queue.size,
                team.queue.rank)
    yield in_background(team, NcclWatch(team, comm).wait)
    attempt.work.gpu.nccl = comm
    return True


# Ranks that share a GPU. The context is current in the cdef functions.

cdef bytes offer(Attempt attempt, int64_t round, int64_t rounds):
    """Get ready for a round, and return the message for the leader."""
    cdef Work work = attempt.work
    cdef Queue* queue = &work.team.queue
    attempt.operands.cut(round, rounds)
    if attempt.operands.staged_bytes:
        work.end = ON_STREAM
        attempt.operands.copy_staged(False)
    if queue.rank == 0:
        return b""
    attempt.handoff = follow(work.device, work.stream, work.in_graph, queue.rank, queue.peers[0], 0)
    return attempt.handoff.offer(offer_of(attempt.operands, work.gpu.leader_is_local))


cdef int lead_offers(Attempt attempt, int64_t round, int64_t rounds) except -1:
    cdef Work work = attempt.work
    cdef Handoff handoff = lead(
        work.device, work.stream, work.in_graph, 0, work.team.queue.size - 1)
    cdef bint is_enqueued = False
    try:
        is_enqueued = lead_round(attempt.operands, handoff, attempt.vote.messages(), round, rounds)
    finally:
        if is_enqueued:
            work.completion.handoffs.append(handoff)
            work.end = ON_STREAM
        else:
            handoff.release()
    attempt.tally.flags |= ENQUEUED if is_enqueued else UNABLE
    return 0


cdef bint take_verdict(Attempt attempt) except -1:
    """Returns whether the leader has enqueued the work. If not, this rank's offer is void."""
    cdef Work work = attempt.work
    cdef Handoff handoff = attempt.handoff
    cdef bint is_enqueued = attempt.tally.flags & ENQUEUED
    attempt.handoff = None
    if handoff is not None and not is_enqueued:
        handoff.release()
    elif handoff is not None:
        work.completion.handoffs.append(handoff)
        work.end = AT_DONE
        if work.stream_waits or attempt.operands.staged_bytes:
            with work.device:
                handoff.await_leader()
    return is_enqueued


def run_rounds(Attempt attempt):
    """Some rank stages its data, so there is a handoff for each round."""
    cdef Work work = attempt.work
    cdef Operands operands = attempt.operands
    cdef int64_t rounds = attempt.tally.rounds
    cdef int64_t round
    for round in range(rounds):
        clear_tally(attempt)
        with work.device:
            if operands.staged_bytes and round == 0:
                operands.arena.begin_use(work.stream)
            message = offer(attempt, round, rounds)
        yield cast_vote(attempt, message)
        read_tally(attempt)
        if attempt.owes_verdict:
            with work.device:
                lead_offers(attempt, round, rounds)
            announce(attempt, b"")
        is_enqueued = take_verdict(attempt)
        if operands.staged_bytes:
            with work.device:
                work.end = ON_STREAM
                if is_enqueued:
                    operands.copy_staged(True)
                operands.arena.end_use(work.stream)
        if not is_enqueued and round:
            raise errors.TransportError(
                f"{kind_name(attempt.tally.signature.kind)}: rank 0 could not map the other ranks' "
                "device memory")
        if not is_enqueued:
            return False
    return True


# Ranks with a GPU each

@cython.final
cdef class NcclWatch:
    """Passes failures between NCCL's communicator and ours, since NCCL tells no peer of one."""

    cdef Team team
    cdef NcclComm comm

    def __init__(self, Team team, NcclComm comm):
        self.team, self.comm = team, comm

    def look(self):
        """The program may be waiting for a stream, so this listens for a revocation itself."""
        cdef Queue* queue = &self.team.queue
        with nogil:
            drive(queue.engine)
        if queue.revocation.outcome == DEVICE_FAILED:
            self.comm.abort(as_failure(DEVICE_FAILED, queue.revocation.ranks[0]))
        if not self.comm.look_for_errors():
            revoke(self.team, self.comm.state.failure, False)

    def wait(self):
        while not self.comm.wait(LOOK_SECONDS):
            self.look()


def run_over_nccl(Attempt attempt):
    cdef Work work = attempt.work
    cdef Operands operands = attempt.operands
    cdef NcclComm comm = work.gpu.nccl
    cdef int64_t rounds = attempt.tally.rounds
    cdef int64_t round
    cdef int phase
    cdef bint goes_on
    if needs_kernel(operands):
        yield from load_kernel(operands)
    work.completion.outside_failure = &comm.state.failure
    work.completion.watch = watch = NcclWatch(work.team, comm)
    work.end = ON_STREAM
    for round in range(max(1, rounds)):
        operands.cut(round, rounds)
        phase, goes_on = 0, True
        while goes_on:
            with work.device:
                if operands.arena is not None and not (round or phase):
                    operands.arena.begin_use(work.stream)
                if not phase:
                    operands.copy_staged(False)
                goes_on = enqueue_phase(operands, comm, &attempt.tally, phase)
            phase += 1
            if comm.is_busy():
                yield in_background(work.team, watch.wait)
        if operands.arena is not None:
            with work.device:
                operands.copy_staged(True)
                operands.arena.end_use(work.stream)
    return True


# Failures

cdef int revoke(Team team, int64_t cause, bint from_current) except -1:
    """End the communicator's collectives on all ranks. The cause is as ``as_failure`` makes it."""
    lock(team.worker.engine)
    (fail if from_current else fail_from_next)(&team.queue, cause >> 32, <int>cause)
    unlock_after_change(team.worker.engine)
    return 0


def clean_up(Attempt attempt, error):
    """The call has failed. Tell the others, and let nothing write to the arrays after it raises."""
    cdef Work work = attempt.work
    cdef Handoff handoff = attempt.handoff
    cdef bint is_launching = work.completion.watch is not None  # as the others are, for NCCL
    cdef int64_t cause = work.completion.failure() or as_failure(
        DEVICE_FAILED if is_launching or isinstance(error, (errors.Error, MemoryError))
        else ABANDONED, work.team.queue.rank)
    if not attempt.is_refused:
        revoke(work.team, cause, attempt.owes_verdict)
    if is_launching:
        work.completion.watch.look()
    if handoff is not None and handoff.withdraw():
        handoff.release()
    elif handoff is not None:
        work.completion.handoffs.append(handoff)
        work.end = AT_DONE
    if work.end != NOWHERE and not work.in_graph:
        with suppress(errors.Error):
            work.mark_end()
            yield until_finished(work.team, work.completion)
