from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective deriving(Team team, int kind, claim, finish)
cdef Collective duplicating(Team team, wrap)
cdef Collective splitting(Team team, color, key, wrap)
cdef Collective creating(Team team, group, wrap)
cdef object group_of(Team team)
