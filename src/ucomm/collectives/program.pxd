cimport cython

from ucomm.collectives.collective cimport Collective
from ucomm.collectives.queue cimport Task
from ucomm.collectives.team cimport SETTLED, Team
from ucomm.core.worker cimport require_open


@cython.final
cdef class Program(Collective):
    cdef Task state
    cdef object steps
    cdef object value
    cdef object failure


cdef Program new_program(Team team, int kind, int root, steps)
cdef Collective start_carefully(Collective request)


cdef inline Collective start(Collective request):
    """Put a collective into its communicator's queue. Returns the request to wait for."""
    require_open(request.worker)
    if (request.team.segment_state != SETTLED or request.team.given_up is not None
            or type(request) is Program):
        return start_carefully(request)
    request.plan()
    request.submit(NULL)
    return request
