cimport cython
from libc.stdint cimport int64_t

from ucomm.runtime.rma.window cimport WindowState


@cython.final
cdef class SharedPointer:
    cdef WindowState window
    cdef object turn  # among this rank's threads, which share its hold on the lock

    cpdef int64_t add(self, str call, int64_t amount) except? -1
    cdef int64_t update(self, str call, int op, int64_t operand) except? -1
    cdef int lock(self, bint exclusive) except -1
    cdef int unlock(self) except -1
