from ucomm.collectives.tasks.team cimport Team


cpdef object group_of(Team team)
