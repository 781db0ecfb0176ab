"""The broadcast and the scatters: the calls in which only the root has data."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.displacements cimport Displacements, even_displacements
from ucomm.collectives.base.signature cimport BCAST, SCATTER, SCATTERV, kind_name
from ucomm.collectives.calls.array_args cimport (
    cut_rows, holds_objects, is_array, parse_object_rows, parse_payload, parse_rows, parse_target,
    require_item_count, rows_per_block, to_buffer)
from ucomm.collectives.calls.peers cimport open_bcast, open_exchange
from ucomm.collectives.calls.results cimport OneResult, new_one_result, send_rows, wait_for_device
from ucomm.collectives.tasks.composite cimport Composite, new_composite
from ucomm.collectives.tasks.device_sync cimport keep_own_blocks_on_device
from ucomm.collectives.tasks.request cimport (
    Collective, Exchange, Reduction, follow_device, incoming, new_reduction, open_table, outgoing)
from ucomm.collectives.tasks.team cimport BY_SCHEDULE, SET_UP, Algorithm, Team, choose
from ucomm.core.buffers.buffer cimport Buffer, device_error, same_memory, views_overlap
from ucomm.core.buffers.serialize cimport as_target, stream_dependency_of
from ucomm.core.datatype.view cimport (
    BufferView, Descriptor, alloc_recv_buffer, copy_data, describe_bytes)
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.engine cimport DONE

cnp.import_array()

cdef enum:
    HEADER_ONLY = 255  # as a form: the data is the descriptor of a payload that follows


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


cdef inline int check_own_block(OneResult request, int index, const BufferView* view,
                                owner) except -1:
    """On the root, allow ``out`` to overlap the data only if it is exactly the root's own block."""
    return require_own_block(request, index, owner) if overlaps_out(request, view, owner) else 0


cdef int require_own_block(OneResult request, int index, owner) except -1:
    if not same_memory(outgoing(request, index), to_buffer(owner), to_buffer(request.target)):
        raise ValueError(
            f"{kind_name(request.task.signature.kind)}: out overlaps the data without being this "
            "rank's part of it")
    return 0


# Broadcast. The algorithm may depend on the size, which only the root knows. The others then learn
# it in a first step, which carries all of a small payload.

cdef Collective init_bcast(Team team, x, int root, out):
    """Return the task of ``bcast``."""
    cdef OneResult request = new_one_result()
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
    return algorithm.runner == BY_SCHEDULE and algorithm.name in (
        "scatter_allgather", "two_level_ring")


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


@cython.final
cdef class BcastHeader(Exchange):
    """The first step of a broadcast, whose incoming block is left as it came."""

    cdef object finalize(self):
        self.raise_failure()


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
    cdef BcastHeader first_step = BcastHeader.__new__(BcastHeader)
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

cdef Collective init_scatter(Team team, parts, int root, out):
    """Return the task of ``scatter``."""
    cdef OneResult request = new_one_result()
    cdef int size = team.queue.size
    request.fills_host_array = type(out) is cnp.ndarray
    open_exchange(request, team, SCATTER, root, None)
    receive_into(request, out)
    if team.queue.rank != root:
        return request
    if isinstance(parts, (list, tuple)):
        require_item_count(parts, size, SCATTER, "parts")
        scatter_items(request, parts)
    else:
        parse_source(request, parts, SCATTER)
        scatter_rows(request, NULL, rows_per_block(&request.source_view, size, SCATTER))
    return request


cdef Collective init_scatterv(Team team, x, counts, int root, out):
    """Return the task of ``scatterv``."""
    cdef OneResult request = new_one_result()
    cdef const BufferView* view = &request.source_view
    cdef Displacements displacements
    cdef int size = team.queue.size
    request.fills_host_array = type(out) is cnp.ndarray
    open_exchange(request, team, SCATTERV, root, None)
    receive_into(request, out)
    if team.queue.rank == root:
        parse_source(request, x, SCATTERV)
        displacements = (
            even_displacements(view.descriptor.shape[0], size) if counts is None
            else cut_rows(view, counts, size, SCATTERV))
        scatter_rows(request, displacements.values, 0)
    return request


cdef inline int parse_source(OneResult request, x, int kind) except -1:
    if holds_objects(x):
        request.source = parse_object_rows(&request.source_view, x, kind)
    else:
        request.source = parse_rows(&request.source_view, x, kind)
    return 0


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
