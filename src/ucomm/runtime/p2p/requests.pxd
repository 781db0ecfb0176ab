cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part
from ucomm.core.transport.engine cimport Engine, Operation, Transfer
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.stream_request cimport Orderable


@cython.final
cdef class Status:
    cdef readonly object source
    cdef readonly object tag
    cdef readonly object nbytes


cdef class PointToPoint(Orderable):
    cdef Transfer transfer
    cdef Team team  # None for a send whose call has returned
    cdef str call
    cdef int rank  # the peer's; negative for anyone
    cdef object tag
    cdef bytes key

    cdef int address(self, Team team, int rank, tag, Part* part, str call) except -1
    cdef void begin(self, void (*action)(Engine*, Transfer*) noexcept nogil) noexcept


cdef class Send(PointToPoint):
    cdef Buffer payload
    # What it keeps of its team
    cdef object job  # so that the rank stays
    cdef tuple slots
    cdef object weak_team

    cdef int let_go(self) except -1
    cdef Team living_team(self)


cdef class Posting(PointToPoint):
    cdef Part part
    cdef const char* excused  # by rank: failures that do not end a receive from anyone; or NULL

    cdef object error_for(self, int64_t outcome, int rank)


@cython.final
cdef class Swap(Orderable):
    cdef Operation joint
    cdef Send send
    cdef Posting receive

    cdef bint spin_for(self, Request step) noexcept
    cdef object settle_on(self, size_t stream)


cdef Send prepare_send(Send request, Team team, Buffer payload, int rank, tag, str call)
cdef Send finished_send(Send request, Team team, int rank, tag, str call)
cdef bint awaits_finished_rank(Request request) noexcept
cdef Swap join(Send send, Posting receive)
cdef Request finish_swapping(Team team, dest, source, tag, out)
cdef Request start_sending(Team team, x, dest, tag, str call)
cdef Request start_receiving(Team team, source, tag, out, status, str call)
cdef Request start_swapping(Team team, x, dest, source, tag, out, status)
cdef Status probe_for(Team team, source, tag, bint block, timeout)
cdef Status look_for(Posting pattern, bint block, double deadline, uint64_t new_context)
