from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer


cdef Buffer exposable(array, str call)
cdef Collective exposing(Team team, array, wrap)
cdef Collective allocating(Team team, shape, dtype, bint shared, wrap)
cdef Collective exposing_nothing(Team team, wrap)
