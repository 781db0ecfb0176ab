cimport cython

from ucomm.collectives.team cimport Team
from ucomm.core.request cimport Request


@cython.final
cdef class Status:
    cdef readonly object source
    cdef readonly object tag
    cdef readonly object nbytes


cdef Request start_sending(Team team, x, dest, tag, str call)
cdef Request start_receiving(Team team, source, tag, out, status, str call)
cdef Request start_swapping(Team team, x, dest, source, tag, out, status)
cdef Status probe_for(Team team, source, tag, bint block, timeout)
