from ucomm.collectives.tasks.team cimport Team


cdef class MessageComm:
    cdef Team team  # None once freed
    cdef readonly int rank
    cdef readonly int size

    cdef int refuse_use(self) except -1


cdef inline Team team_of(MessageComm comm):
    if comm.team is None:
        comm.refuse_use()
    return comm.team
