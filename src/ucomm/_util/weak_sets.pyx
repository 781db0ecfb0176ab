"""A weak set that runs no Python code, so no signal handler or other thread can interrupt it."""

cimport cython

from _weakref import ref


@cython.final
cdef class WeakMembers:
    """A set that does not keep its members alive. Iteration is over a snapshot."""

    cdef set references

    __module__ = __name__  # for its instances, which stubtest then knows to be imported

    def __cinit__(self):
        self.references = set()

    def add(self, member):
        self.references.add(ref(member, (<object>self.references).discard))

    def __iter__(self):
        members = [reference() for reference in self.references.copy()]
        return iter([member for member in members if member is not None])
