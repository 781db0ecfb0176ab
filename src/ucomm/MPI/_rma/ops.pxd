from ucomm.MPI._base.handles cimport Handle

cdef enum:
    PROC_NULL = -1

cdef enum:  # how a call differs from Put or Accumulate
    FETCHES = 1  # it reads the target's items
    SINGLE = 2  # it takes one item
    WITH_REQUEST = 4


cdef object put(Handle win, origin, int rank, target)
cdef object get(Handle win, origin, int rank, target)
cdef object start_copy(Handle win, str call, int flags, origin, int rank, target)
cdef object update(Handle win, str call, int flags, origin, result, int rank, target, op)
cdef object compare_and_swap(Handle win, origin, compare, result, int rank, displacement)
