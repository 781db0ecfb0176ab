from ucomm.collectives.base.queue cimport Task


cdef bint advance_span_steps(Task* task) noexcept nogil
