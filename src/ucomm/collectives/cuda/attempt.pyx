"""The state of one attempt to run a collective on the GPUs, and the steps that all routes share."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ucomm.collectives.base.queue cimport NOBODY, CollQueue, fail, fail_from_next
from ucomm.collectives.base.route_messages cimport child_count, first_child, parent_of
from ucomm.collectives.base.signature cimport SETUP
from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport RouteAgreement, RouteSummary, new_agreement
from ucomm.collectives.cuda.work cimport in_background
from ucomm.collectives.tasks.request cimport (
    Exchange, incoming, open_table)
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, new_recv_buffer
from ucomm.core.datatype.view cimport (
    ON_DEVICE, BufferView, Descriptor, alloc_recv_buffer, copy_descriptor, describe_bytes, fits,
    release_view, take_over)
from ucomm.core.transport.engine cimport lock, unlock_after_change
from ucomm.core.worker.worker cimport require_endpoint

import functools


@cython.final
cdef class GpuAttempt:
    """One rank's attempt to run a reduction or a data movement on the GPUs."""


cdef RouteAgreement start_agreement(GpuAttempt attempt, bytes message):
    """Return the request for a route agreement on the attempt's summary, to be yielded.

    ``message`` goes to rank 0.
    """
    cdef Team team = attempt.work.team
    cdef CollQueue* queue = &team.queue
    cdef int index
    if attempt.agreement is None and attempt.work.gpu.route < 0:
        for index in range(child_count(queue.rank, queue.size)):
            require_endpoint(team.worker, queue.peers[first_child(queue.rank) + index])
        if queue.rank:
            require_endpoint(team.worker, queue.peers[parent_of(queue.rank)])
    attempt.agreement = new_agreement(team, &attempt.summary, message, attempt.agreement is None)
    return attempt.agreement


cdef int read_summary(GpuAttempt attempt) except -1:
    """Adopt the combined summary, after an agreement that no rank has declined."""
    attempt.summary = attempt.agreement.state.summary
    attempt.summary.signature = attempt.operands.request.task.signature
    attempt.owes_result = attempt.work.team.queue.rank == 0
    return 0


cdef int broadcast_result(GpuAttempt attempt, bytes message) except -1:
    """On rank 0, send the agreement's result and a message to all. Elsewhere, do nothing."""
    if attempt.owes_result:
        attempt.agreement.state.summary.flags = attempt.summary.flags
        attempt.agreement.broadcast_result(message)
        attempt.owes_result = False
    return 0


cdef void clear_summary(GpuAttempt attempt) noexcept:
    """Reset this rank's summary for a new agreement."""
    memset(&attempt.summary, 0, sizeof(RouteSummary))
    attempt.summary.signature = attempt.operands.request.task.signature


cdef int revoke(Team team, int64_t cause, bint from_current) except -1:
    """Revoke the communicator's collectives on all ranks, with this failure code.

    ``from_current`` includes the collective that is running, and otherwise it starts with the next.
    """
    lock(team.worker.engine)
    (fail if from_current else fail_from_next)(&team.queue, cause >> 32, <int>cause)
    unlock_after_change(team.worker.engine)
    return 0


def load_kernel(Operands operands):
    """Step: load the reduction kernel, on another thread since that waits for the whole device."""
    name = operands.kernel_name()
    if name is not None and name not in operands.device.kernels:
        yield in_background(
            operands.request.team, functools.partial(operands.device.load_kernel, name))


# Receive buffers for blocks of unknown size. The ranks first run the same data movement on the
# host, with each block's descriptor in its place.


@cython.final
cdef class DescriptorExchange(Exchange):
    """A data movement on the host that sends each block's descriptor in place of its data."""

    cdef bytes table  # a descriptor for each outgoing block, and then for each incoming one

    cdef object finalize(self):
        self.raise_failure()


cdef Exchange descriptor_exchange(Exchange request):
    """Return the request that exchanges the descriptors of this request's blocks."""
    cdef DescriptorExchange step = DescriptorExchange.__new__(DescriptorExchange)
    cdef int sends = request.state.sends
    cdef BufferView* original
    cdef BufferView* view
    cdef int index
    open_table(step, request.team, SETUP, request.family, sends, request.state.receives,
               request.task.signature.root)
    step.state.by_occurrence, step.block_bytes = request.state.by_occurrence, sizeof(Descriptor)
    step.table = PyBytes_FromStringAndSize(NULL, step.state.capacity * sizeof(Descriptor))
    cdef Descriptor* table = <Descriptor*><char*>step.table
    memset(table, 0, len(step.table))
    for index in range(step.state.capacity):
        original, view = &request.state.views[index], &step.state.views[index]
        if index < sends:
            copy_descriptor(&table[index], &original.descriptor)
        describe_bytes(view, <char*>&table[index], sizeof(Descriptor))
        view.peer, view.position = original.peer, original.position
    return step


cdef bytes allocate_receives(Exchange request, Exchange described):
    """Allocate device arrays for the incoming blocks that fit no receive buffer.

    Returns what ``restore_receives`` needs. If an allocation fails, nothing changes and the result
    is None. The host's algorithm then fails to allocate likewise, and receives into host memory.
    """
    cdef Descriptor* table = <Descriptor*><char*>(<DescriptorExchange>described).table
    cdef Descriptor* arriving = table + request.state.sends
    cdef int count = request.state.receives
    cdef BufferView* views = request.state.views + request.state.sends
    cdef int index
    cdef bytes in_order = b"".join([
        (<char*>&arriving[incoming(request, index) - views])[:sizeof(Descriptor)]
        for index in range(count)])
    cdef dict new_buffers = {}
    cdef Buffer buffer
    try:
        request.lay_out(<const Descriptor*><const char*>in_order)
        for index in range(count):
            if views[index].peer != NOBODY and not fits(&views[index], &arriving[index]) and (
                    arriving[index].nbytes or arriving[index].flags & ON_DEVICE):
                new_buffers[index] = new_recv_buffer(&arriving[index], request.destination)
    except Exception:
        return None
    cdef bytes saved = (<char*>views)[:count * sizeof(BufferView)]
    for index in range(count):
        if index in new_buffers:
            buffer = new_buffers[index]
            Py_INCREF(buffer.device_buffer)  # which the view now owns
            take_over(&views[index], &buffer.view, &arriving[index])
        elif views[index].peer != NOBODY and not alloc_recv_buffer(&views[index], &arriving[index]):
            raise MemoryError()
    return saved


cdef void restore_receives(Exchange request, bytes saved) noexcept:
    """Undo ``allocate_receives``, because the call falls back to the host after all."""
    cdef BufferView* views = request.state.views + request.state.sends
    cdef int index
    for index in range(request.state.receives):
        release_view(&views[index])
    memcpy(views, <const char*>saved, len(saved))
