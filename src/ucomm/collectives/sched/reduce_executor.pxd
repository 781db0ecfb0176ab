from ucomm.collectives.base.queue cimport Task


cdef bint advance_reduce_schedule(Task* task) noexcept nogil
