cimport cython
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.rma.state cimport Region, RmaState
from ucomm.core.worker.worker cimport Worker


@cython.final
cdef class Attachment:
    cdef Region region
    cdef Buffer buffer
    cdef object tensor  # the PyTorch tensor whose memory it is, if any


@cython.final
@cython.no_gc_clear
cdef class WinMemory:
    cdef RmaState rma
    cdef Worker worker
    cdef dict attachments  # by address
    cdef list tensors  # the attachments that have one
    cdef list kept
    cdef bint is_served
    cdef bint takes_rdma  # so its memory can be written without this rank seeing that

    cdef int open(self, bint direct) except -1
    cdef int attach(self, Buffer buffer, int64_t address, owner) except -1
    cdef int detach_at(self, int64_t address) except -1
    cdef int count_writes(self) except -1
    cdef int close(self) except -1
