cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.cuda.operands cimport Operands, StagingBuffer
from ucomm.collectives.cuda.route_agreement cimport RouteAgreement, RouteSummary
from ucomm.collectives.tasks.request cimport Collective, Exchange
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Scope
from ucomm.core.cuda.completion cimport GpuCompletion
from ucomm.core.cuda.driver cimport Device
from ucomm.core.cuda.handoff cimport Handoff
from ucomm.core.cuda.nccl.nccl cimport NcclComm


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


@cython.final
cdef class GpuAttempt:
    cdef CollWork work
    cdef Operands operands
    cdef RouteSummary summary  # this rank's summary, and after an agreement that of all ranks
    cdef RouteAgreement agreement  # the latest agreement; None before the first
    cdef bint owes_result  # this is rank 0, and the others await the result
    cdef Handoff handoff  # that this rank has offered, until the result arrives
    cdef bytes saved_receives  # the receive buffers as they were before `allocate_receives`
    cdef bint is_unable  # this rank could not get device memory for them
    cdef bint is_refused  # its error leaves no rank in mid-call, so nothing is revoked


cdef void clear_summary(GpuAttempt attempt) noexcept
cdef RouteAgreement start_agreement(GpuAttempt attempt, bytes message)
cdef int read_summary(GpuAttempt attempt) except -1
cdef int broadcast_result(GpuAttempt attempt, bytes message) except -1
cdef int revoke(Team team, int64_t cause, bint from_current) except -1
cdef Exchange descriptor_exchange(Exchange request)
cdef bytes allocate_receives(Exchange request, Exchange described)
cdef void restore_receives(Exchange request, bytes saved) noexcept
