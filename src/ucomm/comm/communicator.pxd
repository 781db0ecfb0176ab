from ucomm.collectives.tasks.team cimport Team
from ucomm.comm.message_comm cimport MessageComm


cdef class Comm(MessageComm):
    cdef readonly int local_rank
    cdef object __weakref__

    cdef int adopt(self, Team team) except -1
