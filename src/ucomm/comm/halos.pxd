from ucomm.collectives.collective cimport Collective
from ucomm.collectives.team cimport Team


cdef Collective halo_exchanging(Team team, grid, dict plans, array, width, bint corners)
