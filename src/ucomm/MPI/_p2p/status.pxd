from libc.stdint cimport int64_t


cdef class Status:
    # In the order of F_SOURCE, F_TAG and F_ERROR: `tomemory` shows these fields as they lie.
    cdef public int source, tag, error
    cdef public bint cancelled
    cdef public int64_t count  # in bytes
    cdef object __weakref__
