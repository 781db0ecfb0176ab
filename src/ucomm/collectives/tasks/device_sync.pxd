from ucomm.collectives.base.queue cimport ExchangeTask, Task


cdef int keep_own_blocks_on_device(ExchangeTask* task, destination) except -1
cdef bint await_blocks(Task* task) noexcept nogil
cdef bint await_operands(Task* task) noexcept nogil
cdef bint agree_on_memory_type(Task* task) noexcept nogil
