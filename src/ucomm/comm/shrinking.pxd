from ucomm.collectives.team cimport Team
from ucomm.core.request cimport Request


cdef Request start_shrinking(Team team, wrap)
