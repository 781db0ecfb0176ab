from ucomm.collectives.tasks.request cimport Exchange


cdef Exchange describing(Exchange request)
cdef bytes make_room_for(Exchange request, Exchange described)
cdef void restore_parts(Exchange request, bytes saved) noexcept
