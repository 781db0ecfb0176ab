"""The calls in which every rank contributes one payload: the gathers and allgathers."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport GATHER, kind_name
from ucomm.collectives.calls.peers cimport Neighbors, open_pattern
from ucomm.collectives.calls.results cimport (
    Listing, Rows, aim_at_rows, aim_list, apart_from_outs, call_from, expect_objects, expect_rows,
    guard, holds_objects, object_rows, offer, require_own_rows, require_rows, sign_rows)
from ucomm.collectives.tasks.request cimport Collective, Exchange, incoming
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, as_output, overlap, require_disjoint, same_memory, same_shape, same_type,
    type_name)
from ucomm.core.buffers.serialize cimport as_payload, copy_into, take_for_host
from ucomm.core.datatype.view cimport Part

import numpy as np

from ucomm.errors import MismatchError, ShapeMismatchError, TypeMismatchError


cdef inline int contribute(Exchange request, Buffer payload) except -1:
    cdef int index
    request.source = payload
    for index in range(request.state.sends):
        offer(request, index, payload)
    return 0


cdef Listing gather_payloads(Team team, int kind, int family, x, int root):
    cdef Listing request = Listing.__new__(Listing)
    open_pattern(request, team, kind, family, root, None)
    contribute(request, as_payload(x))
    return request


cdef Collective gathering(Team team, int kind, int family, x, int root, Neighbors neighbors, out):
    if family == GATHER and team.queue.rank != root:
        out = None
    if out is not None and not isinstance(out, (list, tuple)):
        return gathering_into_array(team, kind, family, x, root, neighbors, out)
    cdef Listing request = Listing.__new__(Listing)
    cdef Buffer target
    open_pattern(request, team, kind, family, root, neighbors)
    contribute(request, as_payload(x))
    if out is not None:
        aim_list(request, out, "out")
        if request.source.array is None:
            contribute(request, apart_from_outs(request, request.source))
        written = [
            (f"out[{index}]", target) for index, target in enumerate(request.targets)
            if target is not None]
        target = request.targets[team.queue.rank] if neighbors is None else None
        in_place = request.source.array is None or (
            target is not None and same_memory(&target.part, target, request.source))
        require_disjoint(written, [] if in_place else [("x", request.source)], kind_name(kind))
    return request


@cython.final
cdef class Gathered(Exchange):
    """The parts, stacked or concatenated in ``out``. They land in place if equally long."""

    cdef bint stacked
    cdef int64_t share  # the rows that each part is aimed at; negative if none is aimed
    cdef Buffer inside  # x, where it overlaps out and must turn out to be this rank's rows
    cdef list pieces  # the first parts, while it is being settled

    cdef object settle(self):
        cdef bint landed = self.share >= 0 and self.pieces is None
        cdef int index
        self.raise_failure()
        for index in range(self.state.receives):
            landed &= not incoming(self, index).owns_data
        if not landed:
            pieces = self.pieces = self.pieces or []
            for index in range(len(pieces), self.state.receives):
                pieces.append(self.piece(index))
            try:
                self.assemble(pieces)
            except MismatchError as error:
                error.payload = pieces
                raise
        result, self.pieces = self.target.result(), None
        return result

    cdef object place(self, int index, int64_t start, int64_t rows):
        return (index, ...) if self.stacked else slice(start, start + rows)

    cdef object piece(self, int index):
        cdef Part* part = incoming(self, index)
        if part.peer == NOBODY:
            return None
        if part.owns_data:
            return take_for_host(part, self.destination)
        return self.target.cut(self.place(index, index * self.share, self.share)).copy().result()

    cdef list lengths(self, list pieces):
        """A missing neighbour keeps its share of ``out`` only if the other parts fill theirs."""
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
        if sum(lengths) != self.target.array.shape[0]:
            raise ShapeMismatchError(
                f"{kind_name(self.task.signature.kind)}: {sum(lengths)} rows arrived, but out has "
                f"{self.target.array.shape[0]}")
        if self.inside is not None:
            require_own_rows(self, self.inside, start, start + lengths[self.team.queue.rank])
        start = 0
        for index, piece in enumerate(pieces):
            if incoming(self, index).peer != NOBODY:
                call = call_from(self, incoming(self, index))
                if isinstance(piece, (int, float, complex, np.generic)):
                    piece = as_item(piece, self.target, call)
                copy_into(self.target.cut(self.place(index, start, lengths[index])), piece, call,
                          "its place in out", True)
            start += lengths[index]
        return 0


cdef object as_item(number, Buffer target, str call):
    """A gathered number as an array of the target's dtype, if NumPy would promote it to that."""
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


cdef Collective gathering_into_array(
        Team team, int kind, int family, x, int root, Neighbors neighbors, out):
    cdef Gathered request = Gathered.__new__(Gathered)
    open_pattern(request, team, kind, family, root, neighbors)
    contribute(request, as_payload(x))
    cdef Buffer target = as_output(out, "out")
    cdef Buffer array = request.source if request.source.array is not None else as_buffer(x)
    cdef int count = request.state.receives
    cdef int ndim = 0 if array is None else array.array.ndim
    request.target = target
    guard(request, target)
    request.stacked = target.array.ndim == ndim + 1
    request.settles_early = True
    if array is not None and not same_type(array, target):
        raise TypeError(
            f"{kind_name(kind)}: x has dtype {type_name(array)}, but out has {type_name(target)}")
    if not (is_stack(target, array, count) if request.stacked else (
            ndim and same_shape(array, target, 1))):
        raise ValueError(
            f"{kind_name(kind)}: out has shape {np.shape(target.array)}, which is neither {count} "
            "stacked nor any concatenated parts of shape "
            f"{() if array is None else np.shape(array.array)}")
    cdef int64_t share = target.array.shape[0] // max(1, count)
    cdef int index
    request.share = share if share * count == target.array.shape[0] and (
        request.stacked or neighbors is not None or share == array.array.shape[0]) else -1
    if array is not None and overlap(array, target):
        check_in_place(request, array)
    for index in range(count if request.share >= 0 else 0):
        aim_at_rows(request, index, index * share, -1 if request.stacked else (index + 1) * share)
    return request


cdef int check_in_place(Gathered request, Buffer x) except -1:
    """Among concatenated parts, this rank's place may show only when the others have arrived."""
    cdef int64_t start = request.team.queue.rank * request.share
    cdef Part rows
    if request.stacked or request.pattern is not None:
        return require_own_rows(request, x, start, -1)
    request.inside = x
    if request.share >= 0:
        request.target.describe_rows(&rows, start, start + request.share)
        if not same_memory(&rows, request.target, x):
            request.share = -1
    return 0


cdef inline bint is_stack(Buffer target, Buffer array, int count) noexcept:
    cdef int axis
    for axis in range(target.array.ndim - 1):
        if target.array.shape[axis + 1] != array.array.shape[axis]:
            return False
    return target.array.shape[0] == count


cdef Collective row_gathering(
        Team team, int kind, int family, x, int root, Neighbors neighbors, recv_counts, out):
    if holds_objects(x):
        return object_gathering(team, kind, family, x, root, neighbors, recv_counts, out)
    cdef Rows request = Rows.__new__(Rows)
    cdef int rank = team.queue.rank
    open_pattern(request, team, kind, family, root, neighbors)
    contribute(request, require_rows(x, kind_name(kind)))
    sign_rows(request, request.source)
    request.returns_counts = True
    if family == GATHER and rank != root:
        return request
    expect_rows(request, recv_counts, out)
    request.in_place = out is not None and overlap(request.source, request.target)
    if request.in_place and neighbors is not None:
        raise ValueError(f"{kind_name(kind)}: x and out overlap in memory")
    if request.in_place and request.laid_out:
        require_own_rows(request, request.source, request.cuts[rank], request.cuts[rank + 1])
    return request


cdef Collective object_gathering(
        Team team, int kind, int family, x, int root, Neighbors neighbors, recv_counts, out):
    cdef Buffer array = object_rows(x, kind_name(kind))
    cdef Listing request = gathering(team, kind, family, x, root, neighbors, None)
    sign_rows(request, array)
    if family != GATHER or team.queue.rank == root:
        expect_objects(request, array, recv_counts, out)
    return request
