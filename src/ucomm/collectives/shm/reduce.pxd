from ucomm.collectives.base.queue cimport Task


cdef bint advance_direct(Task* task) noexcept nogil
cdef bint advance_tree(Task* task) noexcept nogil
cdef bint advance_sliced(Task* task) noexcept nogil
