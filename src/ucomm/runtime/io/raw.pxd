cimport cython
from libc.stdint cimport int64_t

from ucomm.runtime.io.data cimport Data
from ucomm.runtime.io.view cimport Runs, View


cdef enum:
    SIEVE_BYTES = 4096  # copying so many costs as much as a system call does


@cython.final
cdef class RawFile:
    cdef readonly int descriptor
    cdef readonly object path
    cdef readonly bint is_local

    cpdef int64_t size(self) except -1
    cpdef int64_t write(self, str call, View view, int64_t offset, Data data) except -1
    cpdef int64_t read(self, str call, View view, int64_t offset, Data data) except -1
    cdef int64_t transfer(
        self, str call, View view, int64_t offset, Data data, bint writes) except -1
    cdef int64_t move_run(
        self, str call, int64_t position, char* memory, int64_t nbytes, bint writes) except -1
    cdef int64_t move_each(self, str call, Runs runs, char* packed, bint writes) except -1
    cdef int write_runs(self, str call, Runs runs, char* packed) except -1
