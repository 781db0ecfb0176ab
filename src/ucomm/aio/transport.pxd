cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.p2p.matching cimport Message
from ucomm.core.transport.engine cimport Peer, Transfer
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport Worker


@cython.final
cdef class UcxEndpoint:
    cdef readonly Worker worker
    cdef readonly int peer_index
    cdef readonly bint is_disconnected
    cdef public bint is_local
    cdef Peer* peer  # NULL once the peer index is free for another
    cdef bint spins
    cdef double slice_ends

    cdef Message* find(self, uint64_t context, int64_t tag) noexcept nogil


cdef class TransportRequest(Request):
    cdef Transfer transfer
    cdef readonly UcxEndpoint ep
    cdef public bint is_aborted

    cdef void bind(self, UcxEndpoint ep) noexcept


cpdef Buffer raw_input(obj)
cpdef Buffer raw_output(obj)
