from ucomm.runtime.rma.state cimport WindowState


cdef int flush(WindowState state, str call, int rank, double deadline) except -1
cdef int acquire(WindowState state, int rank, int mode, double deadline) except -1
cdef int give_up_lock(WindowState state, int rank, double deadline) except -1
cdef int release(WindowState state, int rank, double deadline) except -1
