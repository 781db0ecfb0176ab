"""The gathers and allgathers: the calls in which every rank contributes one payload."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.calls.array_args cimport (
    are_host_arrays, have_same_rows, holds_objects, is_array, is_same_array, is_same_rows,
    may_overlap, parse_object_rows, parse_payload, parse_rows, require_same_type, to_buffer,
    view_buffer)
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange
from ucomm.collectives.calls.results cimport (
    ArrayExchange, ConcatResult, ListResult, apart_from_outs, call_from, expect_objects,
    expect_rows, new_concat_result, new_list_result, receive_into_list, receive_rows,
    require_own_rows, sign_rows, wait_for_target)
from ucomm.collectives.tasks.request cimport Collective, incoming, release_blocks, set_outgoing
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, array_of, as_buffer, parse_buffer, require_disjoint, result_of, type_name,
    views_overlap)
from ucomm.core.buffers.serialize cimport copy_into, take_for_host
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint

import numpy as np

from ucomm.errors import MismatchError, ShapeMismatchError, TypeMismatchError

cnp.import_array()


cdef inline int send_source(ArrayExchange request, source) except -1:
    """Send all of the source, which ``source_view`` describes, to every destination."""
    cdef int index
    request.source = source
    for index in range(request.state.sends):
        set_outgoing(request, index, &request.source_view)
    return 0


cdef inline bint gets_result(Team team, int root) noexcept:
    return root < 0 or root == team.queue.rank


cdef ListResult gather_payloads(Team team, int kind, int family, x, int root):
    """Return the task of a GATHER or ALLGATHER into a list, within a call of another kind."""
    cdef ListResult request = init_gather(team, family, x, root, None, None)
    request.task.signature.kind = kind
    return request


cdef Collective init_gather(Team team, int kind, x, int root, Neighbors neighbors, out):
    """Return the task of ``gather``, ``allgather`` or ``neighbor_allgather``."""
    if not gets_result(team, root):
        out = None
    if out is not None and not isinstance(out, (list, tuple)):
        return gather_into_array(team, kind, x, root, neighbors, out)
    cdef ListResult request = new_list_result()
    request.fills_host_array = are_host_arrays(out)
    open_exchange(request, team, kind, root, neighbors)
    send_source(request, parse_payload(&request.source_view, x))
    if out is not None:
        receive_into_list(request, out, "out")
        if may_overlap(request.targets, [request.source]):
            check_overlaps(request)
    return request


cdef int check_overlaps(ListResult request) except -1:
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
        cdef bint in_place = self.share >= 0 and self.pieces is None
        cdef int index
        self.raise_failure()
        for index in range(self.state.receives):
            in_place &= not incoming(self, index).owns_data
        if not in_place:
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
    cdef StackResult request = <StackResult>take_from(stack_results)
    request.fills_host_array = type(out) is cnp.ndarray
    open_exchange(request, team, kind, root, neighbors)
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


cdef Collective init_gatherv(
        Team team, int kind, x, int root, Neighbors neighbors, recv_counts, out):
    """Return the task of ``gatherv``, ``allgatherv`` or ``neighbor_allgatherv``."""
    if holds_objects(x):
        return gather_object_rows(team, kind, x, root, neighbors, recv_counts, out)
    cdef ConcatResult request = new_concat_result()
    request.fills_host_array = type(x if out is None else out) is cnp.ndarray
    open_exchange(request, team, kind, root, neighbors)
    send_source(request, parse_rows(&request.source_view, x, kind))
    sign_rows(request, &request.source_view, request.source)
    request.returns_counts = True
    if not gets_result(team, root):
        return request
    expect_rows(request, recv_counts, out)
    request.in_place = out is not None and views_overlap(
        &request.source_view, request.source, &request.target_view, request.target)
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
    if gets_result(team, root):
        expect_objects(request, array, recv_counts, out)
    return request
