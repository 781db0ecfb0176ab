cimport cython
cimport numpy as cnp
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
    cdef bint has_fields  # some container is a dataclass or a pytree
    cdef int fields_depth  # how many of those are around the subtree that is being recorded
    cdef set labels  # the indices of the strings in those; None if there are none
    cdef TreeDef model  # for an `out`, the input's
    cdef list cached_paths

    cdef list paths(self)
    cdef dict describe_nodes(self)
    cdef tuple agreed_order(self)
    cdef object rebuild(self, list leaves)


cdef TreeDef flatten(str call, str op, tree, bint in_place, TreeDef model)
cdef object other_container(tree, str op)


cdef inline object as_container(tree, str op):
    """Return the list, tuple or dict whose items are reduced one by one; None for a leaf."""
    if type(tree) is list or type(tree) is dict or type(tree) is tuple:
        return tree
    if type(tree) is cnp.ndarray or type(tree) is float or type(tree) is int or tree is None:
        return None
    return other_container(tree, op)
