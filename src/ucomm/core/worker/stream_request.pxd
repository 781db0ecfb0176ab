from ucomm.core.worker.request cimport Request


cdef class StreamRequest(Request):
    cdef size_t stream  # the handle that its call was given; 0 if none
    cdef object stream_object
    cdef object work  # on the GPU, once all of it is enqueued. It has ``order_before``.
    cdef bint ends_when_enqueued  # the wait of its blocking call

    # What subclasses provide
    cdef tuple ranks(self)
    cdef bint is_enqueued(self) except -1
    cdef object result_on(self, size_t stream)
