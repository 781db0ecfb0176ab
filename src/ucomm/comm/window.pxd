cimport cython

from ucomm.runtime.rma.state cimport WindowState


@cython.final
cdef class Window:
    cdef WindowState state  # None once freed
    cdef list access_group  # the ranks that `start` named, until `complete`
    cdef list permissions  # the receives of their posts
    cdef list completions  # the receives that `wait` needs, from `post` on
    cdef object __weakref__
