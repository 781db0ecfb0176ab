from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team


cdef Collective init_halo_exchange(Team team, grid, dict plans, array, width, bint corners)
