cdef class Handle:
    cdef public object _state  # None for a null handle
    cdef object __weakref__
