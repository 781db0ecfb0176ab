cimport cython

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView, Descriptor


@cython.final
@cython.freelist(4)
cdef class Arrival:
    cdef BufferView* view
    cdef object value  # the object that was made
    cdef object keeper  # owns the bytes once the view has given them up
    cdef const char* data  # their address

    cdef int take_bytes(self) except -1
    cdef int put_back(self) except -1
    cdef int abort(self, error) except -1


cdef Arrival arrival_of(BufferView* view)
cdef Buffer as_payload(obj)
cdef int gather_pieces(Buffer payload, list pieces) except -1
cdef Buffer private_copy_if_overlapping(Buffer payload, Buffer target)
cdef Buffer fuse(list owners)
cdef list filled_buffers(out, str name)
cdef Buffer as_target(out, str name)
cdef object take_payload(BufferView* view, destination)
cdef object copy_payload(BufferView* view, destination)
cdef object take_for_host(BufferView* view, destination)
cdef Arrival take_to_fill(BufferView* view, destination, out)
cdef Buffer stream_dependency_of(tree)
cdef object fill(out, value, str call, bint exactly)
cdef Py_ssize_t copy_into(Buffer target, value, str call, str name, bint exactly) except -1
cdef object does_not_fit(str call, const Descriptor* offer, const Descriptor* recv_buffer)
cdef object rows_of(Buffer buffer, Py_ssize_t rows)
