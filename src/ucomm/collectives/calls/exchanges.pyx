"""The collectives that only move data: turns their arguments into the engine's tasks."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport (
    ALLTOALLW, BCAST, NEIGHBOR_ALLTOALLW, SCATTER, kind_name)
from ucomm.collectives.calls.array_args cimport (
    are_host_arrays, cut_rows, have_same_rows, holds_objects, is_array, is_same_array, is_same_rows,
    may_overlap, new_rows, parse_object_rows, parse_payload, parse_rows, parse_target,
    require_item_count, require_same_array, require_same_type, rows_per_block, to_buffer,
    view_buffer)
from ucomm.collectives.calls.peers cimport Neighbors, open_bcast, open_exchange
from ucomm.collectives.calls.results cimport (
    ArrayExchange, ConcatResult, ListResult, OneResult, apart_from_outs, call_from, concat_results,
    expect_objects, expect_rows, gets_result, list_results, one_results, parse_rows_output,
    receive_into_list, receive_rows, require_own_rows, send_rows, sign_rows, wait_for_device,
    wait_for_target, zero_missing_blocks)
from ucomm.collectives.tasks.composite cimport Composite, new_composite
from ucomm.collectives.tasks.request cimport (
    Collective, Displacements, Exchange, Reduction, even_displacements, follow_device,
    has_new_memory, incoming, keep_own_blocks_on_device, new_reduction, open_table, outgoing,
    release_blocks, set_outgoing)
from ucomm.collectives.tasks.team cimport SET_UP, Algorithm, Team, choose
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, callers_memory, device_error, parse_buffer, require_disjoint,
    result_of, same_memory, type_name, views_overlap)
from ucomm.core.buffers.serialize cimport as_target, copy_into, stream_dependency_of, take_for_host
from ucomm.core.datatype.view cimport (
    BufferView, Descriptor, alloc_recv_buffer, copy_data, describe_bytes)
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.engine cimport DONE

import numpy as np

from ucomm.errors import MismatchError, ShapeMismatchError, TypeMismatchError

cnp.import_array()

cdef enum:
    HEADER_ONLY = 255  # as a form: the data is the descriptor of a payload that follows


cdef inline Exchange new_exchange(FreeList free_list, Team team, int kind, int root,
                                  Neighbors neighbors, bint fills_host_array):
    """Return a task of the free list's class, whose blocks have their peers."""
    cdef Exchange request = <Exchange>take_from(free_list)
    request.fills_host_array = fills_host_array
    open_exchange(request, team, kind, root, neighbors)
    return request


# The broadcast and the scatters: the calls in which only the root has data.

cdef inline int receive_into(OneResult request, out) except -1:
    """Have the one incoming block fill ``out``, unless that is None."""
    if out is None:
        return 0
    request.out, request.finalizes_early = out, True
    request.target = parse_target(incoming(request, 0), out, "out")
    return wait_for_device(request, stream_dependency_of(out)) if request.target is None else 0


cdef inline bint overlaps_out(OneResult request, const BufferView* view, owner) except -1:
    return request.target is not None and is_array(owner) and views_overlap(
        view, owner, incoming(request, 0), request.target)


cdef int check_own_block(OneResult request, int index, const BufferView* view, owner) except -1:
    """On the root, allow ``out`` to overlap the data only if it is exactly the root's own block."""
    if overlaps_out(request, view, owner) and not same_memory(
            outgoing(request, index), to_buffer(owner), to_buffer(request.target)):
        raise ValueError(
            f"{kind_name(request.task.signature.kind)}: out overlaps the data without being this "
            "rank's part of it")
    return 0


# Broadcast. The algorithm may depend on the size, which only the root knows. The others then learn
# it in a first step, which carries all of a small payload.

cdef Collective init_bcast(Team team, x, int root, out):
    cdef OneResult request = <OneResult>take_from(one_results)
    cdef bint is_root = team.queue.rank == root
    cdef bint in_place = is_root and out is x and out is not None
    request.fills_host_array = type(out) is cnp.ndarray
    open_bcast(request, team, root, not in_place)
    if in_place:
        if not (type(out) is cnp.ndarray and cnp.PyArray_ISCARRAY(out) and not holds_objects(out)):
            as_target(out, "out")  # what the other ranks would refuse, the root refuses too
        request.out = out
    else:
        receive_into(request, out)
    if is_root:
        request.source = parse_payload(outgoing(request, 0), x)
        follow_device(request, outgoing(request, 0))
        check_own_block(request, 0, outgoing(request, 0), request.source)
    return sized_bcast(request)


cdef Collective sized_bcast(Exchange request):
    """Return the broadcast, or a composite around it if its size may decide the algorithm."""
    cdef Team team = request.team
    if team.segment_state == SET_UP and not splits_payload(
            choose(team, BCAST, INT64_MAX, False)):
        return request
    cdef Composite composite = new_composite(
        team, BCAST, request.task.signature.root, bcast_in_two_steps(request))
    composite.subject = request
    return composite


cdef inline bint splits_payload(Algorithm algorithm) except -1:
    return algorithm.by_schedule and algorithm.name in ("scatter_allgather", "two_level_ring")


cdef Reduction init_large_bcast(Exchange request, Algorithm algorithm):
    """Return the task that spreads the request's block, now that every rank has memory for it."""
    cdef int root = request.task.signature.root
    cdef Reduction step = new_reduction(request.team, BCAST, root)
    cdef bint is_root = request.team.queue.rank == root
    cdef BufferView* view = &step.state.input if is_root else &step.state.output
    view[0] = request.state.views[0]
    view.owns_data = False
    step.state.has_input, step.state.has_output = is_root, not is_root
    step.state.count = view.descriptor.nbytes
    step.input, step.algorithm = request, algorithm
    return step


def bcast_in_two_steps(Exchange request):
    """Send a small payload down a tree; for a large one, its descriptor and then the data."""
    cdef Team team = request.team
    cdef Algorithm large = despite_interrupt(lambda: choose(team, BCAST, INT64_MAX, False))
    if not splits_payload(large):
        return (yield request)
    cdef int root = request.task.signature.root
    cdef bint is_root = team.queue.rank == root
    cdef BufferView* block = &request.state.views[0]
    cdef Descriptor payload = block.descriptor
    cdef Exchange first_step = Exchange.__new__(Exchange)
    open_table(first_step, team, BCAST, BCAST, is_root, not is_root, root)
    first_step.algorithm = despite_interrupt(lambda: team.named(
        BCAST, "two_level" if large.name == "two_level_ring" else "binomial"))
    first_step.keep(request)
    first_step.destination = request.destination
    first_step.state.views[0] = block[0]
    first_step.state.stream_dependency = request.state.stream_dependency
    keep_own_blocks_on_device(&request.state, request.destination)
    if is_root and block.mem_info == NULL and choose(team, BCAST, payload.nbytes, False) is large:
        describe_bytes(&first_step.state.views[0], <char*>&block.descriptor, sizeof(Descriptor))
        first_step.state.views[0].descriptor.form = HEADER_ONLY
    yield first_step

    cdef BufferView* arrived = &first_step.state.views[0]
    if arrived.descriptor.form == HEADER_ONLY:
        memcpy(&payload, arrived.data, sizeof(Descriptor))
        if not (is_root or alloc_recv_buffer(block, &payload)):
            raise MemoryError(f"bcast: no memory for {payload.nbytes} bytes")
        yield init_large_bcast(request, large)
    elif not is_root:
        block[0] = arrived[0]
        arrived.owns_data = False
    if is_root and request.state.receives:
        if not (incoming(request, 0).owns_data
                or alloc_recv_buffer(incoming(request, 0), &payload)):
            raise MemoryError(f"bcast: no memory for {payload.nbytes} bytes")
        if not copy_data(incoming(request, 0), block):
            raise device_error("bcast")
    request.operation.outcome = DONE
    return despite_interrupt(lambda: request.finalize())


# Scatter

cdef Collective init_scatter(Team team, int kind, x, counts, int root, out):
    """Return the task of ``scatter`` or ``scatterv``."""
    cdef OneResult request = <OneResult>new_exchange(
        one_results, team, kind, root, None, type(out) is cnp.ndarray)
    cdef BufferView* view = &request.source_view
    cdef Displacements displacements
    cdef int size = team.queue.size
    receive_into(request, out)
    if team.queue.rank != root:
        return request
    if kind == SCATTER and isinstance(x, (list, tuple)):
        require_item_count(x, size, kind, "parts")
        scatter_items(request, x)
        return request
    if holds_objects(x):
        request.source = parse_object_rows(view, x, kind)
    else:
        request.source = parse_rows(view, x, kind)
    if kind == SCATTER:
        scatter_rows(request, NULL, rows_per_block(view, size, kind))
    else:
        displacements = (
            even_displacements(view.descriptor.shape[0], size) if counts is None
            else cut_rows(view, counts, size, kind))
        scatter_rows(request, displacements.values, 0)
    return request


cdef int scatter_items(OneResult request, items) except -1:
    cdef BufferView* block
    cdef int rank
    for rank in range(request.state.sends):
        block = outgoing(request, rank)
        payload = parse_payload(block, items[rank])
        request.keep(payload)
        follow_device(request, block)
        if rank == request.team.queue.rank:
            check_own_block(request, rank, block, payload)
        elif overlaps_out(request, block, payload):
            raise ValueError(f"scatter: out overlaps the part for rank {rank}")
    return 0


cdef inline int64_t start_of(const int64_t* starts, int64_t rows, int rank) noexcept:
    return rank * rows if starts == NULL else starts[rank]


cdef inline int scatter_rows(OneResult request, const int64_t* starts, int64_t rows) except -1:
    """Cut the source at ``starts``, or if that is NULL into blocks of so many ``rows``."""
    cdef int rank
    if request.source_view.descriptor.fingerprint:  # the receivers could not tell the type from it
        return scatter_items(request, [
            (<Buffer>request.source).cut(
                slice(start_of(starts, rows, rank), start_of(starts, rows, rank + 1))).result()
            for rank in range(request.state.sends)])
    for rank in range(request.state.sends):
        send_rows(request, rank, start_of(starts, rows, rank), start_of(starts, rows, rank + 1))
    return check_own_block(request, request.team.queue.rank, &request.source_view, request.source)


# The gathers and allgathers: the calls in which every rank contributes one payload.

cdef inline int send_source(ArrayExchange request, source) except -1:
    """Send all of the source, which ``source_view`` describes, to every destination."""
    cdef int index
    request.source = source
    for index in range(request.state.sends):
        set_outgoing(request, index, &request.source_view)
    return 0


cdef ListResult gather_payloads(Team team, int kind, int family, x, int root):
    """Return the task of a GATHER or ALLGATHER into a list, within a call of another kind."""
    cdef ListResult request = init_gather(team, family, x, root, None, None)
    request.task.signature.kind = kind
    return request


cdef Collective init_gather(Team team, int kind, x, int root, Neighbors neighbors, out):
    """Return the task of ``gather``, ``allgather`` or ``neighbor_allgather``."""
    if 0 <= root != team.queue.rank:
        out = None
    if out is not None and not isinstance(out, (list, tuple)):
        return gather_into_array(team, kind, x, root, neighbors, out)
    cdef ListResult request = <ListResult>new_exchange(
        list_results, team, kind, root, neighbors, are_host_arrays(out))
    send_source(request, parse_payload(&request.source_view, x))
    if out is not None:
        receive_into_list(request, out, "out")
        if may_overlap(request.targets, [request.source]):
            check_list_overlaps(request)
    return request


cdef int check_list_overlaps(ListResult request) except -1:
    """Refuse items of ``out`` that overlap each other, or ``x`` without being this rank's."""
    own = request.targets[request.team.queue.rank] if request.neighbors is None else None
    cdef list read = []
    if not is_array(request.source):
        send_source(request, view_buffer(
            &request.source_view, apart_from_outs(request, <Buffer>request.source)))
    elif own is None or not is_same_array(own, request.source):
        read.append(("x", to_buffer(request.source)))
    written = [
        (f"out[{index}]", to_buffer(target)) for index, target in enumerate(request.targets)
        if target is not None]
    return require_disjoint(written, read, kind_name(request.task.signature.kind))


@cython.final
cdef class StackResult(ArrayExchange):
    """A gather whose blocks are stacked or concatenated in ``out``.

    Blocks of equal length are received in place. Others are copied there once all have arrived.
    """

    cdef bint stacked
    cdef int64_t share  # the rows that each block is given; negative if none is given any
    cdef object inside  # x, where it overlaps out and must turn out to be this rank's rows
    cdef list pieces  # the first blocks, while it is being finalized

    cdef object finalize(self):
        cdef int index
        self.raise_failure()
        if self.share < 0 or self.pieces is not None or has_new_memory(self):
            pieces = self.pieces = self.pieces or []
            for index in range(len(pieces), self.state.receives):
                pieces.append(self.piece(index))
            try:
                self.assemble(pieces)
            except MismatchError as error:
                error.payload = pieces
                raise
        result, self.pieces = result_of(self.target), None
        return result

    cdef Buffer rows_for(self, int index, int64_t start, int64_t rows):
        return to_buffer(self.target).cut(
            (index, ...) if self.stacked else slice(start, start + rows))

    cdef object piece(self, int index):
        cdef BufferView* block = incoming(self, index)
        if block.peer == NOBODY:
            return None
        if block.owns_data:
            return take_for_host(block, self.destination)
        return self.rows_for(index, index * self.share, self.share).copy().result()

    cdef list lengths(self, list pieces):
        """A missing neighbour keeps its share of ``out`` only if the other blocks fill theirs."""
        cdef list lengths = []
        cdef Buffer array
        for index, piece in enumerate(pieces):
            array = None if self.stacked else as_buffer(piece)
            if incoming(self, index).peer == NOBODY:
                lengths.append(None)
            else:
                lengths.append(len(array.array) if array is not None and array.array.ndim else 1)
        missing = self.share if self.share >= 0 and set(lengths) <= {None, self.share} else 0
        return [missing if rows is None else rows for rows in lengths]

    cdef int assemble(self, list pieces) except -1:
        cdef list lengths = self.lengths(pieces)
        cdef int64_t start = sum(lengths[:self.team.queue.rank])
        cdef int index
        if sum(lengths) != self.target_view.descriptor.shape[0]:
            raise ShapeMismatchError(
                f"{kind_name(self.task.signature.kind)}: {sum(lengths)} rows arrived, but out has "
                f"{self.target_view.descriptor.shape[0]}")
        if self.inside is not None:
            require_own_rows(self, self.inside, start, start + lengths[self.team.queue.rank])
        start = 0
        for index, piece in enumerate(pieces):
            if incoming(self, index).peer != NOBODY:
                call = call_from(self, incoming(self, index))
                if isinstance(piece, (int, float, complex, np.generic)):
                    piece = as_item(piece, to_buffer(self.target), call)
                copy_into(self.rows_for(index, start, lengths[index]), piece, call,
                          "its place in out", True)
            start += lengths[index]
        return 0


cdef FreeList stack_results = new_free_list(StackResult, release_blocks)


cdef object as_item(number, Buffer target, str call):
    """Return a number as an array of the target's dtype, if NumPy would promote it to that."""
    dtype = target.array.dtype
    try:
        if np.result_type(number.dtype if isinstance(number, np.generic) else number,
                          dtype) == dtype:
            return np.asarray(number, dtype)
    except (TypeError, OverflowError):
        pass
    raise TypeMismatchError(
        f"{call}: the data is the {type(number).__name__} {number}, which an out of "
        f"{type_name(target)} cannot hold")


cdef Collective gather_into_array(Team team, int kind, x, int root, Neighbors neighbors, out):
    cdef StackResult request = <StackResult>new_exchange(
        stack_results, team, kind, root, neighbors, type(out) is cnp.ndarray)
    send_source(request, parse_payload(&request.source_view, x))
    cdef BufferView* out_view = &request.target_view
    request.target = target = parse_buffer(out_view, out, "out")
    wait_for_target(request)
    cdef BufferView unpickled
    cdef BufferView* view = &request.source_view if is_array(request.source) else &unpickled
    array = parse_buffer(view, x, None) if view == &unpickled else request.source
    cdef int count = request.state.receives
    cdef int ndim = 0 if array is None else view.descriptor.ndim
    request.stacked = out_view.descriptor.ndim == ndim + 1
    request.finalizes_early = True
    if array is not None:
        require_same_type(kind, view, array, out_view, target)
    if not (is_stack(view, array, out_view, target, count) if request.stacked else (
            ndim and have_same_rows(view, array, out_view, target))):
        raise ValueError(
            f"{kind_name(kind)}: out has shape {np.shape(array_of(target))}, which is neither "
            f"{count} stacked nor any concatenated parts of shape "
            f"{() if array is None else np.shape(array_of(array))}")
    cdef int64_t rows = out_view.descriptor.shape[0]
    cdef int64_t share = 1 if request.stacked else rows // max(1, count)
    cdef int index
    request.share = share if share * count == rows and (
        request.stacked or neighbors is not None or share == view.descriptor.shape[0]) else -1
    if array is not None and views_overlap(view, array, out_view, target):
        check_in_place(request, array)
    for index in range(count if request.share >= 0 else 0):
        receive_rows(request, index, index * share, -1 if request.stacked else (index + 1) * share)
    return request


cdef int check_in_place(StackResult request, x) except -1:
    """Check that ``x`` is this rank's rows; or note it, if only the others' lengths can tell."""
    cdef int64_t start = request.team.queue.rank * request.share
    if request.stacked or request.neighbors is not None:
        return require_own_rows(request, x, start, -1)
    request.inside = x
    if request.share >= 0 and not is_same_rows(x, request.target, start, start + request.share):
        request.share = -1
    return 0


cdef inline bint is_stack(
        const BufferView* view, source, const BufferView* out_view, target, int count) noexcept:
    """Whether the target is ``count`` arrays like the source, which is None for a number."""
    return out_view.descriptor.shape[0] == count and (
        source is None or have_same_rows(view, source, out_view, target, 1))


cdef inline ConcatResult open_rows(Team team, int kind, int root, Neighbors neighbors, x, out):
    """Return a task that sends rows of ``x``, and concatenates those that arrive."""
    cdef ConcatResult request = <ConcatResult>new_exchange(
        concat_results, team, kind, root, neighbors, type(x if out is None else out) is cnp.ndarray)
    request.source = parse_rows(&request.source_view, x, kind)
    sign_rows(request, &request.source_view, request.source)
    return request


cdef inline bint overlaps_target(ConcatResult request) except -1:
    return views_overlap(&request.source_view, request.source, &request.target_view, request.target)


cdef Collective init_gatherv(
        Team team, int kind, x, int root, Neighbors neighbors, recv_counts, out):
    """Return the task of ``gatherv``, ``allgatherv`` or ``neighbor_allgatherv``."""
    if holds_objects(x):
        return gather_object_rows(team, kind, x, root, neighbors, recv_counts, out)
    cdef ConcatResult request = open_rows(team, kind, root, neighbors, x, out)
    send_source(request, request.source)
    request.returns_counts = True
    if not gets_result(request):
        return request
    expect_rows(request, recv_counts, out)
    request.in_place = out is not None and overlaps_target(request)
    if request.in_place and neighbors is not None:
        raise ValueError(f"{kind_name(kind)}: x and out overlap in memory")
    cdef const int64_t* own
    if request.in_place and request.laid_out:
        own = request.displacements.values + team.queue.rank
        require_own_rows(request, request.source, own[0], own[1])
    return request


cdef Collective gather_object_rows(
        Team team, int kind, x, int root, Neighbors neighbors, recv_counts, out):
    cdef BufferView view
    cdef Buffer array = parse_object_rows(&view, x, kind)
    cdef ListResult request = init_gather(team, kind, x, root, neighbors, None)
    sign_rows(request, &view, array)
    if gets_result(request):
        expect_objects(request, array, recv_counts, out)
    return request


# The all-to-alls: the calls in which a rank has a block for every rank, or every neighbour.

cdef int copy_source(ConcatResult request) except -1:
    """Send from a copy where ``out`` is ``x``, or blocks would be overwritten before they left."""
    cdef Buffer source = to_buffer(request.source)
    if source.source is not to_buffer(request.target).source:
        require_same_array(request.task.signature.kind, source, request.target)
    request.source = view_buffer(&request.source_view, source.copy())
    return 0


cdef Collective init_alltoall(Team team, int kind, Neighbors neighbors, parts, out):
    """Return the task of ``alltoall`` or ``neighbor_alltoall``."""
    if type(parts) is not cnp.ndarray and isinstance(parts, (list, tuple)):
        return init_list_exchange(team, kind, neighbors, parts, out)
    if holds_objects(parts):
        return exchange_equal_object_rows(team, kind, neighbors, parts, out)
    cdef ConcatResult request = open_rows(team, kind, -1, neighbors, parts, out)
    cdef int sends = request.state.sends
    cdef int receives = request.state.receives
    cdef int64_t rows = rows_per_block(&request.source_view, sends, kind)
    cdef int64_t incoming_rows = rows
    cdef int index
    if out is not None:
        parse_rows_output(request, out)
        if neighbors is not None:
            incoming_rows = rows_per_block(&request.target_view, receives, kind)
        elif request.target_view.descriptor.shape[0] != rows * sends:
            raise ValueError(
                f"alltoall: x has {rows * sends} rows, but out has "
                f"{request.target_view.descriptor.shape[0]}")
        if overlaps_target(request):
            copy_source(request)
    elif sends:  # otherwise the size of a block is still unknown
        request.target = new_rows(&request.target_view, request.source, rows * receives)
        request.guessed = True
    for index in range(sends):
        send_rows(request, index, index * rows, (index + 1) * rows)
    if neighbors is None:
        request.task.signature.count = rows * sends
        request.block_bytes = outgoing(request, 0).descriptor.nbytes
    request.laid_out = request.target is not None
    for index in range(receives if request.laid_out else 0):
        receive_rows(request, index, index * incoming_rows, (index + 1) * incoming_rows)
    if request.guessed and neighbors is not None:
        zero_missing_blocks(request)
    return request


cdef Collective init_alltoallv(
        Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out):
    """Return the task of ``alltoallv`` or ``neighbor_alltoallv``."""
    if holds_objects(x):
        return exchange_object_rows(team, kind, neighbors, x, counts, recv_counts, out)
    cdef ConcatResult request = open_rows(team, kind, -1, neighbors, x, out)
    cdef Displacements displacements = cut_rows(
        &request.source_view, counts, request.state.sends, kind)
    cdef int index
    request.returns_counts = True
    expect_rows(request, recv_counts, out)
    if out is not None and overlaps_target(request):
        copy_source(request)
    for index in range(request.state.sends):
        send_rows(request, index, displacements.values[index], displacements.values[index + 1])
    return request


# Rows of an array of objects, which travel as a list of pickles

cdef ListResult exchange_object_rows(
        Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out):
    cdef BufferView view
    cdef Buffer array = parse_object_rows(&view, x, kind)
    cdef int sends = team.queue.size if neighbors is None else neighbors.outdegree
    cdef Displacements displacements = cut_rows(&view, counts, sends, kind)
    cdef int index
    items = [
        x[displacements.values[index]:displacements.values[index + 1]] for index in range(sends)]
    cdef ListResult request = init_list_exchange(team, kind, neighbors, items, None)
    sign_rows(request, &view, array)
    expect_objects(request, array, recv_counts, out)
    return request


cdef ListResult exchange_equal_object_rows(Team team, int kind, Neighbors neighbors, x, out):
    cdef int sends = team.queue.size if neighbors is None else neighbors.outdegree
    cdef BufferView view
    parse_object_rows(&view, x, kind)
    rows = rows_per_block(&view, sends, kind)
    cdef ListResult request = exchange_object_rows(
        team, kind, neighbors, x, [rows] * sends, None, out)
    if neighbors is None:
        request.task.signature.count = len(x)
    join, blank = request.convert, np.empty_like(x[:rows])
    request.convert = lambda items: join([blank if item is None else item for item in items])[0]
    return request


# Lists of payloads or of views

cdef inline object parse_view(BufferView* block, view, int kind):
    owner = parse_buffer(block, view, None)
    if view is None:
        describe_bytes(block, NULL, 0)
    elif owner is None:
        raise TypeError(
            f"{kind_name(kind)}: a view must be an array or None, not a {type(view).__name__}")
    return owner


cdef ListResult init_list_exchange(Team team, int kind, Neighbors neighbors, items, out):
    """Return the task of an all-to-all of a list: of views for the ``w`` calls, else payloads."""
    cdef ListResult request = <ListResult>new_exchange(
        list_results, team, kind, -1, neighbors, are_host_arrays(out))
    cdef bint are_views = kind == ALLTOALLW or kind == NEIGHBOR_ALLTOALLW
    cdef str send_name = "send_views" if are_views else "parts"
    cdef str receive_name = "recv_views" if are_views else "out"
    cdef BufferView* block
    cdef int index
    require_item_count(items, request.state.sends, kind, send_name)
    cdef list sources = list(items)
    request.source, request.none_is_empty = sources, are_views
    if out is not None or are_views:
        receive_into_list(request, out, receive_name)
    for index in range(request.state.sends):
        block = outgoing(request, index)
        sources[index] = (
            parse_view(block, sources[index], kind) if are_views
            else parse_payload(block, sources[index]))
        follow_device(request, block)
    if request.targets is not None and may_overlap(request.targets, sources):
        check_overlaps(request, sources, send_name, receive_name)
    return request


cdef int check_overlaps(
        ListResult request, list sources, str send_name, str receive_name) except -1:
    """Send a copy of each source that is also a target, and refuse any other overlap."""
    cdef list written = []
    cdef list read = []
    cdef dict by_address = {}
    cdef Buffer source, target
    cdef int index
    for index in range(request.state.receives):
        target = to_buffer(request.targets[index])
        if target is not None and target.view.descriptor.nbytes:
            written.append((f"{receive_name}[{index}]", target))
            by_address[<size_t>callers_memory(target).data] = target
    for index in range(request.state.sends):
        source = to_buffer(sources[index])
        if source is None:
            continue
        if source.array is None:
            source = apart_from_outs(request, source)
        else:
            target = by_address.get(<size_t>callers_memory(source).data)
            if target is not None and is_same_array(target, source):
                source = source.copy()
            else:
                read.append((f"{send_name}[{index}]", source))
        sources[index] = view_buffer(outgoing(request, index), source)
    return require_disjoint(written, read, kind_name(request.task.signature.kind))
