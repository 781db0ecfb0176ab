cimport cython
from libc.stdint cimport int64_t

from ucomm.runtime.io.agreement cimport Ranks
from ucomm.runtime.io.data cimport Data
from ucomm.runtime.io.raw cimport RawFile
from ucomm.runtime.io.view cimport View


@cython.final
cdef class SharedFile:
    cdef readonly Ranks ranks
    cdef readonly RawFile raw
    cdef readonly bint is_local  # for all ranks
    cdef public int aggregators  # 0 if each rank is to access its own runs
    cdef public bint always_gathers
    cdef public int64_t window_bytes

    cpdef int64_t write(self, str call, View view, int64_t offset, Data data) except -1
    cpdef int64_t read(self, str call, View view, int64_t offset, Data data) except -1
