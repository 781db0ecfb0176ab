cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Queue
from ucomm.collectives.sched.compiled cimport CompiledSchedule
from ucomm.core.transport.engine cimport Peer
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport Worker


cdef enum:  # the state of a team's shared segments
    UNTRIED
    BEING_SET_UP
    SETTLED

cdef enum:  # what runs an algorithm
    BY_SCHEDULE
    BY_SHM
    BY_SHM_SLICES


@cython.final
cdef class Algorithm:
    cdef readonly str collective
    cdef readonly str name
    cdef readonly int64_t calls
    cdef int runner
    cdef int number
    cdef dict schedules


@cython.final
cdef class Choice:
    cdef int64_t up_to
    cdef Algorithm algorithm
    cdef Choice otherwise


@cython.final
@cython.no_gc_clear
cdef class Team:
    cdef Queue queue
    cdef Peer** remote_peers  # whom point-to-point ranks refer to
    cdef int remote_size
    cdef int segment_state
    cdef bint votes  # on large reductions, because some rank has a CUDA driver
    cdef readonly Worker worker
    cdef readonly object job
    cdef readonly tuple slots
    cdef readonly tuple hosts
    cdef readonly dict forced
    cdef dict algorithms
    cdef list choices
    cdef list deferred
    cdef int64_t last_call  # its number among all teams' calls
    cdef void* given_up  # identifies a request that is yet to be waited for, which keeps the team
    cdef dict testimony  # of the ranks, about the disagreement that has revoked the team
    cdef int shrinks
    cdef Request given_up_shrink
    cdef object outstanding  # its work on streams; None until there is any
    cdef object devices  # what its collectives know of the ranks' GPUs; likewise
    cdef object __weakref__

    cdef object stream_work(self)
    cdef int synchronize(self, double deadline) except -1
    cdef int finish_stream_work(self) except -1
    cdef int count_route(self, int family, str name) except -1
    cdef Team of_ranks(self, ranks, context)
    cdef Algorithm named(self, int family, str name)
    cdef Choice list_choices(self, int family, bint ordered)
    cdef CompiledSchedule schedule(self, Algorithm algorithm, key)


cdef inline Algorithm choose(Team team, int family, int64_t nbytes, bint ordered):
    cdef Choice choice = <Choice>team.choices[2 * family + ordered]
    if choice is None:
        choice = team.list_choices(family, ordered)
    while nbytes > choice.up_to:
        choice = choice.otherwise
    return choice.algorithm
