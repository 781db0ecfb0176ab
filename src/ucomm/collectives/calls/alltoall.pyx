"""The all-to-alls: the calls in which a rank has a block for every rank, or every neighbour."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.collectives.base.displacements cimport Displacements
from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.calls.array_args cimport (
    are_host_arrays, cut_rows, holds_objects, is_same_array, may_overlap, new_rows,
    parse_object_rows, parse_payload, parse_rows, require_item_count, rows_per_block, to_buffer,
    view_buffer)
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange
from ucomm.collectives.calls.results cimport (
    ConcatResult, ListResult, apart_from_outs, expect_objects, expect_rows, new_concat_result,
    new_list_result, parse_rows_output, receive_into_list, receive_rows, send_rows, sign_rows,
    zero_block)
from ucomm.collectives.tasks.request cimport Collective, follow_device, incoming, outgoing
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport (
    Buffer, callers_memory, parse_buffer, require_disjoint, views_overlap)
from ucomm.core.datatype.view cimport BufferView, describe_bytes
from ucomm.core.sys cimport always_inline  # no-cython-lint

import numpy as np

cnp.import_array()


# Rows of one array

cdef inline ConcatResult open_rows(Team team, int kind, Neighbors neighbors, x, out):
    cdef ConcatResult request = new_concat_result()
    request.fills_host_array = type(x if out is None else out) is cnp.ndarray
    open_exchange(request, team, kind, -1, neighbors)
    request.source = parse_rows(&request.source_view, x, kind)
    sign_rows(request, &request.source_view, request.source)
    return request


cdef inline bint overlaps_target(ConcatResult request) except -1:
    return views_overlap(&request.source_view, request.source, &request.target_view, request.target)


cdef int copy_source(ConcatResult request) except -1:
    """Send from a copy where ``out`` is ``x``, or blocks would be overwritten before they left."""
    cdef Buffer source = to_buffer(request.source)
    if source.source is not to_buffer(request.target).source and not is_same_array(
            source, request.target):
        raise ValueError(
            f"{kind_name(request.task.signature.kind)}: x and out overlap in memory without "
            "being the same array")
    request.source = view_buffer(&request.source_view, source.copy())
    return 0


cdef Collective init_alltoall(Team team, int kind, Neighbors neighbors, parts, out):
    """Return the task of ``alltoall`` or ``neighbor_alltoall``."""
    if type(parts) is not cnp.ndarray and isinstance(parts, (list, tuple)):
        return exchange_items(team, kind, neighbors, parts, out, False)
    if holds_objects(parts):
        return exchange_equal_object_rows(team, kind, neighbors, parts, out)
    cdef ConcatResult request = open_rows(team, kind, neighbors, parts, out)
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
        if out is None and incoming(request, index).peer == NOBODY:
            zero_block(request, index)
    return request


cdef Collective init_alltoallv(
        Team team, int kind, Neighbors neighbors, x, counts, recv_counts, out):
    """Return the task of ``alltoallv`` or ``neighbor_alltoallv``."""
    if holds_objects(x):
        return exchange_object_rows(team, kind, neighbors, x, counts, recv_counts, out)
    cdef ConcatResult request = open_rows(team, kind, neighbors, x, out)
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
    cdef ListResult request = exchange_items(team, kind, neighbors, items, None, False)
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

cdef Collective init_alltoallw(Team team, int kind, Neighbors neighbors, send_views, recv_views):
    """Return the task of ``alltoallw`` or ``neighbor_alltoallw``."""
    return exchange_items(team, kind, neighbors, send_views, recv_views, True)


cdef inline object parse_view(BufferView* block, view, int kind):
    owner = parse_buffer(block, view, None)
    if view is None:
        describe_bytes(block, NULL, 0)
    elif owner is None:
        raise TypeError(
            f"{kind_name(kind)}: a view must be an array or None, not a {type(view).__name__}")
    return owner


cdef ListResult exchange_items(
        Team team, int kind, Neighbors neighbors, items, out, bint are_views):
    cdef ListResult request = new_list_result()
    cdef str send_name = "send_views" if are_views else "parts"
    cdef str receive_name = "recv_views" if are_views else "out"
    cdef BufferView* block
    cdef int index
    request.fills_host_array = are_host_arrays(out)
    open_exchange(request, team, kind, -1, neighbors)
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
