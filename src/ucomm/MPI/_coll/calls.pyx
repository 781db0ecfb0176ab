"""The blocking and nonblocking collectives on buffers."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.ref cimport PyObject

from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BARRIER, BCAST, EXSCAN,
    GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN, SCATTER, SCATTERV)
from ucomm.collectives.calls.repeats cimport Call
from ucomm.collectives.tasks.composite cimport is_ready, start
from ucomm.collectives.tasks.request cimport Collective, Exchange, Reduction
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.layout cimport Layout
from ucomm.core.worker.request cimport NEVER
from ucomm.MPI._base.comm_state cimport CommState, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._coll.args cimport Plan, plan
from ucomm.MPI._datatype.msgbuffer cimport Span
from ucomm.MPI._datatype.plain cimport Block, plain_array, plain_typed_vector, plain_vector
from ucomm.MPI._p2p.requests cimport pending, pending_again, persistent

from ucomm.collectives.base.signature import KIND_NAMES
from ucomm.errors import Error
from ucomm.MPI._base import buffer_constants
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._coll import ops
from ucomm.MPI._coll.private_teams import private_state

cdef object IN_PLACE = buffer_constants.IN_PLACE
cdef Handle SUM = ops.SUM

cdef struct Arrays:
    PyObject* x
    PyObject* out


cdef object begin(Handle comm, int kind, str call, sendbuf, recvbuf, int root=0, Handle op=None,
                  counts=None):
    cdef CommState state
    cdef Plan planned
    cdef Collective request
    cdef Arrays arrays
    cdef Call again
    try:
        state = state_of(comm, call)
        detail = detail_for(kind, op)
        option = find_arrays(&arrays, state, kind, sendbuf, recvbuf, root, counts, detail)
        if option is not None:
            x, out = <object>arrays.x, <object>arrays.out
            again = state.repeats.start_again(kind, x, out, detail, option)
            if again is not None:
                return pending_again(again.request, again, comm)
        planned = plan(state, kind, call, sendbuf, recvbuf, root, op, counts)
        request = planned.build()
        if option is None or not is_ready(request):
            return pending(start(request), comm)
        on_arrays(request, planned, x, out)
        return pending_again(
            request, state.repeats.start_first(request, x, out, detail, option), comm)
    except Error as error:
        raise report(comm, error)


def prepare(Handle comm, str name, sendbuf, recvbuf, int root=0, Handle op=None, counts=None):
    """The persistent request for the collective of this name."""
    cdef int kind = KIND_NAMES.index(name.lower().removesuffix("_block"))
    cdef Plan planned
    call = f"{name}_init"
    try:
        planned = plan(state_of(comm, call), kind, call, sendbuf, recvbuf, root, op, counts)
        planned.state = private_state(planned.state, call)
        return persistent(planned, comm)
    except Error as error:
        raise report(comm, error)


cdef int run(Handle comm, int kind, str call, sendbuf, recvbuf, int root=0, Handle op=None,
             counts=None) except -1:
    cdef CommState state
    cdef Plan planned
    cdef Arrays arrays
    try:
        state = state_of(comm, call)
        detail = detail_for(kind, op)
        option = find_arrays(&arrays, state, kind, sendbuf, recvbuf, root, counts, detail)
        if option is not None:
            x, out = <object>arrays.x, <object>arrays.out
            if state.repeats.run_again(kind, x, out, detail, option, NEVER) is not state.repeats:
                return 0
        planned = plan(state, kind, call, sendbuf, recvbuf, root, op, counts)
        if option is None:
            start(planned.build()).run(NEVER)
        else:
            state.repeats.run_first(
                on_arrays(planned.build(), planned, x, out), x, out, detail, option, NEVER)
    except Error as error:
        raise report(comm, error)
    return 0


cdef inline bint is_vector(int kind) noexcept:
    return kind in (
        ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALLV)


cdef inline object detail_for(int kind, Handle op):
    """The operation, or a table for ``find_arrays`` to fill with counts."""
    return op._state if op is not None else [] if is_vector(kind) else None


cdef inline object find_arrays(Arrays* arrays, CommState state, int kind, sendbuf, recvbuf,
                               int root, counts, table):
    """Find the arrays by which ``repeats`` can know the call, and return what else it must compare.

    An array that stands alone is given twice. None if the arguments are not that plain.
    """
    if state.remote_ranks is not None:
        return None
    if kind == ALLTOALLW:
        return find_typed_arrays(arrays, sendbuf, state.size, recvbuf, state.size)
    if kind == NEIGHBOR_ALLTOALLW:
        return None if state.neighbors is None else find_typed_arrays(
            arrays, sendbuf, state.neighbors.outdegree, recvbuf, state.neighbors.indegree)
    if not find_untyped_arrays(arrays, state, kind, sendbuf, recvbuf, root, counts, table):
        return None
    return counts if kind == REDUCE_SCATTER else root


cdef bytes find_typed_arrays(Arrays* arrays, sendbuf, int outdegree, recvbuf, int indegree):
    cdef bytes key = PyBytes_FromStringAndSize(NULL, (outdegree + indegree) * sizeof(Block))
    cdef Block* table = <Block*>PyBytes_AS_STRING(key)
    arrays.x = plain_typed_vector(sendbuf, outdegree, table)
    arrays.out = plain_typed_vector(recvbuf, indegree, table + outdegree)
    return None if arrays.x == NULL or arrays.out == NULL or arrays.x == arrays.out else key


cdef inline bint find_untyped_arrays(Arrays* arrays, CommState state, int kind, sendbuf, recvbuf,
                                     int root, counts, table) except -1:
    cdef int outdegree = 1, indegree = 1
    cdef bint sends = sendbuf is not IN_PLACE, receives = True
    cdef bint sends_vector = kind in (SCATTERV, ALLTOALLV, NEIGHBOR_ALLTOALLV)
    arrays.x = arrays.out = <PyObject*>None
    if kind in (ALLREDUCE, SCAN, EXSCAN):
        pass
    elif kind == BARRIER:
        return True
    elif kind == REDUCE:
        receives = root == state.rank
    elif kind == BCAST:
        sends = False
    elif kind in (ALLGATHER, ALLGATHERV, GATHER, GATHERV):
        indegree, receives = state.size, kind in (ALLGATHER, ALLGATHERV) or root == state.rank
    elif not sends:
        return False
    elif kind in (SCATTER, SCATTERV):
        outdegree, sends, receives = state.size, root == state.rank, recvbuf is not IN_PLACE
    elif kind in (ALLTOALL, ALLTOALLV):
        outdegree = indegree = state.size
    elif counts is Ellipsis:
        outdegree = state.size
    elif kind == REDUCE_SCATTER:
        if type(counts) is not list:
            return False
    elif state.neighbors is None:
        return False
    else:
        outdegree = state.neighbors.outdegree if kind == NEIGHBOR_ALLTOALL else 1
        indegree = state.neighbors.indegree
    if sends:
        arrays.x = plain_vector(sendbuf, table) if sends_vector else plain_array(sendbuf, outdegree)
    if receives and is_vector(kind) and kind != SCATTERV:
        arrays.out = plain_vector(recvbuf, table)
    elif receives:
        arrays.out = plain_array(recvbuf, indegree)
    if arrays.x == NULL or arrays.out == NULL or arrays.x == arrays.out:
        return False
    if not sends:
        arrays.x = arrays.out
    elif not receives and kind != REDUCE:
        arrays.out = arrays.x
    return True


cdef Collective on_arrays(Collective request, Plan planned, x, out):
    """Have the request hold the arrays themselves, which ``repeats`` can swap for others."""
    cdef Exchange exchange
    if type(request) is Reduction:
        hold((<Reduction>request).input, x)
        hold((<Reduction>request).output, out)
    elif isinstance(request, Exchange) and stays_within(planned.source) and (
            stays_within(planned.target)) and all([
                kept is planned or type(kept) is Layout for kept in (<Exchange>request).kept]):
        exchange = <Exchange>request
        exchange.source, exchange.target = Buffer.__new__(Buffer), Buffer.__new__(Buffer)
        hold(exchange.source, x)
        hold(exchange.target, out)
        exchange.kept.remove(planned)
        if planned.source is not None and planned.source.typemaps is not None:
            exchange.kept += [  # whose addresses are in the call's key
                typemap.layout for typemap in planned.source.typemaps + planned.target.typemaps]
    return request


cdef inline bint stays_within(Span span) noexcept:
    return span is None or not span.overreaches


cdef inline void hold(Buffer buffer, array) noexcept:
    if buffer is not None and buffer.array is None:  # or else it is a copy
        buffer.source = buffer.array = <cnp.ndarray>array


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
