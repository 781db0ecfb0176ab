"""The blocking, nonblocking and persistent collectives on buffers."""

cimport cython

from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BARRIER, BCAST, DUP, EXSCAN,
    GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN, SCATTER, SCATTERV, SETUP)
from ucomm.collectives.calls.exchanges cimport gather_payloads
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport init_barrier
from ucomm.collectives.tasks.team cimport SET_UP, Team
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport NEVER
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport CommState, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._coll.args cimport KeptCall, init_again, init_call, keep_call
from ucomm.MPI._p2p.requests cimport PersistentOp, pending, persistent

import weakref
from contextlib import suppress

from ucomm.collectives.base.signature import KIND_NAMES
from ucomm.errors import Error, MismatchError
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._coll import ops


# Gives each persistent collective a team of its own.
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


# The calls

cdef Handle SUM = ops.SUM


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


cdef class Collectives(Handle):
    """The collectives on buffers that every communicator has."""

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
