from ucomm.collectives.tasks.team cimport Team


cdef list missing_ranks(Team team)
