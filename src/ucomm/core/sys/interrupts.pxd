cdef object postponed  # the interrupt that the main thread has yet to raise; or None

cdef bint is_interrupt(error) except -1
cdef int postpone(error) except -1
cdef object despite_interrupt(function)
cdef int raise_on_main_thread() except -1
cdef void raise_at_next_bytecode() noexcept


cdef inline int raise_postponed() except -1:
    return 0 if postponed is None else raise_on_main_thread()
