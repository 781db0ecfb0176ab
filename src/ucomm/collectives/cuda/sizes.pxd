from ucomm.collectives.tasks.request cimport Exchange


cdef Exchange descriptor_exchange(Exchange request)
cdef bytes allocate_receives(Exchange request, Exchange described)
cdef void restore_receives(Exchange request, bytes saved) noexcept
