from ucomm.MPI._base.handles cimport Handle


cdef enum:
    PROC_NULL = -1

cdef enum:  # how a call differs from Put or Accumulate
    FETCHES = 1  # it reads the target's items
    SINGLE = 2  # it takes one item
    WITH_REQUEST = 4
