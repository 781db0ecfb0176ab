"""A System V segment as a Python object, for windows and for CUDA's flags.

A window's array may outlive the engine, so its memory cannot belong to that.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno

from ucomm.core.sys.segments cimport attach_sysv, create_sysv, detach_segment

import os


@cython.final
cdef class SharedMemory:
    """A new segment of zeros, or the existing one with this ``identity`` (its shmid).

    The kernel removes it when the last process has detached.
    """

    def __init__(self, Py_ssize_t nbytes, int identity=-1):
        self.nbytes = nbytes
        self.identity = identity
        self.data = <char*>(create_sysv(nbytes, &self.identity) if identity < 0
                            else attach_sysv(identity, nbytes))
        cdef int problem = errno
        if self.data == NULL:
            raise MemoryError(
                f"cannot get {nbytes} bytes of shared memory ({os.strerror(problem)}); "
                "`ipcs -lm` shows the system's limits")

    def __dealloc__(self):
        detach_segment(self.data, self.nbytes)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)
