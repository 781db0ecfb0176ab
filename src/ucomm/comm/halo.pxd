from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective halo_exchanging(Team team, grid, dict plans, array, width, bint corners)
