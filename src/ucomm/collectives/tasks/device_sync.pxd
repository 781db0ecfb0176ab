from ucomm.collectives.base.queue cimport ExchangeTask, Task


cdef int keep_own_parts_on_device(ExchangeTask* task, destination) except -1
cdef bint await_parts(Task* task) noexcept nogil
cdef bint await_operands(Task* task) noexcept nogil
cdef bint vote_on_route(Task* task) noexcept nogil
