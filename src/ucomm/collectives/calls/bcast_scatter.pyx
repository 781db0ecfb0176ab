"""The broadcast and the scatters: the calls in which only the root has data."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.collectives.base.displacements cimport Displacements, even_displacements
from ucomm.collectives.base.signature cimport SCATTER, SCATTERV, kind_name
from ucomm.collectives.calls.array_args cimport (
    cut_rows, holds_objects, is_array, parse_object_rows, parse_payload, parse_rows, parse_target,
    require_item_count, rows_per_block, to_buffer)
from ucomm.collectives.calls.peers cimport open_bcast, open_exchange
from ucomm.collectives.calls.results cimport Single, new_single, send_rows, wait_for_device
from ucomm.collectives.calls.sized_bcast cimport sized_bcast
from ucomm.collectives.tasks.request cimport (
    Collective, copy_view, follow_device, incoming, outgoing, set_outgoing)
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, parts_overlap, same_memory
from ucomm.core.buffers.serialize cimport as_target, gate_of
from ucomm.core.datatype.view cimport Part

cnp.import_array()


cdef inline int receive_into(Single request, out) except -1:
    """Have the one incoming block fill ``out``, unless that is None."""
    if out is None:
        return 0
    request.out, request.settles_early = out, True
    request.target = parse_target(&request.target_view, out, "out")
    if request.target is None:
        return wait_for_device(request, gate_of(out))
    copy_view(incoming(request, 0), &request.target_view)
    return 0


cdef inline bint overlaps_out(Single request, const Part* view, owner) except -1:
    return request.target is not None and is_array(owner) and parts_overlap(
        view, owner, &request.target_view, request.target)


cdef inline int check_own_block(Single request, int index, const Part* view, owner) except -1:
    """On the root, allow ``out`` to overlap the data only if it is exactly the root's own block."""
    return require_own_block(request, index, owner) if overlaps_out(request, view, owner) else 0


cdef int require_own_block(Single request, int index, owner) except -1:
    if not same_memory(outgoing(request, index), to_buffer(owner), to_buffer(request.target)):
        raise ValueError(
            f"{kind_name(request.task.signature.kind)}: out overlaps the data without being this "
            "rank's part of it")
    return 0


cdef Collective init_bcast(Team team, x, int root, out):
    """Return the task of ``bcast``."""
    cdef Single request = new_single()
    cdef bint is_root = team.queue.rank == root
    cdef bint in_place = is_root and out is x and out is not None
    open_bcast(request, team, root, not in_place)
    if in_place:
        if not (type(out) is cnp.ndarray and cnp.PyArray_ISCARRAY(out) and not holds_objects(out)):
            as_target(out, "out")  # what the other ranks would refuse, the root refuses too
        request.out = out
    else:
        receive_into(request, out)
    if is_root:
        request.source = parse_payload(&request.source_view, x)
        set_outgoing(request, 0, &request.source_view)
        check_own_block(request, 0, &request.source_view, request.source)
    return sized_bcast(request)


cdef Collective init_scatter(Team team, parts, int root, out):
    """Return the task of ``scatter``."""
    cdef Single request = new_single()
    cdef int size = team.queue.size
    open_exchange(request, team, SCATTER, root, None)
    receive_into(request, out)
    if team.queue.rank != root:
        return request
    if isinstance(parts, (list, tuple)):
        require_item_count(parts, size, SCATTER, "parts")
        scatter_items(request, parts)
    else:
        parse_source(request, parts, SCATTER)
        rows_per_block(&request.source_view, size, SCATTER)
        scatter_rows(request, even_displacements(request.source_view.descriptor.shape[0], size))
    return request


cdef Collective init_scatterv(Team team, x, counts, int root, out):
    """Return the task of ``scatterv``."""
    cdef Single request = new_single()
    cdef const Part* view = &request.source_view
    cdef int size = team.queue.size
    open_exchange(request, team, SCATTERV, root, None)
    receive_into(request, out)
    if team.queue.rank == root:
        parse_source(request, x, SCATTERV)
        scatter_rows(
            request, even_displacements(view.descriptor.shape[0], size) if counts is None
            else cut_rows(view, counts, size, SCATTERV))
    return request


cdef inline int parse_source(Single request, x, int kind) except -1:
    if holds_objects(x):
        request.source = parse_object_rows(&request.source_view, x, kind)
    else:
        request.source = parse_rows(&request.source_view, x, kind)
    return 0


cdef int scatter_items(Single request, items) except -1:
    cdef Part* block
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


cdef int scatter_rows(Single request, Displacements displacements) except -1:
    cdef const int64_t* starts = displacements.values
    cdef int rank
    if request.source_view.descriptor.fingerprint:  # the receivers could not tell the type from it
        return scatter_items(request, [
            (<Buffer>request.source).cut(slice(starts[rank], starts[rank + 1])).result()
            for rank in range(request.state.sends)])
    for rank in range(request.state.sends):
        send_rows(request, rank, starts[rank], starts[rank + 1])
    return check_own_block(request, request.team.queue.rank, &request.source_view, request.source)
