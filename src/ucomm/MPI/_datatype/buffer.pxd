cimport cython


@cython.final
cdef class buffer:
    cdef Py_buffer view  # only buf, len and readonly are set
    cdef readonly object obj
    cdef object keeper  # pins the memory, until it is released and no longer exported
    cdef Py_ssize_t exports
    cdef bint on_device  # then `obj` is a device array, and the bytes cannot be touched


cpdef buffer buffer_over(owner, size_t address, Py_ssize_t nbytes, bint readonly)


cdef inline object exporter_of(buffer memory):
    """Return the object whose memory it is, through any buffers of buffers."""
    while type(memory.obj) is buffer:
        memory = <buffer>memory.obj
    return memory.obj
