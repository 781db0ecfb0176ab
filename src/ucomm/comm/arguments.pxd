from libc.stdint cimport int64_t


cdef int64_t integer(value, str call, str name) except? -1
cdef int rank_argument(value, int size, str call, str name) except -1
cdef object counts_argument(counts, Py_ssize_t length, str call, str name)
cdef object even_counts(int64_t rows, int parts)
