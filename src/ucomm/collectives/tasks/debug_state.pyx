"""Reports how far a communicator's collectives have got, and whom they wait for."""

from libc.stdint cimport int64_t

from ucomm.collectives.base.pending cimport RECEIVES, SENDS, ExecState, has_pending
from ucomm.collectives.base.queue cimport CollQueue, Task
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALONG_EDGES, ANY_PAYLOAD, BARRIER, BCAST,
    CART, CREATE, DUP, FENCE, GATHER, GATHERV, GRAPH, REDUCE, SCATTER, SCATTERV, SETUP, SPLIT,
    WINDOW, WINDOW_FREE, Signature)
from ucomm.collectives.shm.segment cimport has_reached
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.list cimport ListNode, is_empty
from ucomm.core.transport.engine cimport lock, unlock
from ucomm.core.worker.worker cimport Worker

from ucomm.collectives.tasks.team import live_teams, snapshot


cdef inline Task* running_task(CollQueue* queue) noexcept:
    cdef Task* first = <Task*>queue.tasks.next
    return NULL if is_empty(&queue.tasks) or first.signature.sequence == 0 else first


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
    cdef bint by_messages = queue.segments == NULL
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
    teams = snapshot(live_teams)
    return {str(team.queue.context): queue_state(team) for team in teams if team.worker is worker}
