from ucomm.collectives.tasks.request cimport Collective, Exchange


cdef Collective sized_bcast(Exchange request)
