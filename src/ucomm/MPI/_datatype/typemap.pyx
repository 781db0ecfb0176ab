"""The states behind MPI.Datatype and MPI.Op, which the compiled calls read directly."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.core.datatype.layout cimport Layout
from ucomm.core.datatype.reduction cimport op_suits
from ucomm.MPI._base.handles cimport Handle

from ucomm.MPI._base.handles import constant_named


@cython.final
cdef class TypeMap:
    """A datatype's layout in memory, and the types of its elements. A named one is predefined."""

    def __cinit__(self, Layout layout not None, members=(), contents=None, name="", int dtype=-1):
        cdef TypeMap member
        cdef int64_t count
        self.layout = layout
        self.size = layout.nbytes
        self.extent = layout.extent
        self.true_low, self.true_high = layout.true_bounds
        self.dense = layout.node == NULL and self.extent == self.size
        self.contents = contents
        self.name = name
        self.committed = bool(name)
        self.attributes = {}
        self.members = tuple([
            (member, count) for member, count in members if count and member.size])
        self.dtype = dtype
        self.elements = 0 if self.members or not self.size else 1
        for member, count in self.members:
            self.elements += member.elements * count
        if name:
            self.base = self
        elif members:
            inherit(self, [member for member, _ in self.members or members])

    def elements_in(self, int64_t nbytes):
        """How many elements the first packed bytes hold; -1 if they end within one."""
        cdef TypeMap member
        cdef int64_t found, taken, count
        if nbytes == 0 or self.size == 0:
            return -1 if nbytes else 0
        found, nbytes = nbytes // self.size * self.elements, nbytes % self.size
        for member, count in self.members:
            taken = min(nbytes, count * member.size)
            count = member.elements_in(taken)
            if count < 0:
                return -1
            found, nbytes = found + count, nbytes - taken
        return -1 if nbytes else found

    def bytes_of(self, int64_t elements):
        """How many packed bytes that many elements take."""
        cdef TypeMap member
        cdef int64_t taken, count
        if self.size == 0:
            return 0
        nbytes, elements = <object>(elements // self.elements) * self.size, elements % self.elements
        for member, count in self.members:
            taken = min(elements, count * member.elements)
            nbytes, elements = nbytes + member.bytes_of(taken), elements - taken
        return nbytes


@cython.final
cdef class OpState:
    """A reduction operation."""

    def __cinit__(self, function, bint commutative, str name="", int code=-1):
        self.function = function
        self.commutative = commutative
        self.name = name
        self.code = code

    cpdef bint has_kernel(self, TypeMap typemap) except -1:
        """Whether the engine has a kernel for this operation on a datatype."""
        return op_suits(self.code, typemap.dtype)


cpdef TypeMap typemap_of(datatype, str call):
    """The state of an argument that must be a Datatype, and not null."""
    if isinstance(datatype, Handle) and type((<Handle>datatype)._state) is TypeMap:
        return <TypeMap>(<Handle>datatype)._state
    return type(constant_named("DATATYPE_NULL"))._state_of(datatype, call)  # which raises


cdef inherit(TypeMap typemap, list members):
    """Give a derived type its members' dtype and base type, where all have the same."""
    cdef TypeMap member, first = members[0]
    typemap.dtype, typemap.base = first.dtype, first.base
    for member in members:
        if member.dtype != first.dtype:
            typemap.dtype = -1
        if member.base is not first.base:
            typemap.base = None
