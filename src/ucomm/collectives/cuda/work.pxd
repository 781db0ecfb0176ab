cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.stream_scope cimport Scope
from ucomm.core.cuda.arena cimport Arena
from ucomm.core.cuda.completion cimport Completion
from ucomm.core.cuda.driver cimport Device
from ucomm.core.cuda.nccl.communicator cimport NcclComm


cdef enum:  # where a call's work ends so far
    NOWHERE
    AT_DONE  # with the leader's, in this rank's last handoff
    ON_STREAM


@cython.final
@cython.no_gc_clear
cdef class TeamGpu:
    cdef Device device
    cdef int route  # negative until the ranks have compared their GPUs
    cdef bint leader_is_local
    cdef NcclComm nccl
    cdef void* streams[2]  # for ordinary calls, and for a capture
    cdef object arena  # a weak reference
    cdef object waiting_calls  # pauses, each until the call before it is enqueued
    cdef bint is_enqueueing
    cdef object last_call  # until it is enqueued

    cdef void* own_stream(self, bint in_graph) except NULL


@cython.final
@cython.no_gc_clear
cdef class Work:
    cdef Team team
    cdef TeamGpu gpu
    cdef Scope scope
    cdef Device device
    cdef void* stream
    cdef size_t callers_stream  # which is to wait for the work, when that is enqueued; or 0
    cdef bint in_graph
    cdef bint stream_waits  # for all of the work, since the host may not
    cdef Py_ssize_t ordered_arrays  # how many of the scope's
    cdef list events  # that the stream has yet to wait for
    cdef bint keeps_arrays
    cdef object thread
    cdef list earlier  # the thread's calls on other communicators that were not yet enqueued
    cdef object is_passed  # an Event for when a nonblocking call is enqueued, or overtaken
    cdef int end
    cdef Completion completion

    cdef int note_arrays(self) except -1
    cdef int await_arrays(self) except -1
    cdef Collective take_turn(self)
    cdef int pass_turn(self) except -1
    cdef int hand_back_arrays(self) except -1
    cdef Arena take_arena(self, int64_t nbytes)
    cdef int mark_end(self) except -1


cdef Work new_work(Team team, Scope scope, Device device)
