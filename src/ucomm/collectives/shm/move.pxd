from ucomm.collectives.base.queue cimport Task


cdef enum:
    MAX_SHM_BLOCKS = 2000  # so that a rank's directory fits one slot


cdef bint advance_exchange(Task* task) noexcept nogil
