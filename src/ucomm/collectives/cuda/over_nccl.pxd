from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport RouteSummary
from ucomm.core.cuda.nccl.communicator cimport NcclComm


cdef bint needs_kernel(Operands operands) noexcept
cdef int64_t plan_nccl(Operands operands, RouteSummary* summary) except -1
cdef bint enqueue_phase(
    Operands operands, NcclComm comm, const RouteSummary* summary, int phase) except -1
