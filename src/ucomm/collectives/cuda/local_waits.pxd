from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.cuda.completion cimport Completion


cdef Collective new_pause(Team team)
cdef int end_pause(Collective pause) except -1
cdef Collective until_finished(Team team, Completion completion)
cdef Collective in_background(Team team, function)
