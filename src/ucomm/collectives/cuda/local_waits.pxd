from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.completion cimport GpuCompletion


cdef Collective new_local_wait(Team team)
cdef int end_local_wait(Collective wait_step) except -1
cdef Collective until_finished(Team team, GpuCompletion completion)
cdef Collective in_background(Team team, function)
