"""A communicator's collectives: on buffers, and in lower case on any objects, as pickles."""

cimport cython

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, ALONG_EDGES, BARRIER, BCAST,
    DUP, EXSCAN, FUNCTION_OP, GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV,
    NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV, NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN,
    SCATTER, SCATTERV, SETUP, kind_name)
from ucomm.collectives.calls.exchanges cimport gather_payloads, sized_bcast
from ucomm.collectives.calls.generic_reduce cimport (
    BY_TREE, choose_generic, new_operand_gather, reduce_by_tree, scan_by_doubling)
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Exchange, incoming, init_barrier, set_outgoing
from ucomm.collectives.tasks.team cimport SET_UP, Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView, alloc_recv_buffer, copy_data
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport NEVER
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport CommState, open_blocks, require_root, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._coll.args cimport KeptCall, init_again, init_call, keep_call, require_neighbors
from ucomm.MPI._p2p.pickling cimport pickled, unpickled
from ucomm.MPI._p2p.requests cimport PersistentOp, pending, persistent

import functools
import weakref
from contextlib import suppress

from ucomm.collectives.base.signature import KIND_NAMES
from ucomm.errors import Error, MismatchError
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._coll import ops

cdef Handle SUM = ops.SUM


# Blocking and nonblocking collectives on buffers

cdef int run(Handle comm, int kind, str name, sendbuf, recvbuf, int root=0, Handle op=None,
             counts=None) except -1:
    """Carry out a blocking collective."""
    try:
        start(init_call(
            state_of(comm, name), kind, name, sendbuf, recvbuf, root, op, counts)).run(NEVER)
    except Error as error:
        raise report(comm, error)
    return 0


cdef object begin(Handle comm, int kind, str name, sendbuf, recvbuf, int root=0, Handle op=None,
                  counts=None):
    """Start a nonblocking collective, and return its request."""
    try:
        return pending(start(init_call(
            state_of(comm, name), kind, name, sendbuf, recvbuf, root, op, counts)), comm)
    except Error as error:
        raise report(comm, error)


# Persistent collectives, each of which has a team of its own
#
# A team's collectives match in the order in which they start. Persistent ones match in the order in
# which they were made, and ranks may start them in any order, so they cannot share a team.

cdef enum:
    MOST_SEGMENTS = 24  # of a rank's, since each takes megabytes and programs may make thousands

cdef object with_segments = weakref.WeakSet()


cdef dict idle_teams(CommState state):
    """Return the teams of freed requests, by context and progress. Their segments are mapped."""
    cdef Team team
    cdef dict idle = {}
    for team in list(state.spare_teams):
        if is_empty(&team.queue.tasks) and team.queue.revocation.outcome == PENDING and (
                team.forced == state.team.forced):
            idle[team.queue.context, team.queue.sequence] = team
    return idle


cdef Team agree_on_team(CommState state, str call):
    cdef Team parent = state.team
    cdef Team team
    cdef dict idle = idle_teams(state)
    offer = parent.job.contexts.new(), call, len(with_segments) < MOST_SEGMENTS, tuple(idle)
    contexts, calls, have_space, spares = zip(
        *start(gather_payloads(parent, DUP, ALLGATHER, offer, -1)).run(NEVER))
    for rank, theirs in enumerate(calls):
        if theirs != calls[0]:
            raise MismatchError(
                f"{call}: rank 0 called {calls[0]}, but rank {rank} called {theirs}. Every rank "
                "must make its persistent collectives in the same order.")
    idle_everywhere = set(idle).intersection(*spares)
    if idle_everywhere:
        team = idle[min(idle_everywhere)]
        with suppress(ValueError):  # newer ones have displaced it meanwhile
            state.spare_teams.remove(team)
        return team
    team = parent.of_ranks(range(parent.queue.size), contexts[0])
    if team.segment_state != SET_UP and all(have_space):
        with_segments.add(team)
        start(init_barrier(team, SETUP)).run(NEVER)  # so that no Start has to map the segments
    else:
        team.segment_state = SET_UP  # so it uses messages
    return team


cdef CommState private_state(CommState state, str call):
    """Return the state of another team of the same ranks and neighbours. This is collective."""
    cdef Team team = agree_on_team(state, call)
    cdef CommState private = CommState(team, state.local_ranks, state.remote_ranks)
    private.neighbors = state.neighbors
    state.private_states.add(private)
    if team in with_segments:
        weakref.finalize(private, state.spare_teams.append, team).atexit = False
    return private


def prepare(Handle comm, str name, sendbuf, recvbuf, int root=0, Handle op=None, counts=None):
    """Return the persistent request for the collective of this name."""
    cdef int kind = KIND_NAMES.index(name.lower().removesuffix("_block"))
    cdef PersistentCollective persistent_op = PersistentCollective.__new__(PersistentCollective)
    name = f"{name}_init"
    try:
        persistent_op.call = keep_call(
            state_of(comm, name), kind, name, sendbuf, recvbuf, root, op, counts)
        persistent_op.call.state = private_state(persistent_op.call.state, name)
        return persistent(persistent_op, comm)
    except Error as error:
        raise report(comm, error)


@cython.final
@cython.internal
cdef class PersistentCollective(PersistentOp):
    """The state of a persistent request: arguments that were parsed once."""

    cdef KeptCall call

    cdef Native begin(self):
        return start(init_again(self.call))


# Collectives on objects

@cython.final
@cython.internal
cdef class PickleExchange(Exchange):
    """An exchange of pickles. Its result is the call's own, which an interrupted call relies on."""

    cdef list arrived  # the first objects, while it is being finalized

    cdef object finalize(self):
        cdef int kind = self.task.signature.kind
        cdef list arrived = self.arrived or []
        cdef BufferView* block
        cdef int index
        self.raise_failure()
        self.arrived = arrived
        for index in range(len(arrived), self.state.receives):
            block = incoming(self, index)
            arrived.append(None if block.peer == NOBODY else unpickled(block, self.destination))
        if kind == BCAST and self.family == BCAST and self.state.sends:
            return copy_of(self.kept[0])
        if kind == BCAST or kind == SCATTER:
            return only(arrived)
        return None if kind == GATHER and not arrived else arrived


cdef object send_and_wait(Exchange request, objects, bint one_for_all):
    """Send an object, or one to each destination, and return the task's result."""
    cdef Buffer payload = None
    cdef int index
    if request.state.sends and not one_for_all:
        objects = [None] * request.state.sends if objects is None else list(objects)
        if len(objects) != request.state.sends:
            raise ValueError(
                f"{kind_name(request.task.signature.kind)}: the call needs {request.state.sends} "
                f"objects, but got {len(objects)}")
    for index in range(request.state.sends):
        if payload is None or not one_for_all:
            payload = pickled(objects if one_for_all else objects[index], False)
            request.keep(payload)
        set_outgoing(request, index, &payload.view)
    return start(sized_bcast(request) if request.family == BCAST else request).run(NEVER)


cdef object copy_of(Buffer payload):
    """Unpickle what this rank has pickled itself, as the root of a broadcast does."""
    cdef Buffer copy = Buffer.__new__(Buffer)
    if not alloc_recv_buffer(&copy.view, &payload.view.descriptor):
        raise MemoryError()
    with nogil:
        copy_data(&copy.view, &payload.view)
    return unpickled(&copy.view, None)


cdef object exchange(Handle comm, int kind, objects, int root=0):
    cdef PickleExchange request = PickleExchange.__new__(PickleExchange)
    cdef str call = kind_name(kind)
    cdef CommState state
    try:
        state = state_of(comm, call)
        require_root(state, root, call)
        if kind == NEIGHBOR_ALLGATHER or kind == NEIGHBOR_ALLTOALL:
            require_neighbors(state, call)
        open_blocks(request, state, kind, root)
        return send_and_wait(request, objects, kind not in (SCATTER, ALLTOALL, NEIGHBOR_ALLTOALL))
    except Error as error:
        raise report(comm, error)


cdef object load_copy(BufferView* block, destination):
    return unpickled(block, destination, True)


def _pass_on(CommState state, int kind, obj, int dest, int source):
    """Run one step of a reduction by a tree, as ``generic_reduce`` describes."""
    cdef PickleExchange request = PickleExchange.__new__(PickleExchange)
    open_exchange(request, state.team, kind, ALONG_EDGES, Neighbors(
        (dest,) * (0 <= dest < state.size), (source,) * (0 <= source < state.size), 1))
    request.task.signature.op = FUNCTION_OP
    return send_and_wait(request, obj, True)


cdef object reduction(Handle comm, int kind, obj, op, int root=0):
    cdef CommState state
    cdef Exchange request
    if not callable(op):
        raise TypeError(f"{kind_name(kind)}: op must be an MPI.Op or a function, not {op!r}")
    try:
        state = state_of(comm, kind_name(kind))
        require_root(state, root, kind_name(kind))
        if choose_generic(state.team, kind, state.remote_ranks is None, -1) != BY_TREE:
            request = new_operand_gather(functools.partial(functools.reduce, op), load_copy)
            open_blocks(request, state, kind, root)
            return send_and_wait(request, obj, True)
        pass_on = functools.partial(_pass_on, state, kind)
        obj = copy_of(pickled(obj, False))  # the op may change its operands
        if kind == SCAN or kind == EXSCAN:
            return scan_by_doubling(state.team, kind, obj, op, pass_on)
        obj = reduce_by_tree(state.team, obj, op, pass_on)
        if kind == REDUCE:
            return only(
                pass_on(obj, root if state.rank == 0 else -1, 0 if state.rank == root else -1))
    except Error as error:
        raise report(comm, error)
    return exchange(comm, BCAST, obj, 0)


cdef inline object only(list arrived):
    return arrived[0] if arrived else None


# The methods

cdef class Collectives(Handle):
    """The collectives that every communicator has."""

    @collective
    def Barrier(self):
        """Wait until every rank has called this."""
        run(self, BARRIER, "Barrier", None, None)

    @collective
    def barrier(self):
        """The same as ``Barrier``."""
        run(self, BARRIER, "barrier", None, None)

    @collective
    def Ibarrier(self):
        """Start ``Barrier``, and return its Request."""
        return begin(self, BARRIER, "Ibarrier", None, None)

    @collective
    def Bcast(self, buf, int root=0):
        """Copy the root's buffer into every other rank's."""
        run(self, BCAST, "Bcast", buf, buf, root)

    @collective
    def Ibcast(self, buf, int root=0):
        """Start ``Bcast``, and return its Request."""
        return begin(self, BCAST, "Ibcast", buf, buf, root)

    @collective
    def Gather(self, sendbuf, recvbuf, int root=0):
        """Collect a block from every rank in the root's ``recvbuf``."""
        run(self, GATHER, "Gather", sendbuf, recvbuf, root)

    @collective
    def Igather(self, sendbuf, recvbuf, int root=0):
        """Start ``Gather``, and return its Request."""
        return begin(self, GATHER, "Igather", sendbuf, recvbuf, root)

    @collective
    def Gatherv(self, sendbuf, recvbuf, int root=0):
        """Like ``Gather``, with a count and a displacement for each block."""
        run(self, GATHERV, "Gatherv", sendbuf, recvbuf, root)

    @collective
    def Igatherv(self, sendbuf, recvbuf, int root=0):
        """Start ``Gatherv``, and return its Request."""
        return begin(self, GATHERV, "Igatherv", sendbuf, recvbuf, root)

    @collective
    def Scatter(self, sendbuf, recvbuf, int root=0):
        """Give every rank its block of the root's ``sendbuf``."""
        run(self, SCATTER, "Scatter", sendbuf, recvbuf, root)

    @collective
    def Iscatter(self, sendbuf, recvbuf, int root=0):
        """Start ``Scatter``, and return its Request."""
        return begin(self, SCATTER, "Iscatter", sendbuf, recvbuf, root)

    @collective
    def Scatterv(self, sendbuf, recvbuf, int root=0):
        """Like ``Scatter``, with a count and a displacement for each block."""
        run(self, SCATTERV, "Scatterv", sendbuf, recvbuf, root)

    @collective
    def Iscatterv(self, sendbuf, recvbuf, int root=0):
        """Start ``Scatterv``, and return its Request."""
        return begin(self, SCATTERV, "Iscatterv", sendbuf, recvbuf, root)

    @collective
    def Allgather(self, sendbuf, recvbuf):
        """Collect a block from every rank, on every rank."""
        run(self, ALLGATHER, "Allgather", sendbuf, recvbuf)

    @collective
    def Iallgather(self, sendbuf, recvbuf):
        """Start ``Allgather``, and return its Request."""
        return begin(self, ALLGATHER, "Iallgather", sendbuf, recvbuf)

    @collective
    def Allgatherv(self, sendbuf, recvbuf):
        """Like ``Allgather``, with a count and a displacement for each block."""
        run(self, ALLGATHERV, "Allgatherv", sendbuf, recvbuf)

    @collective
    def Iallgatherv(self, sendbuf, recvbuf):
        """Start ``Allgatherv``, and return its Request."""
        return begin(self, ALLGATHERV, "Iallgatherv", sendbuf, recvbuf)

    @collective
    def Alltoall(self, sendbuf, recvbuf):
        """Send block r to rank r, and receive block r from it."""
        run(self, ALLTOALL, "Alltoall", sendbuf, recvbuf)

    @collective
    def Ialltoall(self, sendbuf, recvbuf):
        """Start ``Alltoall``, and return its Request."""
        return begin(self, ALLTOALL, "Ialltoall", sendbuf, recvbuf)

    @collective
    def Alltoallv(self, sendbuf, recvbuf):
        """Like ``Alltoall``, with a count and a displacement for each block."""
        run(self, ALLTOALLV, "Alltoallv", sendbuf, recvbuf)

    @collective
    def Ialltoallv(self, sendbuf, recvbuf):
        """Start ``Alltoallv``, and return its Request."""
        return begin(self, ALLTOALLV, "Ialltoallv", sendbuf, recvbuf)

    @collective
    def Alltoallw(self, sendbuf, recvbuf):
        """Like ``Alltoallv``, with a datatype for each block and displacements in bytes."""
        run(self, ALLTOALLW, "Alltoallw", sendbuf, recvbuf)

    @collective
    def Ialltoallw(self, sendbuf, recvbuf):
        """Start ``Alltoallw``, and return its Request."""
        return begin(self, ALLTOALLW, "Ialltoallw", sendbuf, recvbuf)

    @collective
    def Reduce(self, sendbuf, recvbuf, Handle op=SUM, int root=0):
        """Combine every rank's ``sendbuf`` in the root's ``recvbuf``."""
        run(self, REDUCE, "Reduce", sendbuf, recvbuf, root, op)

    @collective
    def Ireduce(self, sendbuf, recvbuf, Handle op=SUM, int root=0):
        """Start ``Reduce``, and return its Request."""
        return begin(self, REDUCE, "Ireduce", sendbuf, recvbuf, root, op)

    @collective
    def Allreduce(self, sendbuf, recvbuf, Handle op=SUM):
        """Combine every rank's ``sendbuf``, on every rank."""
        run(self, ALLREDUCE, "Allreduce", sendbuf, recvbuf, 0, op)

    @collective
    def Iallreduce(self, sendbuf, recvbuf, Handle op=SUM):
        """Start ``Allreduce``, and return its Request."""
        return begin(self, ALLREDUCE, "Iallreduce", sendbuf, recvbuf, 0, op)

    @collective
    def Reduce_scatter_block(self, sendbuf, recvbuf, Handle op=SUM):
        """Combine the buffers, and give each rank an equal share of the result."""
        run(self, REDUCE_SCATTER, "Reduce_scatter_block", sendbuf, recvbuf, 0, op, ...)

    @collective
    def Ireduce_scatter_block(self, sendbuf, recvbuf, Handle op=SUM):
        """Start ``Reduce_scatter_block``, and return its Request."""
        return begin(self, REDUCE_SCATTER, "Ireduce_scatter_block", sendbuf, recvbuf, 0, op, ...)

    @collective
    def Reduce_scatter(self, sendbuf, recvbuf, recvcounts=None, Handle op=SUM):
        """Combine the buffers, and give each rank its ``recvcounts[rank]`` items."""
        run(self, REDUCE_SCATTER, "Reduce_scatter", sendbuf, recvbuf, 0, op, recvcounts)

    @collective
    def Ireduce_scatter(self, sendbuf, recvbuf, recvcounts=None, Handle op=SUM):
        """Start ``Reduce_scatter``, and return its Request."""
        return begin(self, REDUCE_SCATTER, "Ireduce_scatter", sendbuf, recvbuf, 0, op, recvcounts)

    @collective
    def bcast(self, obj, int root=0):
        """Return a copy of the root's object."""
        return exchange(self, BCAST, obj, root)

    @collective
    def gather(self, sendobj, int root=0):
        """Return a list of every rank's object on the root, and None elsewhere."""
        return exchange(self, GATHER, sendobj, root)

    @collective
    def scatter(self, sendobj, int root=0):
        """Return this rank's item of the root's sequence."""
        return exchange(self, SCATTER, sendobj, root)

    @collective
    def allgather(self, sendobj):
        """Return a list of every rank's object."""
        return exchange(self, ALLGATHER, sendobj)

    @collective
    def alltoall(self, sendobj):
        """Send item r to rank r, and return the items received."""
        return exchange(self, ALLTOALL, sendobj)

    @collective
    def reduce(self, sendobj, op=SUM, int root=0):
        """Combine the objects in rank order, and return the result on the root."""
        return reduction(self, REDUCE, sendobj, op, root)

    @collective
    def allreduce(self, sendobj, op=SUM):
        """Combine the objects in rank order, and return the result."""
        return reduction(self, ALLREDUCE, sendobj, op)


cdef class Scans(Handle):
    """The collectives that only an intracommunicator has."""

    @collective
    def Scan(self, sendbuf, recvbuf, Handle op=SUM):
        """Combine the buffers of the ranks up to and including this one."""
        run(self, SCAN, "Scan", sendbuf, recvbuf, 0, op)

    @collective
    def Iscan(self, sendbuf, recvbuf, Handle op=SUM):
        """Start ``Scan``, and return its Request."""
        return begin(self, SCAN, "Iscan", sendbuf, recvbuf, 0, op)

    @collective
    def Exscan(self, sendbuf, recvbuf, Handle op=SUM):
        """Combine the buffers of the ranks before this one."""
        run(self, EXSCAN, "Exscan", sendbuf, recvbuf, 0, op)

    @collective
    def Iexscan(self, sendbuf, recvbuf, Handle op=SUM):
        """Start ``Exscan``, and return its Request."""
        return begin(self, EXSCAN, "Iexscan", sendbuf, recvbuf, 0, op)

    @collective
    def scan(self, sendobj, op=SUM):
        """Combine the objects of the ranks up to and including this one."""
        return reduction(self, SCAN, sendobj, op)

    @collective
    def exscan(self, sendobj, op=SUM):
        """Combine the objects of the ranks before this one. Rank 0 gets None."""
        return reduction(self, EXSCAN, sendobj, op)


cdef class NeighborCollectives(Handle):
    """The collectives along the edges of a topology."""

    @collective
    def Neighbor_allgather(self, sendbuf, recvbuf):
        """Send a block to every destination, and receive one from each source."""
        run(self, NEIGHBOR_ALLGATHER, "Neighbor_allgather", sendbuf, recvbuf)

    @collective
    def Ineighbor_allgather(self, sendbuf, recvbuf):
        """Start ``Neighbor_allgather``, and return its Request."""
        return begin(self, NEIGHBOR_ALLGATHER, "Ineighbor_allgather", sendbuf, recvbuf)

    @collective
    def Neighbor_allgatherv(self, sendbuf, recvbuf):
        """Like ``Neighbor_allgather``, with a count and a displacement for each block."""
        run(self, NEIGHBOR_ALLGATHERV, "Neighbor_allgatherv", sendbuf, recvbuf)

    @collective
    def Ineighbor_allgatherv(self, sendbuf, recvbuf):
        """Start ``Neighbor_allgatherv``, and return its Request."""
        return begin(self, NEIGHBOR_ALLGATHERV, "Ineighbor_allgatherv", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoall(self, sendbuf, recvbuf):
        """Send each destination its own block, and receive one from each source."""
        run(self, NEIGHBOR_ALLTOALL, "Neighbor_alltoall", sendbuf, recvbuf)

    @collective
    def Ineighbor_alltoall(self, sendbuf, recvbuf):
        """Start ``Neighbor_alltoall``, and return its Request."""
        return begin(self, NEIGHBOR_ALLTOALL, "Ineighbor_alltoall", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoallv(self, sendbuf, recvbuf):
        """Like ``Neighbor_alltoall``, with a count and a displacement for each block."""
        run(self, NEIGHBOR_ALLTOALLV, "Neighbor_alltoallv", sendbuf, recvbuf)

    @collective
    def Ineighbor_alltoallv(self, sendbuf, recvbuf):
        """Start ``Neighbor_alltoallv``, and return its Request."""
        return begin(self, NEIGHBOR_ALLTOALLV, "Ineighbor_alltoallv", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoallw(self, sendbuf, recvbuf):
        """Like ``Neighbor_alltoallv``, with a datatype for each block, and distances in bytes."""
        run(self, NEIGHBOR_ALLTOALLW, "Neighbor_alltoallw", sendbuf, recvbuf)

    @collective
    def Ineighbor_alltoallw(self, sendbuf, recvbuf):
        """Start ``Neighbor_alltoallw``, and return its Request."""
        return begin(self, NEIGHBOR_ALLTOALLW, "Ineighbor_alltoallw", sendbuf, recvbuf)

    @collective
    def neighbor_allgather(self, sendobj):
        """Send an object to every destination, and return one from each source."""
        return exchange(self, NEIGHBOR_ALLGATHER, sendobj)

    @collective
    def neighbor_alltoall(self, sendobj):
        """Send each destination its own item, and return one from each source."""
        return exchange(self, NEIGHBOR_ALLTOALL, sendobj)
