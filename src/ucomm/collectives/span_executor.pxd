from ucomm.collectives.queue cimport Task


cdef bint advance_span_steps(Task* task) noexcept nogil
