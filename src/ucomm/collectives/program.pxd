cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.collective cimport Collective
from ucomm.collectives.queue cimport Task
from ucomm.collectives.team cimport SETTLED, Team


@cython.final
cdef class Program(Collective):
    cdef Task state
    cdef object steps
    cdef object value
    cdef object failure
    cdef int64_t disputed  # the sequence number of the step that a disagreement has ended


cdef Program new_program(Team team, int kind, int root, steps)
cdef Collective start_carefully(Collective request)


cdef inline bint is_ready(Collective request) noexcept:
    """Whether the request can simply be planned and submitted."""
    return (
        request.team.segment_state == SETTLED and request.team.given_up is None
        and not request.team.queue.engine.leaving and type(request) is not Program)


cdef inline Collective start(Collective request):
    """Put a collective into its communicator's queue. Returns the request to wait for."""
    if not is_ready(request):
        return start_carefully(request)
    request.plan()
    request.submit(NULL)
    return request
