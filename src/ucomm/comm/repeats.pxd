cimport cython

from ucomm.collectives.collective cimport Collective


cdef enum:
    REMEMBERED_CALLS = 32


@cython.final
cdef class Repeats:
    cdef list calls

    cdef object run_again(self, int kind, x, out, op, option, double deadline)
    cdef object run_first(self, Collective request, x, out, op, option, double deadline)
