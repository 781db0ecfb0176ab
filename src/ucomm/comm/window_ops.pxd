from ucomm.runtime.rma.window cimport WindowState


cdef extern from "<math.h>":
    const double NONBLOCKING "(-HUGE_VAL)"  # as a deadline: the call returns a request


cdef object put(WindowState state, x, rank, offset, double deadline)
cdef object get(WindowState state, out, rank, offset, double deadline)
cdef object accumulate(WindowState state, x, rank, offset, op, double deadline)
cdef object get_accumulate(WindowState state, x, rank, offset, op, out, double deadline)
cdef object fetch_and_op(WindowState state, value, rank, offset, op, double deadline)
cdef object compare_and_swap(WindowState state, expected, value, rank, offset, double deadline)
