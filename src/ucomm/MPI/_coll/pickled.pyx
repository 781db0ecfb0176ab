"""The lower-case collectives, which carry pickles."""

cimport cython

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, ALONG_EDGES, BCAST, EXSCAN, FUNCTION_OP, GATHER,
    NEIGHBOR_ALLGATHER, NEIGHBOR_ALLTOALL, REDUCE, SCAN, SCATTER, kind_name)
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange, operand_count
from ucomm.collectives.calls.sized_bcast cimport sized_bcast
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.refusals cimport count_refusal
from ucomm.collectives.tasks.request cimport Exchange, incoming, set_outgoing
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part, copy_part, make_room, release_part
from ucomm.core.sys.interrupts cimport is_interrupt
from ucomm.core.worker.request cimport NEVER
from ucomm.MPI._base.comm_state cimport CommState, open_blocks, require_root, state_of
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._coll.args cimport require_neighbors
from ucomm.MPI._p2p.pickling cimport pickled, unpickled

from ucomm.errors import Error
from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._coll import ops

cdef enum:
    GATHERING_RANKS = 4  # among more, a reduction goes up a tree, which holds fewer objects at once

cdef object SUM = ops.SUM


@cython.final
@cython.internal
cdef class Parcels(Exchange):
    """Its result is the call's own, so that an interrupt's ``request`` gives that."""

    cdef list arrived  # the first objects, while it is being settled
    cdef object op
    cdef int operands  # how many of the objects `op` combines

    cdef object settle(self):
        cdef int kind = self.task.signature.kind
        cdef list arrived = self.arrived or []
        cdef Part* part
        cdef int index
        self.raise_failure()
        if self.op is not None:
            return fold(self)
        self.arrived = arrived
        for index in range(len(arrived), self.state.receives):
            part = incoming(self, index)
            arrived.append(None if part.peer == NOBODY else unpickled(part, self.destination))
        if kind == BCAST and self.family == BCAST and self.state.sends:
            return copy_of(self.kept[0])
        if kind == BCAST or kind == SCATTER:
            return only(arrived)
        return None if kind == GATHER and not arrived else arrived


cdef object fold(Parcels request):
    """The op may change its operands, so the parts are kept until it has finished."""
    cdef int index
    result = None
    for index in range(request.operands):
        operand = unpickled(incoming(request, index), request.destination, True)
        result = request.op(result, operand) if index else operand
    for index in range(request.state.receives):
        release_part(incoming(request, index))
    return result


cdef object carry(Parcels request, objects, bint one_for_all):
    """Send an object, or one to each destination, and return the call's result."""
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
        set_outgoing(request, index, &payload.part)
    if request.family != BCAST:
        return start(request).run(NEVER)
    return start(sized_bcast(request)).run(NEVER)


cdef object copy_of(Buffer payload):
    """The root of a broadcast gets a copy too."""
    cdef Buffer copy = Buffer.__new__(Buffer)
    if not make_room(&copy.part, &payload.part.descriptor):
        raise MemoryError()
    with nogil:
        copy_part(&copy.part, &payload.part)
    return unpickled(&copy.part, None)


cdef object exchange(Handle comm, int kind, objects, int root=0, op=None):
    cdef Parcels request = Parcels.__new__(Parcels)
    cdef str call = kind_name(kind)
    cdef CommState state
    try:
        state = state_of(comm, call)
        require_root(state, root, call)
        if kind == NEIGHBOR_ALLGATHER or kind == NEIGHBOR_ALLTOALL:
            require_neighbors(state, call)
        open_blocks(request, state, kind, root)
        request.op, request.operands = op, request.state.receives
        if state.remote_ranks is None:
            request.operands = operand_count(state.team, kind, root)
        return carry(request, objects, kind not in (SCATTER, ALLTOALL, NEIGHBOR_ALLTOALL))
    except Error as error:
        raise report(comm, error)


cdef list pass_on(CommState state, int kind, obj, int dest, int source):
    """One round of a reduction. A rank that is out of range stands for nobody."""
    cdef Parcels request = Parcels.__new__(Parcels)
    open_exchange(request, state.team, kind, ALONG_EDGES, Neighbors(
        (dest,) * (0 <= dest < state.size), (source,) * (0 <= source < state.size), 1))
    request.task.signature.op = FUNCTION_OP
    return carry(request, obj, True)


cdef object reduction(Handle comm, int kind, obj, op, int root=0):
    cdef CommState state
    if not callable(op):
        raise TypeError(f"{kind_name(kind)}: op must be an MPI.Op or a function, not {op!r}")
    try:
        state = state_of(comm, kind_name(kind))
        require_root(state, root, kind_name(kind))
        if state.size > GATHERING_RANKS and state.remote_ranks is None:
            if kind == SCAN or kind == EXSCAN:
                return scan_by_doubling(state, kind, obj, op)
            return reduce_by_tree(comm, state, kind, obj, op, root)
    except Error as error:
        raise report(comm, error)
    return exchange(comm, kind, obj, root, op)


cdef int leave_out_rounds(CommState state, error) except -1:
    """The next call must not pass for the rest of this one, nor a round's result for the call's."""
    count_refusal(state.team)
    if is_interrupt(error):
        vars(error).pop("request", None)
    return 0


cdef object reduce_by_tree(Handle comm, CommState state, int kind, obj, op, int root):
    cdef int rank = state.rank, step = 1
    obj = copy_of(pickled(obj, False))  # the op may change its operands
    try:
        while step < state.size:
            for other in pass_on(
                    state, kind, obj, rank - step if rank % (2 * step) == step else -1,
                    rank + step if rank % (2 * step) == 0 else -1):
                obj = op(obj, other)
            step *= 2
    except BaseException as error:
        leave_out_rounds(state, error)
        raise
    if kind == ALLREDUCE:
        return exchange(comm, BCAST, obj, 0)
    return only(pass_on(state, kind, obj, root if rank == 0 else -1, 0 if rank == root else -1))


cdef object scan_by_doubling(CommState state, int kind, obj, op):
    cdef int rank = state.rank, step = 1
    obj = copy_of(pickled(obj, False))
    try:
        while step < state.size:
            for earlier in pass_on(state, kind, obj, rank + step, rank - step):
                obj = op(earlier, obj)
            step *= 2
    except BaseException as error:
        if kind == EXSCAN or 2 * step < state.size:
            leave_out_rounds(state, error)
        raise
    return obj if kind == SCAN else only(pass_on(state, kind, obj, rank + 1, rank - 1))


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
