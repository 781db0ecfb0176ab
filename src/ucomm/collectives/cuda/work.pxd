cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport StagingBuffer
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.stream_scope cimport Scope
from ucomm.core.cuda.completion cimport GpuCompletion
from ucomm.core.cuda.driver cimport Device
from ucomm.core.cuda.nccl.communicator cimport NcclComm

cdef enum:  # where the work ends that was enqueued since the last `mark_end`
    NOWHERE  # there is none
    AT_DONE  # at the leader's DONE, in this rank's last handoff
    ON_STREAM  # at the present end of the stream


@cython.final
@cython.no_gc_clear
cdef class TeamGpu:
    cdef Device device
    cdef int route  # a `Route`; negative until the ranks have compared their GPUs
    cdef bint leader_is_local  # rank 0 is in this process
    cdef NcclComm nccl
    cdef void* streams[2]  # its own: for ordinary calls, and for graph captures
    cdef object staging  # a weak reference to the last staging buffer
    cdef object waiting_calls  # a LocalWait for each call that awaits its turn
    cdef bint is_enqueueing  # some call has the turn
    cdef object last_call  # the latest GpuCall, until it is enqueued

    cdef void* own_stream(self, bint in_graph) except NULL


@cython.final
@cython.no_gc_clear
cdef class CollWork:
    cdef Team team
    cdef TeamGpu gpu
    cdef Scope scope
    cdef Device device
    cdef void* stream
    cdef size_t callers_stream  # is made to wait for the work, instead of the host; or 0
    cdef bint in_graph  # the call is being captured in a CUDA graph
    cdef bint stream_waits  # `stream` must be ordered after all the work, as the host may not wait
    cdef Py_ssize_t ordered_arrays  # how many of the scope's arrays `streams_of` has seen
    cdef list events  # that the stream has yet to wait for
    cdef bint keeps_arrays  # the completion must keep them alive
    cdef object thread  # that made the call
    cdef list earlier  # that thread's calls on other communicators that were not yet enqueued
    cdef object enqueued  # an Event, set when a nonblocking call is enqueued or overtaken
    cdef int end  # NOWHERE, AT_DONE or ON_STREAM
    cdef GpuCompletion completion

    cdef int record_arrays(self) except -1
    cdef int await_arrays(self) except -1
    cdef Collective take_turn(self)
    cdef int pass_turn(self) except -1
    cdef int hand_back_arrays(self) except -1
    cdef StagingBuffer take_staging_buffer(self, int64_t nbytes)
    cdef int mark_end(self) except -1


cdef CollWork new_work(Team team, Scope scope, Device device)


cdef Collective until_finished(Team team, GpuCompletion completion)
cdef Collective in_background(Team team, function)
