from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Task
from ucomm.collectives.base.signature cimport Signature
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request


cdef object revocation_error(
        Team team, const Signature* call, int64_t sequence, Request request, described)
cdef bint is_awaited(const Task* task, int rank) noexcept nogil
cdef list missing_ranks(Team team)
