cimport cython


@cython.final
cdef class SharedMemory:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly int identity  # its shmid
