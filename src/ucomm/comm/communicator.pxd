from ucomm.collectives.tasks.team cimport Team
from ucomm.comm.message_comm cimport MessageComm, team_of
from ucomm.core.buffers.stream_scope cimport Scope, handle_of, new_scope


cdef class Comm(MessageComm):
    cdef readonly int local_rank
    cdef object __weakref__

    cdef int adopt(self, Team team) except -1


cdef inline Scope collective_scope(Comm comm, stream, bint blocking):
    """The scope to parse a collective's arguments in. Keep it until the request has started."""
    if team_of(comm).queue.engine.current_device != NULL:
        return new_scope(stream, blocking)
    if stream is not None:
        handle_of(stream)  # which is checked, though there is no GPU
    return None
