"""Shared memory between the processes of a host, for windows and for CUDA's flags.

It is a System V segment, so the size of /dev/shm does not matter. The collectives get their
segments from UCX instead. That will not do here, because a window's array may outlive the engine.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno

import os


cdef extern from "<sys/shm.h>" nogil:
    enum:
        IPC_PRIVATE
        IPC_RMID
    int shmget(int key, size_t size, int flags)
    void* shmat(int identity, const void* address, int flags)
    int shmdt(const void* address)
    int shmctl(int identity, int command, void* state)

# the unused execute bit marks the segment as ours, for the launcher's cleanup
cdef int MODE = 0o700


@cython.final
cdef class SharedMemory:
    """A new segment of zeros, or the existing one with this ``identity`` (its shmid).

    The kernel removes it when the last process has detached.
    """

    def __init__(self, Py_ssize_t nbytes, int identity=-1):
        self.nbytes = nbytes
        self.identity = identity if identity >= 0 else shmget(IPC_PRIVATE, max(nbytes, 1), MODE)
        cdef void* data = <void*>-1 if self.identity < 0 else shmat(self.identity, NULL, 0)
        cdef int problem = errno
        if identity < 0 <= self.identity:
            shmctl(self.identity, IPC_RMID, NULL)  # Linux still lets others attach
        if data == <void*>-1:
            raise MemoryError(
                f"cannot get {nbytes} bytes of shared memory ({os.strerror(problem)}); "
                "`ipcs -lm` shows the system's limits")
        self.data = <char*>data

    def __dealloc__(self):
        if self.data != NULL:
            shmdt(self.data)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)
