"""Parses the arguments of a collective on buffers, and initialises the engine's task from them."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF, Py_XINCREF
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport natural
from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BARRIER, BCAST, EXSCAN,
    FUNCTION_OP, GATHER, GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL,
    NEIGHBOR_ALLTOALLV, NEIGHBOR_ALLTOALLW, REDUCE, REDUCE_SCATTER, SCAN, SCATTER, SCATTERV)
from ucomm.collectives.calls.exchanges cimport sized_bcast
from ucomm.collectives.calls.generic_reduce cimport (
    BY_SHARES, OperandGather, choose_generic, new_operand_gather)
from ucomm.collectives.calls.peers cimport family_of, has_root
from ucomm.collectives.tasks.composite cimport new_composite
from ucomm.collectives.tasks.request cimport (
    INLINE_BLOCKS, CollArgs, Collective, Displacements, Exchange, Reduction, count_at,
    even_displacements, follow_device, incoming, init_barrier, init_reduction, new_displacements,
    outgoing, release_blocks, total_of)
from ucomm.core.buffers.buffer cimport is_plain, parse_buffer, require_intact, runs_overlap
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.MPI._base.comm_state cimport ROOT, CommState, open_blocks, require_root
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport (
    MessageSpec, VectorBlock, begin_description, block_at, copy_to_host, finish_description,
    pack_items, renew, types_clash, unpack_items)
from ucomm.MPI._datatype.msgspec cimport parse_message, parse_message_v, parse_message_w
from ucomm.MPI._datatype.typemap cimport OpState, TypeMap
from ucomm.MPI._p2p.requests cimport clash, truncation

import numpy as np

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.MPI._coll import ops
from ucomm.MPI._datatype import buffer as buffers
from ucomm.runtime import team_calls

cdef object IN_PLACE = buffers.IN_PLACE


cdef inline bint reduces(int kind) noexcept:
    return kind in (ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER)


cdef inline bint sends_one_block(int kind) noexcept:
    return kind in (
        BCAST, GATHER, GATHERV, ALLGATHER, ALLGATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV)


cdef inline bint receives_one_block(int kind) noexcept:
    return kind in (BCAST, SCATTER, SCATTERV)


cdef Collective init_call(
        CommState state, int kind, str name, sendbuf, recvbuf, int root, Handle op, counts):
    """Return a call's task. ``counts`` is Reduce_scatter's; ``...`` means equal ones."""
    cdef CallArgs call
    try:
        parse_call(&call, state, kind, name, sendbuf, recvbuf, root, op, counts)
        return init_task(&call, state)
    finally:
        release_call(&call)


@cython.final
@cython.no_gc
cdef class KeptCall:
    """Arguments that outlive their call: a persistent request's, or a composite's."""

    def __dealloc__(self):
        release_call(&self.args)


cdef KeptCall keep_call(
        CommState state, int kind, str name, sendbuf, recvbuf, int root, Handle op, counts):
    """Parse the arguments of a persistent request."""
    cdef KeptCall kept = KeptCall.__new__(KeptCall)
    kept.state, kept.name = state, name
    parse_call(&kept.args, state, kind, name, sendbuf, recvbuf, root, op, counts)
    return kept


cdef Collective init_again(KeptCall call):
    """Return the task for one ``Start`` of a persistent request."""
    if call.args.source != NULL:
        renew(<object>call.args.source)
    if call.args.target != NULL:
        renew(<object>call.args.target)
    return init_task(&call.args, call.state)


cdef KeptCall copy_call(const CallArgs* call, CommState state):
    cdef KeptCall kept = KeptCall.__new__(KeptCall)
    kept.state, kept.name, kept.args = state, <str>call.name, call[0]
    Py_XINCREF(call.source)
    Py_XINCREF(call.target)
    Py_XINCREF(call.op)
    Py_XINCREF(call.displacements)
    return kept


cdef inline void release_call(CallArgs* call) noexcept:
    Py_XDECREF(call.source)
    Py_XDECREF(call.target)
    Py_XDECREF(call.op)
    Py_XDECREF(call.displacements)


cdef inline PyObject* new_reference(obj) noexcept:
    Py_INCREF(obj)
    return <PyObject*>obj


cdef inline object or_none(PyObject* obj):
    return None if obj == NULL else <object>obj


# Parsing

cdef inline int parse_call(CallArgs* call, CommState state, int kind, str name, sendbuf, recvbuf,
                           int root, Handle op, counts) except -1:
    """Check and parse the arguments. ``release_call`` must follow, even if this raises."""
    cdef bint is_inter = state.remote_ranks is not None
    cdef bint is_root = root == (ROOT if is_inter else state.rank)
    cdef bint is_leaf = root >= 0 and (is_inter or not is_root or kind != BCAST)
    cdef bint sends = True, receives = True
    call.kind, call.name, call.root, call.has_kernel = kind, <PyObject*>name, root, False
    call.source = call.target = call.op = call.displacements = call.receive.typemap = NULL
    call.receive.count = 0
    if kind == BARRIER:
        return 0
    if has_root(kind):
        if not 0 <= root < state.remote_size:
            require_root(state, root, name)
        sends, receives = (is_root, is_leaf) if receives_one_block(kind) else (is_leaf, is_root)
    cdef bint allows_in_place = (
        sends and receives and not is_inter and family_of(kind) != NEIGHBOR_ALLTOALL)
    if allows_in_place and receives_one_block(kind):
        receives = recvbuf is not IN_PLACE and recvbuf is not None
    elif allows_in_place:
        sends = sendbuf is not IN_PLACE and sendbuf is not None
    if (sends and sendbuf is IN_PLACE) or (receives and recvbuf is IN_PLACE):
        raise TypeError(f"{name}: this rank cannot pass MPI.IN_PLACE there; pass a buffer")
    if reduces(kind):
        return parse_reduction(call, state, sendbuf, sends, recvbuf, receives, op, counts)
    return parse_exchange(call, state, sendbuf, sends, recvbuf, receives)


cdef inline int parse_exchange(
        CallArgs* call, CommState state, sendbuf, bint sends, recvbuf, bint receives) except -1:
    cdef int kind = call.kind
    cdef int outdegree = state.remote_size, indegree = state.remote_size
    if family_of(kind) == NEIGHBOR_ALLTOALL:
        if state.neighbors is None:
            require_neighbors(state, <str>call.name)
        outdegree, indegree = state.neighbors.outdegree, state.neighbors.indegree
    if sends:
        call.source = new_reference(
            parse_message(&call.send, sendbuf, False, 1) if sends_one_block(kind)
            else parse_blocks(&call.send, kind, sendbuf, False, outdegree))
    if receives:
        call.target = new_reference(
            parse_message(&call.receive, recvbuf, True, 1) if receives_one_block(kind)
            else parse_blocks(&call.receive, kind, recvbuf, True, indegree))
    return 0


cdef int require_neighbors(CommState state, str call) except -1:
    if state.neighbors is None:
        flaw = "the communicator has no topology" if state.topology is None else (
            state.topology.flaw)
        raise failure(constants.ERR_TOPOLOGY, f"{call}: {flaw}")
    return 0


cdef inline object parse_blocks(MessageSpec* message, int kind, spec, bint writable, int blocks):
    if kind in (ALLTOALLW, NEIGHBOR_ALLTOALLW):
        return parse_message_w(message, spec, writable, blocks)
    if kind in (ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALLV):
        return parse_message_v(message, spec, writable, blocks)
    return parse_message(message, spec, writable, blocks)


cdef inline MessageSpec* operand_of(CallArgs* call) noexcept:
    """The buffer that a reduction reads, which in place is the one that it writes."""
    return &call.receive if call.source == NULL else &call.send


cdef inline PyObject* operand_owner(const CallArgs* call) noexcept:
    return call.target if call.source == NULL else call.source


cdef inline int parse_reduction(CallArgs* call, CommState state, sendbuf, bint sends, recvbuf,
                                bint receives, Handle op, counts) except -1:
    cdef int blocks = state.size if counts is Ellipsis else 1
    if sends:
        call.source = new_reference(parse_message(&call.send, sendbuf, False, blocks))
    if receives:
        call.target = new_reference(
            parse_message(&call.receive, recvbuf, True, 1 if sends else blocks))
    call.op = new_reference(op._state if op is not None and type(op._state) is OpState else (
        ops.Op._state_of(op, <str>call.name)))
    if not (sends or receives):
        return 0
    cdef MessageSpec* operand = operand_of(call)
    call.has_kernel = op_suits((<OpState>call.op).code, (<TypeMap>operand.typemap).dtype)
    if not call.has_kernel:
        ops.require_suitable(<OpState>call.op, <TypeMap>operand.typemap)
    cdef int64_t wanted = operand.count
    if counts is Ellipsis:
        operand.count *= blocks
        call.displacements = new_reference(even_displacements(operand.count, blocks))
    elif call.kind == REDUCE_SCATTER:
        call.displacements = new_reference(parse_recvcounts(call, state, counts, operand.count))
        wanted = count_at(<Displacements>call.displacements, state.rank)
    if sends and receives and not is_same_type(call.send.typemap, call.receive.typemap):
        raise ValueError(f"{<str>call.name}: the two buffers have different datatypes")
    if sends and receives and call.receive.count != wanted:
        raise ValueError(
            f"{<str>call.name}: the result has {wanted} items, but its buffer has "
            f"{call.receive.count}")
    return 0


cdef inline bint is_same_type(PyObject* first, PyObject* second) noexcept:
    return first == second or are_alike(<TypeMap>first, <TypeMap>second)


cdef bint are_alike(TypeMap first, TypeMap second) noexcept:
    return first.dense and second.dense and first.size == second.size and (
        first.dtype == second.dtype >= 0)


cdef inline list integers_in(counts):
    if type(counts) is list:
        for count in <list>counts:
            if type(count) is not int:
                break
        else:
            return counts
    return [PyNumber_Index(count) for count in counts]


cdef Displacements parse_recvcounts(CallArgs* call, CommState state, counts, int64_t total):
    """Parse Reduce_scatter's counts. If there are none, ask each rank what its buffer holds."""
    cdef int size = state.size
    if counts is None and call.source != NULL and state.remote_ranks is None:
        counts = team_calls.allgather(state.team, call.receive.count)
    cdef Displacements displacements = new_displacements(size)
    cdef list listed = integers_in(counts)
    cdef bint is_valid = len(listed) == size
    cdef int64_t count_of_rank
    cdef int rank
    for rank in range(size if is_valid else 0):
        count_of_rank = natural(listed[rank])
        is_valid &= 0 <= count_of_rank <= total - displacements.values[rank]
        displacements.values[rank + 1] = displacements.values[rank] + is_valid * count_of_rank
    if not is_valid or total_of(displacements) != total:
        raise ValueError(
            f"{<str>call.name}: recvcounts must be {size} counts that add up to the {total} items "
            f"sent, but is {listed}")
    return displacements


cdef inline Collective init_task(CallArgs* call, CommState state):
    """Return the task that carries out the call once, on what its buffers hold now."""
    if call.kind == BARRIER:
        return init_barrier(state.team, BARRIER)
    if call.op == NULL:
        return init_exchange(call, state)
    if call.has_kernel and state.remote_ranks is None:
        return init_kernel_reduction(call, state)
    return init_packed_reduction(call, state)


# Calls that only move data

cdef struct Capacity:  # what the caller has provided for an incoming block
    int64_t nbytes
    int dtype


@cython.final
cdef class BufferExchange(Exchange):
    """An exchange between MPI buffers.

    A block may be shorter than its capacity, as MPI libraries allow, except in a broadcast.
    """

    cdef str name
    cdef CommState comm
    cdef Capacity* capacities
    cdef Capacity[INLINE_BLOCKS] few_capacities
    cdef bytes many_capacities

    cdef object finalize(self):
        cdef const Capacity* capacity
        cdef BufferView* block
        cdef int index
        self.raise_failure()
        for index in range(self.state.receives):
            block, capacity = incoming(self, index), &self.capacities[index]
            if block.peer == NOBODY:
                continue
            if block.owns_data:
                raise truncation(
                    self.name, self.comm.group_ranks[block.peer], capacity.nbytes,
                    &block.descriptor)
            require_intact(block)
            if capacity.dtype != block.descriptor.dtype and types_clash(
                    capacity.dtype, &block.descriptor):
                raise clash(
                    self.name, self.comm.group_ranks[block.peer], capacity.dtype, &block.descriptor)
            if self.task.signature.kind == BCAST and block.descriptor.nbytes < capacity.nbytes:
                raise failure(
                    constants.ERR_OTHER,
                    f"{self.name}: the root sent {block.descriptor.nbytes} bytes, but this rank "
                    f"expects {capacity.nbytes}; every rank must pass the same count")


cdef FreeList exchanges = new_free_list(BufferExchange, release_blocks)


cdef inline int set_block(Exchange request, BufferView* block, MessageSpec* message,
                          PyObject* owner, int index) except -1:
    """Make one block of a buffer argument the memory of one of the request's blocks."""
    if block.peer == NOBODY:
        return 0
    cdef VectorBlock items = block_at(message, index)
    if begin_description(block, message, owner, items):
        return 0
    return finish_block(request, block, message, <object>owner, items.count, items.typemap)


cdef int finish_block(Exchange request, BufferView* block, MessageSpec* message, owner,
                      int64_t count, PyObject* typemap) except -1:
    kept = finish_description(block, message, owner, count, <TypeMap>typemap)
    if kept is not (<TypeMap>typemap).layout:  # which the owner keeps
        request.keep(kept)
    return follow_device(request, block) if request.destination is None else 0


cdef Collective init_exchange(CallArgs* call, CommState state):
    cdef BufferExchange request = <BufferExchange>take_from(exchanges)
    cdef MessageSpec* send = &call.send
    cdef MessageSpec* receive = &call.receive
    cdef PyObject* source = call.source
    cdef PyObject* target = call.target
    cdef bint one_for_all = sends_one_block(call.kind)
    cdef int rank = state.rank
    cdef BufferView* block
    cdef int index
    if source != NULL:
        request.source = <object>source
        request.fills_host_array = is_plain(<object>source)
    if target != NULL:
        request.target = <object>target
        request.fills_host_array = is_plain(<object>target)
    open_blocks(request, state, call.kind, call.root)
    request.name, request.comm = <str>call.name, state
    request.capacities = request.few_capacities
    if request.state.receives > INLINE_BLOCKS:
        request.many_capacities = PyBytes_FromStringAndSize(
            NULL, request.state.receives * sizeof(Capacity))
        request.capacities = <Capacity*><char*>request.many_capacities
    for index in range(request.state.receives):
        block = incoming(request, index)
        if target == NULL:
            set_block(request, block, send, source, rank)
        else:
            set_block(request, block, receive, target, index)
        request.capacities[index] = Capacity(block.descriptor.nbytes, block.descriptor.dtype)
    cdef bint shares_memory = (
        source != NULL and target != NULL and send.low < receive.high and receive.low < send.high)
    # MPI forbids passing one buffer twice as a way of saying IN_PLACE, but programs do it.
    cdef bint in_place = source == NULL or (
        call.kind == ALLTOALL and send.base == receive.base and send.typemap == receive.typemap)
    for index in range(request.state.sends):
        block = outgoing(request, index)
        if in_place:
            set_block(request, block, receive, target, rank if one_for_all else index)
            if not one_for_all and index != rank:
                request.keep(copy_to_host(block))
        else:
            set_block(request, block, send, source, 0 if one_for_all else index)
            if shares_memory and is_overwritten(request, block, one_for_all):
                request.keep(copy_to_host(block))
    if call.kind == ALLTOALL:
        request.block_bytes = outgoing(request, 0).descriptor.nbytes
    return sized_bcast(request) if request.family == BCAST else request


cdef bint is_overwritten(Exchange request, const BufferView* block, bint is_only_block) noexcept:
    """Whether another block would arrive where this one lies. MPI forbids that too."""
    cdef int rank = request.team.queue.rank
    cdef const BufferView* other
    cdef int index
    for index in range(request.state.receives if block.peer != NOBODY else 0):
        other = incoming(request, index)
        if other.peer != NOBODY and runs_overlap(block, other) and not (
                other.peer == rank and other.data == block.data
                and (is_only_block or block.peer == rank)):
            return True
    return False


# Reductions

cdef inline object describe_first(
        BufferView* view, MessageSpec* message, PyObject* owner, int64_t count):
    """Describe the first items of a buffer argument, and return all that the view needs."""
    if begin_description(view, message, owner, VectorBlock(count, 0, message.typemap)):
        return <object>owner
    return <object>owner, finish_description(
        view, message, <object>owner, count, <TypeMap>message.typemap)


cdef Collective init_kernel_reduction(CallArgs* call, CommState state):
    cdef MessageSpec* operand = operand_of(call)
    cdef Displacements displacements = <Displacements>or_none(call.displacements)
    cdef CollArgs args
    args.kind, args.op = call.kind, (<OpState>call.op).code
    args.root = call.root if call.kind == REDUCE else -1
    args.reproducible = args.returns_output = False
    input = describe_first(&args.input, operand, operand_owner(call), operand.count)
    output = None
    cdef bint overwrites_input = False
    if displacements is not None:
        output = describe_first(
            &args.output, &call.receive, call.target, count_at(displacements, state.rank))
        overwrites_input = call.source == NULL and args.input.mem_info == NULL
        if not overwrites_input and (
                operand.low < call.receive.high and call.receive.low < operand.high):
            input = copy_to_host(&args.input)  # the result would overwrite the first ranks' shares
    elif call.target != NULL and (call.kind != EXSCAN or state.rank):
        output = describe_first(&args.output, &call.receive, call.target, operand.count)
        if args.input.data != args.output.data and runs_overlap(&args.input, &args.output):
            raise failure(
                constants.ERR_BUFFER,
                f"{<str>call.name}: the two buffers overlap; use MPI.IN_PLACE")
    cdef int64_t elements = args.input.descriptor.shape[0]
    args.itemsize = args.input.descriptor.nbytes // elements if elements else 1
    cdef Reduction request = init_reduction(state.team, &args, input, output, displacements)
    request.state.overwrites_input = overwrites_input
    return request


cdef Collective init_packed_reduction(CallArgs* call, CommState state):
    """Return the task of a reduction that the engine has no kernel for, or that joins groups."""
    packed = None if state.remote_ranks is not None and call.source == NULL else pack_items(
        operand_of(call), <object>operand_owner(call))
    return new_composite(state.team, call.kind, -1, reduce_packed(copy_call(call, state), packed))


cdef OperandGather exchange_packed(KeptCall call, int kind, list blocks, int64_t nbytes):
    """Return an exchange of packed operands. A single block goes to every destination."""
    cdef OperandGather request = new_operand_gather(list, NULL)
    cdef int index
    open_blocks(request, call.state, kind, call.args.root)
    request.task.signature.op = FUNCTION_OP
    request.task.signature.detail = nbytes if call.state.remote_ranks is None else 0
    for index in range(request.state.sends):
        request.keep(parse_buffer(outgoing(request, index), blocks[index % len(blocks)], None))
    return request


def reduce_packed(KeptCall call, packed):
    """The steps of ``init_packed_reduction``."""
    cdef MessageSpec* operand = operand_of(&call.args)
    cdef Displacements shares = or_none(call.args.displacements)
    cdef int kind = call.args.kind, rank = call.state.rank, size = call.state.size
    cdef bint is_inter = call.state.remote_ranks is not None
    cdef int64_t item_bytes = 0 if operand.typemap == NULL else (<TypeMap>operand.typemap).size
    cdef int64_t nbytes = operand.count * item_bytes
    if not is_inter and choose_generic(call.state.team, kind, False, nbytes) == BY_SHARES:
        shares = shares or even_displacements(operand.count, size)
        operands = yield exchange_packed(
            call, REDUCE_SCATTER, split_packed(packed, shares, item_bytes), nbytes)
        result = combine_packed(call, count_at(shares, rank), operands)
        if kind == ALLREDUCE:
            result = np.concatenate((yield exchange_packed(call, ALLREDUCE, [result], nbytes)))
    else:
        operands = yield exchange_packed(call, kind, [packed], nbytes)
        if operands is None:
            return
        result = combine_packed(call, operand.count, operands)
        if shares is not None:
            result = split_packed(result, shares, item_bytes)[rank]
    unpack_items(&call.args.receive, or_none(call.args.target), result)


cdef list split_packed(packed, Displacements shares, int64_t item_bytes):
    cdef int index
    return [
        packed[shares.values[index] * item_bytes:shares.values[index + 1] * item_bytes]
        for index in range(shares.blocks)]


cdef object combine_packed(KeptCall call, int64_t count, list operands):
    cdef TypeMap typemap = <TypeMap>operand_of(&call.args).typemap
    for rank, packed in enumerate(operands):
        if packed.nbytes != count * typemap.size:
            raise failure(
                constants.ERR_NOT_SAME,
                f"{call.name}: rank {rank} passed {packed.nbytes} bytes where this one expects "
                f"{count * typemap.size}; every rank must pass the same count and datatype")
    return ops.reduce_packed(<OpState>call.args.op, typemap, count, operands)
