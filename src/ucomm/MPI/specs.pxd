from ucomm.MPI.spans cimport Span


cdef Span parse_blocks(spec, bint writable, int blocks)
cdef Span parse_vector(spec, bint writable, int blocks)
cdef Span parse_typed_vector(spec, bint writable, int blocks)
