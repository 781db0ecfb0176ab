from ucomm.collectives.queue cimport Task


cdef bint advance_part_steps(Task* task) noexcept nogil
