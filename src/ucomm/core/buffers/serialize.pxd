cimport cython

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Descriptor, Part


@cython.final
@cython.freelist(4)
cdef class Arrival:
    cdef Part* part
    cdef object value  # the object that was made
    cdef object keeper  # owns the bytes once the view has given them up
    cdef const char* data  # their address

    cdef int take_bytes(self) except -1
    cdef int put_back(self) except -1
    cdef int abort(self, error) except -1


cdef Arrival arrival_of(Part* part)
cdef Buffer as_payload(obj)
cdef int gather_pieces(Buffer payload, list pieces) except -1
cdef Buffer apart_from(Buffer payload, Buffer target)
cdef Buffer fuse(list owners)
cdef list filled_buffers(out, str name)
cdef Buffer as_target(out, str name)
cdef object take_payload(Part* part, destination)
cdef object copy_payload(Part* part, destination)
cdef object take_for_host(Part* part, destination)
cdef Arrival take_to_fill(Part* part, destination, out)
cdef Buffer gate_of(tree)
cdef object fill(out, value, str call, bint exactly)
cdef Py_ssize_t copy_into(Buffer target, value, str call, str name, bint exactly) except -1
cdef object misfit(str call, const Descriptor* offer, const Descriptor* room)
cdef object rows_of(Buffer buffer, Py_ssize_t rows)
