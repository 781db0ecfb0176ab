"""The calls in which only the root has data: broadcast and the scatters."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memcpy

from ucomm._util.arguments cimport counts_argument, even_counts
from ucomm.collectives.base.queue cimport EVERYONE
from ucomm.collectives.base.signature cimport BCAST, SCATTER, SCATTERV, kind_name
from ucomm.collectives.calls.results cimport (
    Single, address, aim, guard, holds_objects, object_rows, offer, offer_rows, require_part_count,
    require_rows, require_total, rows_per_part)
from ucomm.collectives.tasks.composite cimport Program, new_program
from ucomm.collectives.tasks.device_sync cimport keep_own_parts_on_device
from ucomm.collectives.tasks.request cimport (
    Collective, Exchange, Reduction, incoming, new_reduction, outgoing)
from ucomm.collectives.tasks.team cimport BY_SCHEDULE, SETTLED, Algorithm, Team, choose
from ucomm.core.buffers.buffer cimport Buffer, device_error, overlap, same_memory
from ucomm.core.buffers.serialize cimport as_payload, as_target, gate_of
from ucomm.core.datatype.view cimport Descriptor, Part, copy_part, describe_bytes, make_room
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.engine cimport DONE

cnp.import_array()

cdef enum:
    ANNOUNCEMENT = 255  # as a form: the data is the descriptor of a payload that follows


cdef Single open_spreading(Team team, int kind, int family, int sends, int root, out):
    cdef Single request = Single.__new__(Single)
    request.open(team, kind, family, sends, 1, root)
    address(incoming(request, 0), root, team.queue.rank if family == SCATTER else 0)
    if out is not None:
        request.out = out
        request.target = as_target(out, "out")
        request.settles_early = True
        if request.target is not None:
            aim(request, 0, request.target)
        else:
            guard(request, gate_of(out))
    return request


cdef int check_own_part(Single request, int index, Buffer owner) except -1:
    """On the root, ``out`` may be exactly its own part of the data."""
    if request.target is None or owner.array is None or not overlap(owner, request.target):
        return 0
    if same_memory(outgoing(request, index), owner, request.target):
        return 0
    raise ValueError(
        f"{kind_name(request.task.signature.kind)}: out overlaps the data without being this "
        "rank's part of it")


cdef Collective broadcast(Team team, x, int root, out):
    cdef Single request
    if team.queue.rank != root:
        request = open_spreading(team, BCAST, BCAST, 0, root, out)
    elif out is x and out is not None:
        if not (type(out) is cnp.ndarray and cnp.PyArray_ISCARRAY(out) and not holds_objects(out)):
            as_target(out, "out")  # what the other ranks would refuse, the root refuses too
        request = Single.__new__(Single)
        request.open(team, BCAST, BCAST, 1, 0, root)
        request.out = out
    else:
        request = open_spreading(team, BCAST, BCAST, 1, root, out)
    if team.queue.rank == root:
        request.source = as_payload(x)
        outgoing(request, 0).peer = EVERYONE
        offer(request, 0, request.source)
        check_own_part(request, 0, request.source)
    return routed_by_size(request)


cdef Collective routed_by_size(Exchange request):
    """A broadcast as it is, or within a program where its size may decide the algorithm."""
    cdef Team team = request.team
    if team.segment_state == SETTLED and not cuts_payload(choose(team, BCAST, INT64_MAX, False)):
        return request
    cdef Program program = new_program(
        team, BCAST, request.task.signature.root, broadcast_by_size(request))
    program.subject = request
    return program


cdef inline bint cuts_payload(Algorithm algorithm) except -1:
    return algorithm.runner == BY_SCHEDULE and algorithm.name in (
        "scatter_allgather", "two_level_ring")


@cython.final
cdef class Opening(Exchange):
    """The first step of a broadcast, whose incoming part is left as it came."""

    cdef object settle(self):
        self.raise_failure()


def broadcast_by_size(Exchange request):
    """Only the root knows the size. A tree carries a small payload, or a large one's descriptor."""
    cdef Team team = request.team
    cdef Algorithm large = despite_interrupt(lambda: choose(team, BCAST, INT64_MAX, False))
    if not cuts_payload(large):
        return (yield request)
    cdef int root = request.task.signature.root
    cdef bint is_root = team.queue.rank == root
    cdef Part* part = &request.state.parts[0]
    cdef Descriptor announced = part.descriptor
    cdef Opening opening = Opening.__new__(Opening)
    opening.open(team, BCAST, BCAST, is_root, not is_root, root)
    opening.algorithm = despite_interrupt(lambda: team.named(
        BCAST, "two_level" if large.name == "two_level_ring" else "binomial"))
    opening.keep(request)
    opening.destination = request.destination
    opening.state.parts[0] = part[0]
    opening.state.gate = request.state.gate
    keep_own_parts_on_device(&request.state, request.destination)
    if is_root and part.residence == NULL and choose(team, BCAST, announced.nbytes, False) is large:
        describe_bytes(&opening.state.parts[0], <char*>&part.descriptor, sizeof(Descriptor))
        opening.state.parts[0].descriptor.form = ANNOUNCEMENT
    yield opening

    cdef Part* opened = &opening.state.parts[0]
    cdef Buffer whole = Buffer.__new__(Buffer)
    cdef Reduction spread
    if opened.descriptor.form == ANNOUNCEMENT:
        memcpy(&announced, opened.data, sizeof(Descriptor))
        if not (is_root or make_room(part, &announced)):
            raise MemoryError(f"bcast: no memory for {announced.nbytes} bytes")
        whole.part = part[0]
        whole.part.owns_data = False
        whole.source = request
        spread = new_reduction(
            team, BCAST, root, whole if is_root else None, None if is_root else whole)
        spread.state.count = announced.nbytes
        spread.algorithm = large
        yield spread
    elif not is_root:
        part[0] = opened[0]
        opened.owns_data = False
    if is_root and request.state.receives:
        if not (incoming(request, 0).owns_data or make_room(incoming(request, 0), &announced)):
            raise MemoryError(f"bcast: no memory for {announced.nbytes} bytes")
        if not copy_part(incoming(request, 0), part):
            raise device_error("bcast")
    request.operation.outcome = DONE
    return despite_interrupt(lambda: request.settle())


cdef Single open_scatter(Team team, int kind, int root, out):
    cdef int sends = team.queue.size if team.queue.rank == root else 0
    cdef Single request = open_spreading(team, kind, SCATTER, sends, root, out)
    cdef int rank
    for rank in range(sends):
        outgoing(request, rank).peer = rank
    return request


cdef int scatter_items(Single request, items) except -1:
    cdef Buffer payload
    cdef int rank
    for rank in range(request.state.sends):
        payload = as_payload(items[rank])
        request.keep(payload)
        offer(request, rank, payload)
        if rank == request.team.queue.rank:
            check_own_part(request, rank, payload)
        elif request.target is not None and payload.array is not None and overlap(
                payload, request.target):
            raise ValueError(f"scatter: out overlaps the part for rank {rank}")
    return 0


cdef inline Buffer rows_to_scatter(x, str call):
    return object_rows(x, call) if holds_objects(x) else require_rows(x, call)


cdef int scatter_rows(Single request, Buffer array, cnp.ndarray cuts) except -1:
    cdef int64_t* bounds = <int64_t*>cuts.data
    cdef int rank
    if array.part.descriptor.fingerprint:  # the receivers could not tell the type from that
        return scatter_items(request, [
            array.cut(slice(bounds[rank], bounds[rank + 1])).result()
            for rank in range(request.state.sends)])
    request.source = array
    for rank in range(request.state.sends):
        offer_rows(request, rank, bounds[rank], bounds[rank + 1])
    return check_own_part(request, request.team.queue.rank, array)


cdef Collective scattering(Team team, parts, int root, out):
    cdef Single request = open_scatter(team, SCATTER, root, out)
    cdef int size = team.queue.size
    cdef Buffer array
    if team.queue.rank != root:
        return request
    if isinstance(parts, (list, tuple)):
        require_part_count(parts, size, "scatter", "parts")
        scatter_items(request, parts)
    else:
        array = rows_to_scatter(parts, "scatter")
        rows_per_part(array, size, "scatter")
        scatter_rows(request, array, even_counts(array.array.shape[0], size))
    return request


cdef Collective row_scattering(Team team, x, counts, int root, out):
    cdef Single request = open_scatter(team, SCATTERV, root, out)
    cdef int size = team.queue.size
    if team.queue.rank != root:
        return request
    cdef Buffer array = rows_to_scatter(x, "scatterv")
    cdef cnp.ndarray cuts = even_counts(array.array.shape[0], size) if counts is None else (
        counts_argument(counts, size, "scatterv", "counts"))
    require_total((<int64_t*>cuts.data)[size], array, "scatterv")
    scatter_rows(request, array, cuts)
    return request
