"""Explains why a communicator's collectives have failed, or whom they wait for."""

from libc.stdint cimport int64_t

from ucomm.collectives.base.pending cimport RECEIVES, SENDS, ExecState, has_pending
from ucomm.collectives.base.queue cimport CollQueue, Revocation, Task, running_task, signature_at
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALONG_EDGES, ANY_PAYLOAD, BARRIER, BCAST,
    CART, CREATE, DUP, FENCE, GATHER, GATHERV, GRAPH, REDUCE, SCATTER, SCATTERV, SETUP, SPLIT,
    WINDOW, WINDOW_FREE, Signature, difference_text, kind_name, signature_text)
from ucomm.collectives.shm.segment cimport has_reached
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport ListNode
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DEVICE_FAILED, DISAGREED, PEER_DEVICE_FAILED, PEER_LEFT, lock, unlock)
from ucomm.core.worker.request cimport Request, before_returning, failure
from ucomm.core.worker.worker cimport Worker

from ucomm import errors
from ucomm._util.format import calling_line, name_ranks
from ucomm.collectives.tasks.team import live_teams

cdef enum:
    LISTED_SINGLY = 8  # ranks, or leaves
    LONGEST_OUTLINE = 1048576  # characters; half of what the store takes


# Errors

cdef object revocation_error(
        Team team, const Signature* call, int64_t sequence, Request request, described):
    """Return the error of a call that failed at this sequence number.

    After a mismatch, and given the call's request, it lists what the other ranks called.
    ``described`` is as in ``Collective``.
    """
    lock(team.queue.engine)  # another thread may be replacing it with an earlier one
    cdef Revocation cause = team.queue.revocation
    unlock(team.queue.engine)
    name = kind_name(call.kind)
    if cause.outcome == ABANDONED:
        return errors.ClosedError(
            f"{name}: the communicator is revoked, because rank {cause.ranks[0]} gave up on a "
            "collective. After a timeout or an interrupt, wait on the error's `request` before "
            "the next collective.")
    if cause.outcome == DEVICE_FAILED and cause.ranks[0] != team.queue.rank:
        return failure(name, PEER_DEVICE_FAILED, cause.ranks[0])
    if cause.outcome == CANCELLED and not team.worker.engine.leaving:
        return failure(name, PEER_LEFT, cause.ranks[0])
    if cause.outcome != DISAGREED:
        return failure(name, cause.outcome, cause.ranks[0])
    if request is not None and team.mismatch_reports is None:
        team.mismatch_reports = collect_reports(team, &cause, sequence, request, described)
    reports = team.mismatch_reports or {}
    calls = {cause.ranks[index]: signature_text(&cause.signatures[index]) for index in range(2)}
    return errors.MismatchError("\n".join([
        f"{name}: the ranks' calls do not match.",
        *listed(calls | {rank: text for rank, (text, _) in reports.items() if text}),
        *differing_leaves({rank: reports[rank][1] for rank in sorted(calls) if rank in reports}),
        f"{difference_text(&cause.signatures[0], &cause.signatures[1])} Every rank must make the "
        "same collective calls in the same order. Collectives on this communicator fail from here "
        "on; messages still work.".lstrip()]))


cdef dict collect_reports(
        Team team, const Revocation* cause, int64_t sequence, Request request, described):
    """Tell the store what this rank passed and where, and return the same of the others.

    A report is a text, and from the two ranks that were found to differ an outline of a container.
    """
    lock(team.queue.engine)
    cdef Signature ours = signature_at(&team.queue, cause.sequence)[0]
    unlock(team.queue.engine)
    text = signature_text(&ours) if ours.sequence == cause.sequence else ""
    outline = None
    if text and sequence == cause.sequence:
        text += f" at {request.started_at() or calling_line()}"
        if described is not None and team.queue.rank in (cause.ranks[0], cause.ranks[1]):
            outline = list(described.outline().items())
            outline = outline if len(ascii(outline)) <= LONGEST_OUTLINE else None
    before_returning(team.worker)  # so that the news travels on meanwhile
    answers = team.job.watchdog.gather_answers(
        f"mismatch {team.queue.context} {cause.sequence}", team.peer_indexes, [text, outline],
        [team.peer_indexes[cause.ranks[0]], team.peer_indexes[cause.ranks[1]]])
    return {rank: answers[peer_index] for rank, peer_index in enumerate(team.peer_indexes)
            if answers.get(peer_index)}


cdef list differing_leaves(dict outlines):
    """Return a line for each of the first leaves in which two ranks' containers differ."""
    if len(outlines) != 2 or None in outlines.values():
        return []
    (first, ours), (second, theirs) = [(rank, dict(each)) for rank, each in outlines.items()]
    return [
        f"  {path} is {ours.get(path, 'missing')} on rank {first}, but "
        f"{theirs.get(path, 'missing')} on rank {second}"
        for path in ours | theirs if ours.get(path) != theirs.get(path)][:LISTED_SINGLY]


cdef list listed(dict calls):
    if len(calls) <= LISTED_SINGLY:
        return [f"  rank {rank} called {calls[rank]}" for rank in sorted(calls)]
    callers = {}
    for rank in sorted(calls):
        callers.setdefault(calls[rank], []).append(rank)
    rarest = sorted(callers, key=lambda text: len(callers[text]))[:LISTED_SINGLY]
    return [f"  {name_ranks(callers[text])} called {text}" for text in rarest]


# Waits

cdef bint is_awaited(const Task* task, int rank) noexcept nogil:
    """Whether a running task waits for the rank. Of those on shared memory, it names only one."""
    if task.awaits != NULL:
        return task.awaits(task, rank)
    return has_pending(<ExecState*>task.run, SENDS | RECEIVES, rank) or (
        task.queue.segments != NULL and rank == task.queue.awaited)


cdef list missing_ranks(Team team):
    """The ranks that the running collective has yet to hear from."""
    cdef CollQueue* queue = &team.queue
    cdef Task* task
    cdef bint missing
    cdef int rank
    ranks = []
    for rank in range(queue.size):
        lock(queue.engine)
        task = running_task(queue)
        missing = rank != queue.rank and task != NULL and (
            task.awaits(task, rank) if task.awaits != NULL
            else has_pending(<ExecState*>task.run, SENDS | RECEIVES, rank) if task.run != NULL
            else queue.segments != NULL and not has_reached(queue, rank, task))
        unlock(queue.engine)
        if missing:
            ranks.append(rank)
    return ranks


cdef object required_ranks(Team team, const Signature* call):
    """Ranks without whose call this one cannot end, whatever the algorithm. There may be more."""
    cdef bint is_root = call.root == team.queue.rank
    cdef int kind = call.kind
    if call.root == ALONG_EDGES:
        return ()
    if kind in (ALLREDUCE, REDUCE) and call.count == 0 and call.dtype != ANY_PAYLOAD:
        return ()
    if kind in (BCAST, SCATTER, SCATTERV):
        return () if is_root else (team.peer_indexes[call.root],)
    if kind in (GATHER, GATHERV, REDUCE):
        return team.peer_indexes if is_root else ()
    if kind in (BARRIER, ALLREDUCE, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, DUP, SPLIT, CREATE,
                CART, GRAPH, WINDOW, FENCE, WINDOW_FREE, SETUP):
        return team.peer_indexes
    return ()


cdef dict queue_state(Team team):
    cdef CollQueue* queue = &team.queue
    cdef Signature call
    cdef int64_t queued = 0
    lock(queue.engine)
    cdef int64_t sequence = queue.sequence, moves = queue.moves
    cdef Task* task = running_task(queue)
    cdef bint by_messages = queue.segments == NULL or (
        task != NULL and task.steps != NULL and task.run != NULL)
    cdef ListNode* link = queue.tasks.next
    if task != NULL:
        call = task.signature
    while link != &queue.tasks:
        queued += 1
        link = link.next
    unlock(queue.engine)
    state = {"sequence": sequence, "queued": queued}
    if task != NULL:
        # In shared memory a rank may also wait for one that has come, to read what it wrote.
        awaited = [team.peer_indexes[rank] for rank in missing_ranks(team)] if by_messages else ()
        state.update(moves=moves, needs=required_ranks(team, &call), awaits=awaited
                     or team.peer_indexes, team=team.peer_indexes)
    return state


def idle_rounds(Team team):
    """How often a team's running collective has been polled since it last moved."""
    return team.queue.idle_rounds


def queues_of(Worker worker):
    """The state of each of the rank's communicators by context, for the deadlock detector."""
    cdef Team team
    return {
        str(team.queue.context): queue_state(team) for team in live_teams if team.worker is worker}
