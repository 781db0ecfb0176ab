cdef int guard_descriptors() except -1
cdef void* guarded_accept() noexcept
cdef bint secure_free_descriptors() noexcept nogil
cdef void report_lack_of_descriptors() noexcept nogil
