"""The calls in which every rank has a part for each other rank, or for each neighbour."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport counts_argument
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport ALLTOALL, NEIGHBOR_ALLTOALL, kind_name
from ucomm.collectives.calls.peers cimport Neighbors, open_pattern
from ucomm.collectives.calls.results cimport (
    Listing, Rows, aim_at_rows, aim_list, apart_from_outs, clear, expect_objects, expect_rows,
    holds_objects, object_rows, offer, offer_rows, require_part_count, require_rows, require_total,
    rows_output, rows_per_part, sign_rows)
from ucomm.collectives.tasks.request cimport Collective, Exchange, incoming
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, as_buffer, callers_memory, find_bounds, overlap, require_disjoint, same_memory)
from ucomm.core.buffers.serialize cimport as_payload
from ucomm.core.datatype.view cimport describe_bytes

import numpy as np

cnp.import_array()


cdef inline int open_exchange(Exchange request, Team team, int kind, Neighbors neighbors) except -1:
    return open_pattern(
        request, team, kind, ALLTOALL if neighbors is None else NEIGHBOR_ALLTOALL, -1, neighbors)


cdef int set_source_apart(Exchange request) except -1:
    """In place, parts would be overwritten before they are sent, so they go from a copy."""
    if request.target is not None and overlap(request.source, request.target):
        if request.source.source is not request.target.source and not same_memory(
                &request.source.part, request.source, request.target):
            raise ValueError(
                f"{kind_name(request.task.signature.kind)}: x and out overlap in memory without "
                "being the same array")
        request.source = request.source.copy()
    return 0


cdef Collective exchanging(Team team, int kind, Neighbors neighbors, parts, out):
    if type(parts) is not cnp.ndarray and isinstance(parts, (list, tuple)):
        return item_exchanging(team, kind, neighbors, parts, out, False)
    if holds_objects(parts):
        return even_object_exchanging(team, kind, neighbors, parts, out)
    cdef Rows request = Rows.__new__(Rows)
    open_exchange(request, team, kind, neighbors)
    cdef int sends = request.state.sends
    cdef int receives = request.state.receives
    request.source = require_rows(parts, kind_name(kind))
    sign_rows(request, request.source)
    cdef int64_t rows = rows_per_part(request.source, sends, kind_name(kind))
    cdef int64_t incoming_rows = rows
    cdef int index
    if neighbors is None:
        request.task.signature.count = rows * sends
        request.part_bytes = request.source.part.descriptor.nbytes // sends
    if out is not None:
        request.target = rows_output(request, out)
        if neighbors is not None:
            incoming_rows = rows_per_part(request.target, receives, kind_name(kind))
        elif request.target.array.shape[0] != rows * sends:
            raise ValueError(
                f"alltoall: x has {rows * sends} rows, but out has {request.target.array.shape[0]}")
        set_source_apart(request)
    elif sends:  # otherwise the size of a part is still unknown
        request.target = request.source.new_rows(rows * receives)
        request.guessed = True
    for index in range(sends):
        offer_rows(request, index, index * rows, (index + 1) * rows)
    request.laid_out = request.target is not None
    for index in range(receives if request.laid_out else 0):
        aim_at_rows(request, index, index * incoming_rows, (index + 1) * incoming_rows)
        if out is None and incoming(request, index).peer == NOBODY:
            clear(request, index)
    return request


cdef Collective row_exchanging(
        Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out):
    if holds_objects(x):
        return object_exchanging(team, kind, neighbors, x, counts, recv_counts, out)
    cdef Rows request = Rows.__new__(Rows)
    cdef str call = kind_name(kind)
    open_exchange(request, team, kind, neighbors)
    request.source = require_rows(x, call)
    sign_rows(request, request.source)
    request.returns_counts = True
    cdef cnp.ndarray cuts = counts_argument(counts, request.state.sends, call, "counts")
    cdef int64_t* bounds = <int64_t*>cuts.data
    cdef int index
    require_total(bounds[request.state.sends], request.source, call)
    expect_rows(request, recv_counts, out)
    if out is not None:
        set_source_apart(request)
    for index in range(request.state.sends):
        offer_rows(request, index, bounds[index], bounds[index + 1])
    return request


cdef Listing object_exchanging(
        Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out):
    cdef str call = kind_name(kind)
    cdef Buffer array = object_rows(x, call)
    cdef int sends = team.queue.size if neighbors is None else neighbors.outdegree
    cuts = counts_argument(counts, sends, call, "counts")
    require_total(cuts[sends], array, call)
    parts = [x[cuts[index]:cuts[index + 1]] for index in range(sends)]
    cdef Listing request = item_exchanging(team, kind, neighbors, parts, None, False)
    sign_rows(request, array)
    expect_objects(request, array, recv_counts, out)
    return request


cdef Listing even_object_exchanging(Team team, int kind, Neighbors neighbors, x, out):
    cdef int sends = team.queue.size if neighbors is None else neighbors.outdegree
    rows = rows_per_part(object_rows(x, kind_name(kind)), sends, kind_name(kind))
    cdef Listing request = object_exchanging(team, kind, neighbors, x, [rows] * sends, None, out)
    if neighbors is None:
        request.task.signature.count = len(x)
    join, blank = request.convert, np.empty_like(x[:rows])
    request.convert = lambda parts: join([blank if part is None else part for part in parts])[0]
    return request


cdef Buffer as_view(view, str call):
    cdef Buffer buffer = as_buffer(view)
    if buffer is None and view is not None:
        raise TypeError(f"{call}: a view must be an array or None, not a {type(view).__name__}")
    if buffer is None:
        buffer = Buffer.__new__(Buffer)
        describe_bytes(&buffer.part, NULL, 0)
    return buffer


cdef bint offer_if_apart(Listing request, views, str call) except -1:
    """The usual case: NumPy arrays, the targets one after another, and no source among them."""
    cdef char* first = NULL
    cdef char* last = NULL
    cdef char* low
    cdef char* high
    cdef Buffer target
    cdef int index
    for target in request.targets:
        if target is not None and target.part.descriptor.nbytes:
            find_bounds(callers_memory(target), &low, &high)
            if low < last:
                return False
            first, last = low if first == NULL else first, high
    for view in views:
        if type(view) is not cnp.ndarray:
            return False
        find_bounds(<cnp.ndarray>view, &low, &high)
        if low < last and first < high:
            return False
    for index in range(request.state.sends):
        payload = as_view(views[index], call)
        request.keep(payload)
        offer(request, index, payload)
    return True


cdef Collective item_exchanging(
        Team team, int kind, Neighbors neighbors, parts, out, bint of_views):
    cdef Listing request = Listing.__new__(Listing)
    cdef str call = kind_name(kind)
    cdef str send_name = "send_views" if of_views else "parts"
    cdef str receive_name = "recv_views" if of_views else "out"
    cdef Buffer payload, target
    cdef list written = []
    cdef list read = []
    cdef dict by_address = {}
    cdef int index
    open_exchange(request, team, kind, neighbors)
    require_part_count(parts, request.state.sends, call, send_name)
    request.none_is_empty = of_views
    if out is not None or of_views:
        aim_list(request, out, receive_name)
        if of_views and offer_if_apart(request, parts, call):
            return request
        for index, target in enumerate(request.targets):
            if target is not None and target.part.descriptor.nbytes:
                written.append((f"{receive_name}[{index}]", target))
                by_address[<size_t>callers_memory(target).data] = target
    for index in range(request.state.sends):
        payload = as_view(parts[index], call) if of_views else as_payload(parts[index])
        if payload.array is not None and written:
            target = by_address.get(<size_t>callers_memory(payload).data)
            if target is not None and same_memory(&target.part, target, payload):
                payload = payload.copy()  # in place
            else:
                read.append((f"{send_name}[{index}]", payload))
        elif written:
            payload = apart_from_outs(request, payload)
        request.keep(payload)
        offer(request, index, payload)
    require_disjoint(written, read, call)
    return request


cdef Collective view_exchanging(Team team, int kind, Neighbors neighbors, send_views, recv_views):
    return item_exchanging(team, kind, neighbors, send_views, recv_views, True)
