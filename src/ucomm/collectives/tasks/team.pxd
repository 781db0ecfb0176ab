cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport CollQueue, Task
from ucomm.collectives.base.signature cimport FAMILIES
from ucomm.collectives.sched.executor cimport CompiledSchedule
from ucomm.core.transport.engine cimport Peer
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport Worker


cdef enum:  # the state of a team's shared segments
    UNTRIED
    BEING_SET_UP
    SET_UP


@cython.final
cdef class Algorithm:
    cdef str collective
    cdef str name
    cdef int64_t calls
    cdef bint by_schedule  # and not on shared memory
    cdef bint (*reduce_in_memory)(Task* task) noexcept nogil  # advances a reduction otherwise
    cdef bint keeps_order
    cdef int number
    cdef dict schedules


cdef enum:
    MAX_SIZE_RANGES = 6

cdef struct SizeRange:
    int64_t up_to  # bytes
    PyObject* algorithm  # which the team's `algorithms` keeps; NULL until the table is read


@cython.final
@cython.no_gc_clear
cdef class Team:
    cdef CollQueue queue
    cdef Peer** remote_peers  # whom point-to-point ranks refer to
    cdef int remote_size
    cdef int segment_state
    cdef bint compares_memory_types  # before large reductions, because some rank has a CUDA driver
    cdef bint widens_halves  # see ``selection.widens_halves``
    cdef readonly Worker worker
    cdef readonly object job
    cdef readonly tuple peer_indexes
    cdef readonly tuple hosts
    cdef readonly dict forced
    cdef dict algorithms
    cdef SizeRange size_ranges[<int>FAMILIES][2][MAX_SIZE_RANGES]  # by family, and by `ordered`
    cdef list deferred
    cdef int64_t last_call  # its number among all teams' calls
    cdef void* given_up  # identifies a request that is yet to be waited for, which keeps the team
    cdef dict mismatch_reports  # what each rank called, in the mismatch that revoked the team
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
    cdef int read_table(self, int family, bint ordered) except -1
    cdef CompiledSchedule schedule(self, Algorithm algorithm, key)


cdef inline Algorithm choose(Team team, int family, int64_t nbytes, bint ordered):
    """Return the algorithm that the selection table gives for a call of this size."""
    cdef const SizeRange* size_range = team.size_ranges[family][ordered]
    if size_range.algorithm == NULL:
        team.read_table(family, ordered)
    while nbytes > size_range.up_to:
        size_range += 1
    return <Algorithm>size_range.algorithm


cdef void count_refusal(Team team) noexcept
cdef void record_call(Team team) noexcept
