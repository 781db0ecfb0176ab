from ucomm.runtime.rma.window cimport WindowState


cpdef int flush(WindowState state, str call, int rank, double deadline) except -1
cdef int acquire(WindowState state, int rank, int mode, double deadline) except -1
cdef int release(WindowState state, int rank, double deadline) except -1
cdef int release_all_without_waiting(WindowState state, ranks) except -1
cpdef int lock_all(WindowState state, double deadline) except -1
cpdef int unlock_all(WindowState state, double deadline) except -1
cpdef int fence(WindowState state, bint last, double deadline) except -1
cpdef int post(WindowState state, ranks) except -1
cpdef int start(WindowState state, ranks, double deadline) except -1
cpdef int complete(WindowState state, double deadline) except -1
cpdef int wait(WindowState state, timeout) except -1
cpdef int end_accesses(WindowState state, double deadline) except -1
