"""The lower-case collectives, which carry any objects as pickles."""

cimport cython

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, ALONG_EDGES, BCAST, EXSCAN, FUNCTION_OP, GATHER,
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALL, REDUCE, SCAN, SCATTER, kind_name)
from ucomm.collectives.calls.exchanges cimport sized_bcast
from ucomm.collectives.calls.generic_reduce cimport (
    BY_TREE, choose_generic, new_operand_gather, reduce_by_tree, scan_by_doubling)
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Exchange, incoming, set_outgoing
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView, alloc_recv_buffer, copy_data
from ucomm.core.worker.request cimport NEVER
from ucomm.MPI._base.comm_state cimport CommState, open_blocks, require_root, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._coll.args cimport require_neighbors
from ucomm.MPI._p2p.pickling cimport pickled, unpickled

import functools

from ucomm.errors import Error
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._coll import ops

cdef object SUM = ops.SUM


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
    if request.family != BCAST:
        return start(request).run(NEVER)
    return start(sized_bcast(request)).run(NEVER)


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


cdef class ObjectCollectives(Handle):
    """The collectives on objects that every communicator has."""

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


cdef class ObjectScans(Handle):
    """Those that only an intracommunicator has."""

    @collective
    def scan(self, sendobj, op=SUM):
        """Combine the objects of the ranks up to and including this one."""
        return reduction(self, SCAN, sendobj, op)

    @collective
    def exscan(self, sendobj, op=SUM):
        """Combine the objects of the ranks before this one. Rank 0 gets None."""
        return reduction(self, EXSCAN, sendobj, op)


cdef class NeighborObjects(Handle):
    """Those along the edges of a topology."""

    @collective
    def neighbor_allgather(self, sendobj):
        """Send an object to every destination, and return one from each source."""
        return exchange(self, NEIGHBOR_ALLGATHER, sendobj)

    @collective
    def neighbor_alltoall(self, sendobj):
        """Send each destination its own item, and return one from each source."""
        return exchange(self, NEIGHBOR_ALLTOALL, sendobj)
