from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.runtime.rma.window cimport WindowState


cdef Collective create_window(Team team, array, owner, disp_unit, wrap)
cdef Collective allocate_window(
    Team team, shape, dtype, bint shared, disp_unit, wrap, alignment=*)
cdef Collective create_dynamic_window(Team team, wrap)
cdef int64_t attach(WindowState state, array, owner) except -1
cdef int detach(WindowState state, array) except -1
