"""BOTTOM, IN_PLACE and BUFFER_AUTOMATIC: the constants that are passed in place of a buffer."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport intptr_t


cdef class BufferConstant:
    """An empty buffer at a special address."""

    cdef intptr_t address
    cdef str name

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, None, <void*>self.address, 0, False, flags)

    def __int__(self):
        return self.address

    def __bool__(self):
        return self.address != 0

    def __hash__(self):
        return hash(self.address)

    def __eq__(self, other):
        return type(other) is type(self) or (isinstance(other, int) and other == self.address)

    def __repr__(self):
        return self.name

    def __reduce__(self):
        return self.name


@cython.final
cdef class BottomType(BufferConstant):
    """The type of BOTTOM, the base of datatypes that hold absolute addresses."""

    def __cinit__(self):
        self.address, self.name = 0, "BOTTOM"

    def __index__(self):
        return 0


@cython.final
cdef class InPlaceType(BufferConstant):
    """The type of IN_PLACE, with which a collective reads and writes the same buffer."""

    def __cinit__(self):
        self.address, self.name = 1, "IN_PLACE"


@cython.final
cdef class BufferAutomaticType(BufferConstant):
    """The type of BUFFER_AUTOMATIC, which lets buffered sends take what memory they need."""

    def __cinit__(self):
        self.address, self.name = 2, "BUFFER_AUTOMATIC"


BOTTOM = BottomType()
IN_PLACE = InPlaceType()
BUFFER_AUTOMATIC = BufferAutomaticType()
