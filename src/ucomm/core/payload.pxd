from ucomm.core.buffer cimport Buffer
from ucomm.core.part cimport Descriptor, Part


cdef Buffer as_payload(obj)
cdef int gather_pieces(Buffer payload, list pieces) except -1
cdef Buffer apart_from(Buffer payload, Buffer target)
cdef Buffer fuse(list buffers)
cdef Buffer as_target(out, str name)
cdef object take_payload(Part* part, destination)
cdef object take_to_fill(Part* part, destination, out)
cdef Buffer gate_of(tree)
cdef object fill(out, value, str call, bint exactly)
cdef Py_ssize_t copy_into(Buffer target, value, str call, str name, bint exactly) except -1
cdef object misfit(str call, const Descriptor* offer, const Descriptor* room)
cdef object rows_of(Buffer buffer, Py_ssize_t rows)
