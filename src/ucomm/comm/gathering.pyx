"""The calls in which every rank contributes one payload: the gathers and allgathers."""

from libc.stdint cimport int64_t

from ucomm.collectives.collective cimport Collective, Exchange, incoming
from ucomm.collectives.signature cimport GATHER, kind_name
from ucomm.collectives.team cimport Team
from ucomm.comm.pattern cimport Neighbors, open_pattern
from ucomm.comm.results cimport (
    Listing, Rows, aim_at_rows, aim_list, expect_rows, offer, require_rows, sign_rows)
from ucomm.core.buffer cimport (
    Buffer, as_buffer, as_output, overlap, require_disjoint, same_memory, same_shape, same_type,
    type_name)
from ucomm.core.part cimport Part
from ucomm.core.payload cimport as_payload

import numpy as np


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


cdef int require_own_part_or_apart(Exchange request) except -1:
    """``x`` may be exactly the rows of ``out`` that it is gathered into."""
    if request.source.array is None or not overlap(request.source, request.target):
        return 0
    if request.pattern is None and same_memory(
            incoming(request, request.team.queue.rank), request.target, request.source):
        return 0
    raise ValueError(
        f"{kind_name(request.task.signature.kind)}: x overlaps out without being this rank's part")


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
        written = [
            (f"out[{index}]", target) for index, target in enumerate(request.targets)
            if target is not None]
        target = request.targets[team.queue.rank] if neighbors is None else None
        in_place = request.source.array is None or (
            target is not None and same_memory(&target.part, target, request.source))
        require_disjoint(written, [] if in_place else [("x", request.source)], kind_name(kind))
    return request


cdef Collective gathering_into_array(
        Team team, int kind, int family, x, int root, Neighbors neighbors, out):
    """The parts are stacked or concatenated. They land in place if they are equally long."""
    cdef Rows request = Rows.__new__(Rows)
    open_pattern(request, team, kind, family, root, neighbors)
    contribute(request, as_payload(x))
    cdef Buffer target = as_output(out, "out")
    cdef Buffer array = request.source if request.source.array is not None else as_buffer(x)
    cdef int count = request.state.receives
    cdef int ndim = 0 if array is None else array.array.ndim
    request.target = target
    request.stacked = target.array.ndim == ndim + 1
    request.laid_out = request.may_reassemble = request.settles_early = True
    if array is not None and not same_type(array, target):
        raise TypeError(
            f"{kind_name(kind)}: x has dtype {type_name(array)}, but out has {type_name(target)}")
    if not (is_stack(target, array, count) if request.stacked else (
            ndim and same_shape(array, target, 1))):
        raise ValueError(
            f"{kind_name(kind)}: out has shape {np.shape(target.array)}, which is neither "
            f"{count} stacked nor any concatenated parts of shape {np.shape(x)}")
    cdef int64_t rows = target.array.shape[0] // max(1, count)
    cdef int index
    for index in range(count):
        aim_at_rows(request, index, index * rows, -1 if request.stacked else (index + 1) * rows)
    if request.stacked or rows * count == target.array.shape[0] and rows == array.array.shape[0]:
        require_own_part_or_apart(request)
    elif request.source.array is not None and overlap(request.source, target):
        contribute(request, request.source.copy())  # where its rows lie is not known yet
    return request


cdef inline bint is_stack(Buffer target, Buffer array, int count) noexcept:
    cdef int axis
    for axis in range(target.array.ndim - 1):
        if target.array.shape[axis + 1] != array.array.shape[axis]:
            return False
    return target.array.shape[0] == count


cdef Collective row_gathering(
        Team team, int kind, int family, x, int root, Neighbors neighbors, recv_counts, out):
    cdef Rows request = Rows.__new__(Rows)
    cdef Part* own
    open_pattern(request, team, kind, family, root, neighbors)
    contribute(request, require_rows(x, kind_name(kind)))
    sign_rows(request, request.source)
    request.returns_counts = True
    if family == GATHER and team.queue.rank != root:
        return request
    expect_rows(request, recv_counts, out)
    if request.laid_out and neighbors is None:
        own = incoming(request, team.queue.rank)
        if own.descriptor.shape[0] != request.source.array.shape[0]:
            raise ValueError(
                f"{kind_name(kind)}: recv_counts gives this rank {own.descriptor.shape[0]} rows, "
                f"but x has {request.source.array.shape[0]}")
    if request.laid_out and out is not None:
        require_own_part_or_apart(request)
    return request
