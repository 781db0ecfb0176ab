"""The state of one attempt to run a collective on the GPUs, and the steps that all routes share."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.collectives.base.queue cimport Queue, fail, fail_from_next
from ucomm.collectives.base.route_messages cimport child_count, first_child, parent_of
from ucomm.collectives.cuda.local_waits cimport in_background
from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport RouteAgreement, RouteSummary, new_agreement
from ucomm.collectives.tasks.team cimport Team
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
    cdef Queue* queue = &team.queue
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
