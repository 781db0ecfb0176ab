from ucomm.collectives.tasks.team cimport Team


cdef class Comm:
    cdef Team team  # None once freed
    cdef readonly int rank
    cdef readonly int size
    cdef readonly int local_rank
    cdef object __weakref__

    cdef int adopt(self, Team team) except -1
    cdef int refuse_use(self) except -1


cdef inline Team team_of(Comm comm):
    if comm.team is None:
        comm.refuse_use()
    return comm.team
