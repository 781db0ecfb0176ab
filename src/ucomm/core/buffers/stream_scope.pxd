cimport cython


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Scope:
    cdef size_t stream  # the handle of the caller's `stream=`; 0 if there is none
    cdef object stream_object
    cdef bint blocking
    cdef list device_arrays_seen  # of the device arrays that were parsed; None if there are none
    cdef void* outer
    cdef bint is_open

    cdef void open(self) noexcept
    cdef void close(self) noexcept
    cdef int record_events(self) except -1


cdef Scope new_scope(stream, bint blocking)
cdef Scope current_scope()
cdef Scope take_scope()
cdef size_t handle_of(stream) except 0
cdef object destination_on(int ordinal)
