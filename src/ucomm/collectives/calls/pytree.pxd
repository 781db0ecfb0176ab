cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class TreeDef:
    cdef list leaves
    cdef uint64_t checksum
    cdef object key_names  # None until a key is no plain string
    cdef object root  # its Node
    cdef str call
    cdef str op
    cdef bint in_place
    cdef list cached_paths

    cdef list paths(self)
    cdef tuple agreed_order(self)
    cdef object rebuild(self, list leaves)


cdef TreeDef flatten(str call, str op, tree, bint in_place, TreeDef model)
cdef bint has_own_operator(tree, str op) except -1


cdef inline bint is_container(tree, str op) except -1:
    """Whether its items are reduced one by one, and not it as a whole by its own operators."""
    if type(tree) is list or type(tree) is dict or type(tree) is tuple:
        return True
    return isinstance(tree, (list, tuple, dict)) and not has_own_operator(tree, op)
