cimport cython
from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.rma.state cimport Region, Site
from ucomm.core.worker.worker cimport Worker


@cython.final
cdef class Attachment:
    cdef Region region
    cdef Buffer buffer


@cython.final
@cython.no_gc_clear
cdef class Exposure:
    cdef Site site
    cdef Worker worker
    cdef dict attachments  # by address
    cdef list kept
    cdef bint is_served

    cdef int open(self, bint direct) except -1
    cdef int attach(self, Buffer buffer, int64_t address) except -1
    cdef int withdraw(self, int64_t address) except -1
    cdef int close(self) except -1
