from ucomm.collectives.base.queue cimport Task


cdef bint advance_part_steps(Task* task) noexcept nogil
