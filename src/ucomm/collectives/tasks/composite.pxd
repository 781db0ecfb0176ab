from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Task
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport SET_UP, Team


cdef class Composite(Collective):
    cdef Task state
    cdef object steps
    cdef object value
    cdef object failure
    cdef int64_t disputed  # the sequence number of the step that a disagreement has ended
    cdef Collective subject  # the one collective that it carries out, in steps; or None

    cdef int conclude(self) except -1


cdef int open_composite(Composite composite, Team team, int kind, int root, steps) except -1
cdef Collective consider_gpus(Collective request)
cdef Composite new_composite(Team team, int kind, int root, steps)
cdef Collective start_after_setup(Collective request)


cdef inline bint is_ready(Collective request) noexcept:
    """Whether the request can simply be planned and submitted."""
    return (request.team.segment_state == SET_UP and request.team.given_up == NULL
            and not request.team.queue.engine.leaving and not request.is_composite)


cdef inline Collective start(Collective request):
    """Post a task: plan it and put it in its team's queue. Returns the request to wait for."""
    if request.team.queue.engine.current_device != NULL:
        request = consider_gpus(request)
    if not is_ready(request):
        return start_after_setup(request)
    request.plan()
    request.submit(NULL)
    return request
