from ucomm.collectives.queue cimport Task


cdef bint await_parts(Task* task) noexcept nogil
cdef bint await_operands(Task* task) noexcept nogil
cdef bint vote_on_route(Task* task) noexcept nogil
