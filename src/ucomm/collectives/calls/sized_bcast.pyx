"""Broadcasts whose algorithm depends on their size, which only the root knows.

The other ranks learn it in a first step. That carries all of a small payload, so only large ones
take two steps.
"""

cimport cython
from libc.stdint cimport INT64_MAX
from libc.string cimport memcpy

from ucomm.collectives.base.signature cimport BCAST
from ucomm.collectives.tasks.composite cimport Program, new_program
from ucomm.collectives.tasks.device_sync cimport keep_own_parts_on_device
from ucomm.collectives.tasks.request cimport (
    Collective, Exchange, Reduction, incoming, new_reduction)
from ucomm.collectives.tasks.team cimport BY_SCHEDULE, SETTLED, Algorithm, Team, choose
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.datatype.view cimport Descriptor, Part, copy_part, describe_bytes, make_room
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.engine cimport DONE

cdef enum:
    HEADER_ONLY = 255  # as a form: the data is the descriptor of a payload that follows


cdef Collective sized_bcast(Exchange request):
    """Return the broadcast, or a composite around it if its size may decide the algorithm."""
    cdef Team team = request.team
    if team.segment_state == SETTLED and not splits_payload(choose(team, BCAST, INT64_MAX, False)):
        return request
    cdef Program program = new_program(
        team, BCAST, request.task.signature.root, bcast_in_two_steps(request))
    program.subject = request
    return program


cdef inline bint splits_payload(Algorithm algorithm) except -1:
    return algorithm.runner == BY_SCHEDULE and algorithm.name in (
        "scatter_allgather", "two_level_ring")


cdef Reduction init_large_bcast(Exchange request, Algorithm algorithm):
    """Return the task that spreads the request's block, now that every rank has memory for it."""
    cdef int root = request.task.signature.root
    cdef Reduction step = new_reduction(request.team, BCAST, root)
    cdef bint is_root = request.team.queue.rank == root
    cdef Part* view = &step.state.input if is_root else &step.state.output
    view[0] = request.state.parts[0]
    view.owns_data = False
    step.state.has_input, step.state.has_output = is_root, not is_root
    step.state.count = view.descriptor.nbytes
    step.input, step.algorithm = request, algorithm
    return step


@cython.final
cdef class Opening(Exchange):
    """The first step of a broadcast, whose incoming block is left as it came."""

    cdef object settle(self):
        self.raise_failure()


def bcast_in_two_steps(Exchange request):
    """Send a small payload down a tree; for a large one, its descriptor and then the data."""
    cdef Team team = request.team
    cdef Algorithm large = despite_interrupt(lambda: choose(team, BCAST, INT64_MAX, False))
    if not splits_payload(large):
        return (yield request)
    cdef int root = request.task.signature.root
    cdef bint is_root = team.queue.rank == root
    cdef Part* block = &request.state.parts[0]
    cdef Descriptor payload = block.descriptor
    cdef Opening first_step = Opening.__new__(Opening)
    first_step.open(team, BCAST, BCAST, is_root, not is_root, root)
    first_step.algorithm = despite_interrupt(lambda: team.named(
        BCAST, "two_level" if large.name == "two_level_ring" else "binomial"))
    first_step.keep(request)
    first_step.destination = request.destination
    first_step.state.parts[0] = block[0]
    first_step.state.gate = request.state.gate
    keep_own_parts_on_device(&request.state, request.destination)
    if is_root and block.residence == NULL and choose(team, BCAST, payload.nbytes, False) is large:
        describe_bytes(&first_step.state.parts[0], <char*>&block.descriptor, sizeof(Descriptor))
        first_step.state.parts[0].descriptor.form = HEADER_ONLY
    yield first_step

    cdef Part* arrived = &first_step.state.parts[0]
    if arrived.descriptor.form == HEADER_ONLY:
        memcpy(&payload, arrived.data, sizeof(Descriptor))
        if not (is_root or make_room(block, &payload)):
            raise MemoryError(f"bcast: no memory for {payload.nbytes} bytes")
        yield init_large_bcast(request, large)
    elif not is_root:
        block[0] = arrived[0]
        arrived.owns_data = False
    if is_root and request.state.receives:
        if not (incoming(request, 0).owns_data or make_room(incoming(request, 0), &payload)):
            raise MemoryError(f"bcast: no memory for {payload.nbytes} bytes")
        if not copy_part(incoming(request, 0), block):
            raise device_error("bcast")
    request.operation.outcome = DONE
    return despite_interrupt(lambda: request.settle())
