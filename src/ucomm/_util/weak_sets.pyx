"""Weak sets that run no Python code, so no interrupt or other thread can come between."""

cimport cython

from _weakref import ref


@cython.final
cdef class WeakMembers:
    """A set that does not keep its members alive. Iterating gives those of that moment."""

    cdef set references

    __module__ = __name__  # for its instances, which stubtest then knows to be imported

    def __cinit__(self):
        self.references = set()

    def add(self, member):
        self.references.add(ref(member, (<object>self.references).discard))

    def __iter__(self):
        members = [reference() for reference in self.references.copy()]
        return iter([member for member in members if member is not None])
