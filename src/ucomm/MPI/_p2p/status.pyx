"""MPI.Status."""

from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG
from ucomm.MPI._datatype.buffer cimport buffer_over
from ucomm.MPI._datatype.typemap cimport TypeMap, typemap_of

import copyreg
from array import array

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure

cdef tuple FIELDS = ("source", "tag", "error", "count", "cancelled")


cdef class Status:
    """What a receive or probe found.

    Its fields are ``source``, ``tag``, ``error``, ``count`` (in bytes) and ``cancelled``.
    """

    def __cinit__(self, Status status=None):
        if status is None:
            self.source, self.tag = ANY_SOURCE, ANY_TAG
        else:
            self.source, self.tag, self.error = status.source, status.tag, status.error
            self.count, self.cancelled = status.count, status.cancelled

    def Get_source(self):
        """Return the rank that sent the message."""
        return self.source

    def Set_source(self, int source):
        """Set the source."""
        self.source = source

    def Get_tag(self):
        """Return the message's tag."""
        return self.tag

    def Set_tag(self, int tag):
        """Set the tag."""
        self.tag = tag

    def Get_error(self):
        """Return the error code."""
        return self.error

    def Set_error(self, int error):
        """Set the error code."""
        self.error = error

    def Get_count(self, datatype=None):
        """Return the number of items, by default bytes; UNDEFINED if that is no whole number."""
        if datatype is None:
            return self.count
        cdef TypeMap typemap = typemap_of(datatype, "Get_count")
        if typemap.size == 0:
            return constants.UNDEFINED if self.count else 0
        return constants.UNDEFINED if self.count % typemap.size else self.count // typemap.size

    def Get_elements(self, datatype):
        """Return the number of basic elements; UNDEFINED if the message ends within one."""
        elements = typemap_of(datatype, "Get_elements").elements_in(self.count)
        return constants.UNDEFINED if elements < 0 else elements

    def Set_elements(self, datatype, count):
        """Set the size to that of so many basic elements of a datatype."""
        cdef TypeMap typemap = typemap_of(datatype, "Set_elements")
        if count < 0:
            raise failure(constants.ERR_COUNT, f"Set_elements: the count {count} is negative")
        self.count = typemap.bytes_of(count)

    def Is_cancelled(self):
        """Say whether the request was cancelled."""
        return self.cancelled

    def Set_cancelled(self, bint flag):
        """Set whether the request was cancelled."""
        self.cancelled = flag

    def tomemory(self):
        """Return a writable view of the fields, as C ints."""
        cdef size_t start = <size_t>&self.source, end = <size_t>(&self.count + 1)
        return buffer_over(self, start, end - start, False).cast("i")

    def py2f(self):
        """Return the fields as a list, with F_SOURCE, F_TAG and F_ERROR among its indices."""
        return self.tomemory().tolist()

    @classmethod
    def f2py(cls, arg):
        """Return the status that ``py2f`` turned into this list."""
        status = cls.__new__(cls)
        status.tomemory()[:] = array("i", arg)
        return status

    def __eq__(self, other):
        if not isinstance(other, Status):
            return NotImplemented
        return Status.__getstate__(self) == Status.__getstate__(other)

    def __getstate__(self):
        return {name: getattr(self, name) for name in FIELDS}

    def __setstate__(self, state):
        for name, value in state.items():
            setattr(self, name, value)

    def __reduce__(self):
        state = {**getattr(self, "__dict__", {}), **self.__getstate__()}
        return copyreg.__newobj__, (type(self),), state
