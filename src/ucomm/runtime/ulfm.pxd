from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request


cdef Request start_roll_call(Team team, str call, answer, conclusion)
cdef Request start_shrinking(Team team, wrap)
