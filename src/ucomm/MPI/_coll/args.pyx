"""A collective's parsed arguments, and the engine's request for each use of them."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BARRIER, BCAST, EXSCAN,
    FUNCTION_OP, GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL,
    NEIGHBOR_ALLTOALLV, NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN, SCATTER, SCATTERV)
from ucomm.collectives.calls.bcast_scatter cimport routed_by_size
from ucomm.collectives.calls.reduce cimport array_reduction
from ucomm.collectives.calls.results cimport Listing, offer
from ucomm.collectives.tasks.composite cimport new_program, start
from ucomm.collectives.tasks.request cimport (
    Collective, Exchange, Reduction, incoming, new_reduction, outgoing)
from ucomm.core.buffers.buffer cimport Buffer, as_buffer, require_intact
from ucomm.core.datatype.view cimport Part
from ucomm.core.sys.system cimport mix
from ucomm.core.worker.request cimport Request
from ucomm.MPI._base.comm_state cimport ROOT, CommState, open_exchange, require_root
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport Span, packed_copy
from ucomm.MPI._datatype.msgspec cimport parse_blocks, parse_typed_vector, parse_vector
from ucomm.MPI._datatype.plain cimport runs_overlap, types_clash
from ucomm.MPI._datatype.typemap cimport OpState, TypeMap
from ucomm.MPI._p2p.requests cimport Starter
from ucomm.MPI._p2p.transfers cimport clash, host_copy, truncation

import itertools

import numpy as np

from ucomm.MPI._base import constants, buffer_constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops
from ucomm.runtime import team_calls

cdef object IN_PLACE = buffer_constants.IN_PLACE

cdef enum:
    GATHERED_BYTES = 65536  # of all ranks' operands; beyond, each rank folds only a share


cdef inline bint reduces(int kind) noexcept:
    return kind in (ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER)


cdef inline bint sends_one_block(int kind) noexcept:
    return kind in (
        BCAST, GATHER, GATHERV, ALLGATHER, ALLGATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV)


cdef inline bint receives_one_block(int kind) noexcept:
    return kind in (BCAST, SCATTER, SCATTERV)


# Parsing

cdef Plan plan(CommState state, int kind, str call, sendbuf, recvbuf, int root, Handle op, counts):
    """``counts`` is Reduce_scatter's; ``...`` stands for equal ones."""
    cdef Plan planned = Plan.__new__(Plan)
    cdef bint is_inter = state.remote_ranks is not None
    cdef bint is_root = root == (ROOT if is_inter else state.rank)
    cdef bint is_leaf = root >= 0 and (is_inter or not is_root or kind != BCAST)
    cdef bint sends = True, receives = True
    planned.state, planned.kind, planned.call, planned.root = state, kind, call, root
    if kind in (BCAST, SCATTER, SCATTERV, GATHER, GATHERV, REDUCE):
        require_root(state, root, call)
        sends, receives = (is_root, is_leaf) if receives_one_block(kind) else (is_leaf, is_root)
    cdef bint allows_in_place = sends and receives and not is_inter and not (
        kind == NEIGHBOR_ALLTOALL or kind >= NEIGHBOR_ALLGATHER)
    if allows_in_place and receives_one_block(kind):
        receives = recvbuf is not IN_PLACE and recvbuf is not None
    elif allows_in_place:
        sends = sendbuf is not IN_PLACE and sendbuf is not None
    if (sends and sendbuf is IN_PLACE) or (receives and recvbuf is IN_PLACE):
        raise TypeError(f"{call}: this rank cannot pass MPI.IN_PLACE there; pass a buffer")
    if reduces(kind):
        parse_reduction(planned, sendbuf, sends, recvbuf, receives, op, counts)
    elif kind != BARRIER:
        parse_exchange(planned, sendbuf, sends, recvbuf, receives)
    return planned


cdef int parse_exchange(Plan planned, sendbuf, bint sends, recvbuf, bint receives) except -1:
    cdef CommState state = planned.state
    cdef int kind = planned.kind
    cdef int outdegree = state.remote_size, indegree = state.remote_size
    if kind == NEIGHBOR_ALLTOALL or kind >= NEIGHBOR_ALLGATHER:
        require_neighbors(state, planned.call)
        outdegree, indegree = state.neighbors.outdegree, state.neighbors.indegree
    if sends:
        planned.source = parse_blocks(sendbuf, False, 1) if sends_one_block(kind) else (
            parse_many(kind, sendbuf, False, outdegree))
    if receives:
        planned.target = parse_blocks(recvbuf, True, 1) if receives_one_block(kind) else (
            parse_many(kind, recvbuf, True, indegree))
    return 0


cpdef int require_neighbors(CommState state, str call) except -1:
    if state.neighbors is None:
        flaw = "the communicator has no topology" if state.topology is None else (
            state.topology.flaw)
        raise failure(constants.ERR_TOPOLOGY, f"{call}: {flaw}")
    return 0


cdef inline Span parse_many(int kind, spec, bint writable, int blocks):
    if kind in (ALLTOALLW, NEIGHBOR_ALLTOALLW):
        return parse_typed_vector(spec, writable, blocks)
    if kind in (ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALLV):
        return parse_vector(spec, writable, blocks)
    return parse_blocks(spec, writable, blocks)


cdef int parse_reduction(Plan planned, sendbuf, bint sends, recvbuf, bint receives, Handle op,
                         counts) except -1:
    cdef int size = planned.state.size
    cdef int blocks = size if counts is Ellipsis else 1
    cdef Span source = parse_blocks(sendbuf, False, blocks) if sends else None
    cdef Span target = parse_blocks(recvbuf, True, 1 if sends else blocks) if receives else None
    cdef Span operand = source if sends else target
    planned.source, planned.target = source, target
    planned.op = op._state if op is not None and type(op._state) is OpState else (
        ops.Op._state_of(op, planned.call))
    if operand is None:
        return 0
    if not planned.op.engine_folds(operand.typemap):
        ops.require_suitable(planned.op, operand.typemap)
    cdef int64_t wanted = operand.count
    if counts is Ellipsis:
        planned.cuts = [rank * operand.count for rank in range(size + 1)]
        operand.count *= size
    elif planned.kind == REDUCE_SCATTER:
        wanted = read_cuts(planned, counts, operand.count)
    if sends and receives and not is_same_type(source.typemap, target.typemap):
        raise ValueError(f"{planned.call}: the two buffers have different datatypes")
    if sends and receives and target.count != wanted:
        raise ValueError(
            f"{planned.call}: the result has {wanted} items, but its buffer has {target.count}")
    return 0


cdef inline bint is_same_type(TypeMap first, TypeMap second) noexcept:
    return first is second or (
        first.dense and second.dense and first.size == second.size
        and first.dtype == second.dtype >= 0)


cdef int64_t read_cuts(Plan planned, counts, int64_t total) except -1:
    """Returns this rank's count."""
    cdef CommState state = planned.state
    if counts is None and planned.source is not None and state.remote_ranks is None:
        counts = team_calls.allgather(state.team, planned.target.count)
    counts = [PyNumber_Index(count) for count in counts]
    if len(counts) != state.size or min(counts) < 0 or sum(counts) != total:
        raise ValueError(
            f"{planned.call}: recvcounts must be {state.size} counts that add up to the {total} "
            f"items sent, but is {counts}")
    planned.cuts = [0, *itertools.accumulate(counts)]
    return counts[state.rank]


@cython.final
cdef class Plan(Starter):
    cdef Request begin(self):
        if self.source is not None:
            self.source.renew()
        if self.target is not None:
            self.target.renew()
        return start(self.build())

    cdef Collective build(self):
        cdef Span operand = self.target if self.source is None else self.source
        cdef bint is_inter = self.state.remote_ranks is not None
        if self.kind == BARRIER:
            return new_reduction(self.state.team, BARRIER, -1, None, None)
        if self.op is None:
            return moving(self)
        if not is_inter and self.op.engine_folds(operand.typemap):
            return reducing(self, operand)
        return new_program(self.state.team, self.kind, -1, folding(
            self, operand, None if is_inter and self.source is None else operand.pack()))


# Calls that only move data

cdef struct Room:
    int64_t nbytes
    int dtype


@cython.final
cdef class Blocks(Exchange):
    """A block may be shorter than its room, as MPI libraries allow, except in a broadcast."""

    cdef str call
    cdef CommState comm
    cdef Room* rooms

    def __dealloc__(self):
        PyMem_Free(self.rooms)

    cdef object settle(self):
        cdef Part* part
        cdef int index
        self.raise_failure()
        for index in range(self.state.receives):
            part = incoming(self, index)
            if part.peer == NOBODY:
                continue
            if part.owns_data:
                raise truncation(self.call, self.comm.group_ranks[part.peer],
                                 self.rooms[index].nbytes, &part.descriptor)
            require_intact(part)
            if types_clash(self.rooms[index].dtype, &part.descriptor):
                raise clash(self.call, self.comm.group_ranks[part.peer], self.rooms[index].dtype,
                            &part.descriptor)
            if self.task.signature.kind == BCAST and (
                    part.descriptor.nbytes < self.rooms[index].nbytes):
                raise failure(
                    constants.ERR_OTHER,
                    f"{self.call}: the root sent {part.descriptor.nbytes} bytes, but this rank "
                    f"expects {self.rooms[index].nbytes}; every rank must pass the same count")
        return None if self.target is None else self.target.array  # which `repeats` looks for


cdef inline int place(Blocks request, Part* part, Span span, int block) except -1:
    if part.peer != NOBODY:
        request.keep(span.describe_block(part, block))
        if part.residence != NULL and request.destination is None:
            request.destination = (<object>part.residence.owner).destination()
    return 0


cdef Collective moving(Plan planned):
    cdef Blocks request = Blocks.__new__(Blocks)
    cdef int kind = planned.kind
    cdef int rank = planned.state.rank
    cdef Span source = planned.source, target = planned.target
    cdef Part* part
    cdef int index
    open_exchange(request, planned.state, kind, planned.root)
    request.call, request.comm = planned.call, planned.state
    request.keep(planned)
    request.rooms = <Room*>PyMem_Malloc(request.state.receives * sizeof(Room) + 1)
    if request.rooms == NULL:
        raise MemoryError()
    if kind == ALLTOALL and source is not None and source.base == target.base and (
            source.typemap is target.typemap):
        source = None  # MPI forbids this way of saying IN_PLACE, but programs use it
    cdef bint shares_memory = source is not None and target is not None and (
        source.low < target.high and target.low < source.high)
    for index in range(request.state.receives):
        part = incoming(request, index)
        if target is None:
            place(request, part, source, rank)
        else:
            place(request, part, target, index)
        request.rooms[index] = Room(part.descriptor.nbytes, part.descriptor.dtype)
    for index in range(request.state.sends):
        part = outgoing(request, index)
        if source is not None:
            place(request, part, source, 0 if sends_one_block(kind) else index)
            if shares_memory and is_overwritten(request, part, sends_one_block(kind)):
                send_copy(request, part)
        elif sends_one_block(kind):
            place(request, part, target, rank)
        else:
            place(request, part, target, index)
            if index != rank:
                send_copy(request, part)
    if kind == ALLTOALL:
        request.part_bytes = outgoing(request, 0).descriptor.nbytes
    return routed_by_size(request) if request.family == BCAST else request


cdef bint is_overwritten(Blocks request, const Part* part, bint is_only_block) noexcept:
    """Whether another block would arrive where this one lies. MPI forbids that too."""
    cdef int rank = request.team.queue.rank
    cdef const Part* room
    cdef int index
    for index in range(request.state.receives if part.peer != NOBODY else 0):
        room = incoming(request, index)
        if room.peer != NOBODY and runs_overlap(part, room) and not (
                room.peer == rank and room.data == part.data
                and (is_only_block or part.peer == rank)):
            return True
    return False


cdef int send_copy(Blocks request, Part* part) except -1:
    cdef Buffer copy = as_buffer(packed_copy(part))
    part.data, part.layout, part.residence, part.descriptor.flags = copy.part.data, NULL, NULL, 0
    return request.keep(copy)


# Reductions

cdef inline int require_apart(Plan planned, const Part* input, const Part* output) except -1:
    if input.data != output.data and runs_overlap(input, output):
        raise failure(
            constants.ERR_BUFFER, f"{planned.call}: the two buffers overlap; use MPI.IN_PLACE")
    return 0


cdef Reduction reducing(Plan planned, Span operand):
    cdef int rank = planned.state.rank
    cdef Buffer input = operand.items(0, operand.count)
    cdef Buffer output = None
    cdef int64_t elements = input.part.descriptor.shape[0]
    if planned.cuts is not None:
        output = planned.target.items(0, planned.cuts[rank + 1] - planned.cuts[rank])
        if operand.low < planned.target.high and planned.target.low < operand.high:
            input = host_copy(input)  # the result would overwrite the first ranks' shares
    elif planned.target is not None and (planned.kind != EXSCAN or rank):
        output = planned.target.items(0, operand.count)
        require_apart(planned, &input.part, &output.part)
    cdef Reduction request = array_reduction(
        planned.state.team, planned.kind, planned.op.code,
        planned.root if planned.kind == REDUCE else -1, input, output,
        input.part.descriptor.nbytes // elements if elements else 1, False)
    request.task.signature.ndim, request.task.signature.count = 1, elements
    if planned.cuts is not None:
        cut_into_shares(request, planned.cuts, elements // max(1, operand.count))
    return request


cdef int cut_into_shares(Reduction request, list cuts, int64_t item_elements) except -1:
    cdef uint64_t hashed = 0
    cdef Buffer table = as_buffer(np.array(cuts, np.int64))
    cdef int64_t* bounds = <int64_t*>table.part.data
    cdef int index
    for index in range(len(cuts)):
        bounds[index] *= item_elements
        hashed = mix(hashed, bounds[index] + 1)
    request.task.signature.detail = hashed
    request.cuts = table
    request.state.cuts = bounds
    return 0


cdef Listing trading(Plan planned, int kind, list parts, int64_t nbytes):
    """An exchange of packed operands. One part stands for all that go out."""
    cdef Listing request = Listing.__new__(Listing)
    cdef int index
    open_exchange(request, planned.state, kind, planned.root)
    request.task.signature.op = FUNCTION_OP
    request.task.signature.detail = nbytes if planned.state.remote_ranks is None else 0
    for index in range(request.state.sends):
        payload = as_buffer(parts[index % len(parts)])
        request.keep(payload)
        offer(request, index, payload)
    return request


def folding(Plan planned, Span operand, packed):
    """For what the engine has no kernel for, and between two groups."""
    cdef CommState state = planned.state
    cdef int kind = planned.kind
    cdef int64_t count = 0 if operand is None else operand.count
    cdef int64_t item_bytes = 0 if operand is None else operand.typemap.size
    cdef int64_t nbytes = count * item_bytes
    cuts, rank, size = planned.cuts, state.rank, state.size
    if state.remote_ranks is None and (kind == REDUCE_SCATTER or (
            kind == ALLREDUCE and size > 2 and size * nbytes > GATHERED_BYTES)):
        cuts = cuts or [count * index // size for index in range(size + 1)]
        shares = [
            packed[low * item_bytes:high * item_bytes] for low, high in itertools.pairwise(cuts)]
        operands = yield trading(planned, REDUCE_SCATTER, shares, nbytes)
        result = fold(planned, operand, cuts[rank + 1] - cuts[rank], operands)
        if kind == ALLREDUCE:
            result = np.concatenate((yield trading(planned, ALLREDUCE, [result], nbytes)))
    else:
        operands = yield trading(planned, kind, [packed], nbytes)
        if kind == SCAN or kind == EXSCAN:
            operands = operands[:rank + (kind == SCAN)]
        if not operands:
            return
        result = fold(planned, operand, count, operands)
        if cuts is not None:
            result = result[cuts[rank] * item_bytes:cuts[rank + 1] * item_bytes]
    planned.target.unpack(result)


cdef object fold(Plan planned, Span operand, int64_t count, list operands):
    for rank, packed in enumerate(operands):
        if packed.nbytes != count * operand.typemap.size:
            raise failure(
                constants.ERR_NOT_SAME,
                f"{planned.call}: rank {rank} passed {packed.nbytes} bytes where this one expects "
                f"{count * operand.typemap.size}; every rank must pass the same count and datatype")
    return ops.fold_packed(planned.op, operand.typemap, count, operands)
