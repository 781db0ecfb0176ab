cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport RouteAgreement, RouteSummary
from ucomm.collectives.cuda.work cimport CollWork
from ucomm.collectives.tasks.request cimport Exchange
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.handoff cimport Handoff


@cython.final
cdef class GpuAttempt:
    cdef CollWork work
    cdef Operands operands
    cdef RouteSummary summary  # this rank's summary, and after an agreement that of all ranks
    cdef RouteAgreement agreement  # the latest agreement; None before the first
    cdef bint owes_result  # this is rank 0, and the others await the result
    cdef Handoff handoff  # that this rank has offered, until the result arrives
    cdef bytes saved_receives  # the receive buffers as they were before `allocate_receives`
    cdef bint is_unable  # this rank could not get device memory for them
    cdef bint is_refused  # its error leaves no rank in mid-call, so nothing is revoked


cdef void clear_summary(GpuAttempt attempt) noexcept
cdef RouteAgreement start_agreement(GpuAttempt attempt, bytes message)
cdef int read_summary(GpuAttempt attempt) except -1
cdef int broadcast_result(GpuAttempt attempt, bytes message) except -1
cdef int revoke(Team team, int64_t cause, bint from_current) except -1
cdef Exchange descriptor_exchange(Exchange request)
cdef bytes allocate_receives(Exchange request, Exchange described)
cdef void restore_receives(Exchange request, bytes saved) noexcept
