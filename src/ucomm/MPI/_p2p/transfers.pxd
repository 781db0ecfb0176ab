cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Descriptor
from ucomm.core.transport.engine cimport Operation
from ucomm.core.worker.request cimport Request
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport Posting, Send, Swap


cdef enum:  # modes of sending
    STANDARD
    SYNCHRONOUS
    BUFFERED


@cython.final
cdef class Sending(Send):
    cdef CommState state  # None once its call has returned
    cdef object weak_state
    cdef object twin  # of its communicator, where word of a revocation lies even after `Free`


@cython.final
cdef class Reception(Posting):
    cdef CommState state
    cdef Buffer target  # None for an object


@cython.final
cdef class Promise(Request):
    cdef Operation state
    cdef int source  # for the status
    cdef readonly object hooks
    cdef object value


cpdef Promise promise(CommState state, hooks=*)
cdef Promise with_nobody(CommState state)
cdef Buffer outgoing_items(spec, int dest)
cdef Buffer incoming_items(spec, int source)
cdef Buffer host_copy(Buffer items)
cdef Request sent(CommState state, int dest, int tag, str call)
cdef Request send(CommState state, Buffer payload, int dest, int tag, int mode, str call)
cdef Reception new_reception(CommState state, Buffer target, int source, int tag, str call)
cdef Request receive(CommState state, Buffer target, int source, int tag, str call,
                     uint64_t context=*)
cdef Request swap(CommState state, Buffer payload, int dest, int sendtag, Buffer target,
                  int source, int recvtag, str call)
cdef object clash(str call, int source, int expected, const Descriptor* arrived)
cdef object truncation(str call, int source, int64_t room, const Descriptor* arrived)
cdef void fill_status(Status status, Request request) noexcept


cdef inline void set_status(Status status, int source, int64_t tag, int64_t count) noexcept:
    status.source = source
    status.tag = <int>tag if 0 <= tag <= 0x7fffffff else -1  # ucomm's own API has further tags
    status.count = count
    status.cancelled = False
