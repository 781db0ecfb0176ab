from ucomm.collectives.team cimport Team


cdef list missing_ranks(Team team)
