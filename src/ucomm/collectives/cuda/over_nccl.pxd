from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport RouteSummary


cdef bint needs_kernel(Operands operands) noexcept
cdef int64_t plan_nccl(Operands operands, RouteSummary* summary) except -1
