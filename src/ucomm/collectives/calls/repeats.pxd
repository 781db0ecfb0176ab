cimport cython

from ucomm.collectives.base.queue cimport ExchangeTask
from ucomm.collectives.tasks.request cimport Collective
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part


cdef enum:
    REMEMBERED_CALLS = 32

cdef struct Arguments:
    Part x
    Part out
    int relation


@cython.final
cdef class Call:
    cdef Collective request  # it holds none of the caller's arrays between calls
    cdef Buffer input
    cdef Buffer output
    cdef int kind
    cdef object op
    cdef object option  # the root, `reproducible`, or a list of such and counts
    cdef list counts  # if the result comes with them
    cdef list layouts  # of views
    cdef list choices  # the team's, which forcing an algorithm replaces
    cdef list home  # the table to go back to, while a nonblocking call has it
    cdef Arguments arguments
    cdef ExchangeTask* exchange  # NULL for a reduction
    cdef char* snapshot

    cdef int give_back(self) except -1


@cython.final
cdef class Repeats:
    cdef list calls

    cdef object run_again(self, int kind, x, out, op, option, double deadline)
    cdef object run_first(self, Collective request, x, out, op, option, double deadline)
    cdef Call start_again(self, int kind, x, out, op, option)
    cdef Call start_first(self, Collective request, x, out, op, option)


cdef bytes views_key(send_views, recv_views)
