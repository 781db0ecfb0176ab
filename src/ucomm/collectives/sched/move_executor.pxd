from ucomm.collectives.base.queue cimport Task


cdef bint advance_move_schedule(Task* task) noexcept nogil
