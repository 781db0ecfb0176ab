cimport cython

from ucomm.runtime.rma.window cimport WindowState


@cython.final
cdef class Window:
    cdef WindowState state  # None once freed
    cdef object __weakref__
