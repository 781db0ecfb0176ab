"""Tracks work that a call has enqueued on a stream, and keeps its resources until it finishes.

The stream ends the work by writing a flag in host memory, so testing for completion costs no driver
call. After a sticky CUDA error the flag is never written, so the housekeeping thread asks the
driver about those.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from ucomm.core.cuda.driver cimport (
    RELAXED, Device, cuda, enter_context, is_capturing, leave_context, new_event, require)
from ucomm.core.cuda.handoff cimport Handoff, acquire_flags, failure_code, release_flags, write_flag
from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.sys.system cimport load_acquire, store_release
from ucomm.core.transport.engine cimport (
    ABANDONED, DEVICE_FAILED, DISAGREED, DONE, PEER_DEVICE_FAILED, Completion, ProgressHook,
    complete, lock, unlock_after_change)
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.request cimport failure as request_failure
from ucomm.core.worker.worker cimport Worker

import weakref
from collections import deque
from itertools import islice

from ucomm.core.cuda import driver, housekeeping
from ucomm.errors import ClosedError

cdef enum:
    NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    MOVE = 1  # CU_GRAPH_USER_OBJECT_MOVE

# all completion queues of the process, by id
cdef object all_queues = weakref.WeakValueDictionary()


cdef object error_of(str call, int64_t cause, int own_rank):
    """Return the exception for a failure code from ``failure_code``."""
    cdef int64_t outcome = cause >> 32
    cdef int rank = <int>cause
    if outcome in (ABANDONED, DISAGREED):
        return ClosedError(f"{call}: rank {rank} has revoked the communicator")
    if outcome == DEVICE_FAILED and rank != own_rank:
        outcome = PEER_DEVICE_FAILED
    return request_failure(call, outcome, rank)


cdef bint advance_poll(ProgressHook* hook) noexcept nogil:
    """Progress hook: complete the operation once its flag is set or the device has faulted."""
    cdef FlagPoll* poll = <FlagPoll*>hook
    if load_acquire(poll.flag) < poll.value and not load_acquire(&poll.gpu.faulted):
        poll.engine.polls_device = True
        return False
    detach(&hook.link)
    complete(poll.engine, poll.operation, DONE)
    return True


cdef void on_graph_destroyed(void* flag) noexcept nogil:
    """Called by the driver when the graph is destroyed."""
    store_release(<int64_t*>flag, True)


@cython.final
cdef class GpuCompletion:
    """The work that one call has enqueued on a stream, and the resources that it needs.

    As it enqueues, the caller marks the end of the work with one of the ``end_`` methods, with the
    context current. Then it adds this to a ``CompletionQueue``, which releases it when it is done.
    """

    def __dealloc__(self):
        if self.event != NULL and enter_context(self.device.gpu):
            cuda.destroy_event(self.event)
            leave_context()

    cdef int end_at_marker(self) except -1:
        """End the work after what is on the stream now, by having the stream write a flag."""
        if self.marker is not None:
            release_flags(self.marker)
        self.marker = acquire_flags(False)
        try:
            write_flag(self.stream, &self.marker.on_device.ready, self.marker.ref.value)
        except Exception:
            with nogil:  # or the work could still run after its call has raised
                cuda.sync_stream(self.stream)
            raise
        self.marker.is_written = True
        self.flag, self.value = &self.marker.slot.ready, self.marker.ref.value
        return 0

    cdef int end_at_done(self) except -1:
        """End the work when the leader of this rank's last handoff signals DONE."""
        cdef Handoff handoff = self.handoffs[len(self.handoffs) - 1]
        self.flag, self.value = &handoff.flags.slot.done, handoff.flags.ref.value
        return 0

    cdef int end_with_graph(self) except -1:
        """End the work when the graph being captured is destroyed, as it can replay until then."""
        cdef void* graph
        cdef void* user_object
        cdef uint64_t identity
        cdef int status
        if self.graph_destroyed != NULL:
            return 0
        require(cuda.capture_info(self.stream, &status, &identity, &graph, NULL, NULL),
                "cuStreamGetCaptureInfo")
        cdef int64_t* flag = <int64_t*>calloc(1, sizeof(int64_t))
        if flag == NULL:
            raise MemoryError()
        require(cuda.create_user_object(
            &user_object, flag, on_graph_destroyed, 1, NO_DESTRUCTOR_SYNC), "cuUserObjectCreate")
        require(cuda.retain_user_object(graph, user_object, 1, MOVE), "cuGraphRetainUserObject")
        self.graph_destroyed = flag
        return 0

    cdef int record_event(self) except -1:
        """Record the event for ``order_before``. The stream must be ordered after all the work."""
        if self.event == NULL:
            self.event = new_event(self.stream)
        return 0

    cdef int order_before(self, void* stream) except -1:
        """Make a stream wait for the work. For another stream, call ``record_event`` first."""
        if stream != self.stream and not self.is_finished():
            with self.device:
                if self.graph_destroyed == NULL and is_capturing(stream):
                    raise BufferError(
                        "a stream that is being captured cannot wait for a call from outside its "
                        "CUDA graph; wait for the request before the capture")
                require(cuda.wait_for_event(stream, self.event, 0), "cuStreamWaitEvent")
        return 0

    cdef bint is_finished(self) noexcept:
        if self.is_released:
            return True
        if self.graph_destroyed != NULL:
            return load_acquire(self.graph_destroyed)
        return self.flag == NULL or load_acquire(self.flag) >= self.value or self.device.gpu.faulted

    cdef void poll(self, FlagPoll* poll, Completion* operation) noexcept:
        """Have the engine complete ``operation`` when the work ends.

        Both structs must outlive it.
        """
        poll.engine, poll.operation, poll.gpu = self.worker.engine, operation, self.device.gpu
        poll.flag, poll.value = self.flag, self.value
        poll.hook.advance, poll.hook.announce_sleep = advance_poll, NULL
        lock(poll.engine)
        if self.flag == NULL or self.is_finished():
            complete(poll.engine, operation, DONE)
        else:
            insert_before(&poll.engine.hooks, &poll.hook.link)
        unlock_after_change(poll.engine)

    cdef int64_t failure(self) noexcept:
        """Return the work's failure code, or 0. The answer is final once the work has finished."""
        cdef Handoff handoff
        cdef int64_t found = self.final_failure
        if self.is_released:
            return found
        if self.device.gpu.faulted:
            found = failure_code(DEVICE_FAILED, self.rank)
        for handoff in self.handoffs:
            found = found or handoff.failure()
        return found or (0 if self.nccl_failure == NULL else load_acquire(self.nccl_failure))

    cdef int release(self) except -1:
        """Save the failure code, and let go of the flags, IPC mappings and arrays."""
        cdef Handoff handoff
        if self.is_released:
            return 0
        self.final_failure = self.failure()
        self.is_released = True
        free(self.graph_destroyed)
        self.graph_destroyed = NULL
        # This may free an array, which outside relaxed mode would invalidate a graph capture.
        cdef int mode = RELAXED
        cuda.exchange_capture_mode(&mode)
        try:
            for handoff in self.handoffs:
                handoff.release()
            if self.marker is not None:
                release_flags(self.marker)
            if self.final_failure and self.monitor is not None:
                self.monitor.check_health()
            self.marker = self.handoffs = self.kept = self.monitor = None
        finally:
            cuda.exchange_capture_mode(&mode)
        return 0


cdef GpuCompletion new_completion(Worker worker, Device device, void* stream, int rank):
    """Create a completion without work. ``rank`` is this process's, for error messages."""
    cdef GpuCompletion completion = GpuCompletion.__new__(GpuCompletion)
    completion.worker, completion.device, completion.stream = worker, device, stream
    completion.rank, completion.handoffs, completion.kept = rank, [], []
    return completion


@cython.final
@cython.internal
cdef class SynchronizeRequest(Request):
    """A request that finishes with one completion, for ``Comm.synchronize``."""

    cdef Completion finishing
    cdef FlagPoll poll

    cdef object finalize(self):
        return None

    cdef str describe(self):
        return "synchronize, with work still queued on a stream"


@cython.final
cdef class CompletionQueue:
    """A communicator's unfinished GPU work, including what CUDA graphs may still replay.

    A call that is ordered on a stream returns before its work runs, so it cannot raise a failure of
    that work. The first one is kept here for a later call to raise.
    """

    def __cinit__(self):
        self.pending, self.graphs = deque(), []
        all_queues[id(self)] = self

    cdef int add(self, GpuCompletion completion) except -1:
        """Take over a completion whose work is all enqueued."""
        (self.pending if completion.graph_destroyed == NULL else self.graphs).append(completion)
        housekeeping.schedule(self.check_and_retire)
        return 0

    cdef int retire(self) except -1:
        """Release the finished completions at the front of the queue."""
        while self.pending and (<GpuCompletion>self.pending[0]).is_finished():
            release(self, self.pending.popleft())
        return 0

    cdef int64_t failure(self) except -1:
        """Return the code of the first failure in any of the work, or 0."""
        self.retire()
        return self.first_failure

    def check_and_retire(self):
        """Housekeeping task: check for failures, and release all that has finished.

        Returns whether any work is left.
        """
        cdef GpuCompletion completion
        if self.graphs or (self.pending and not (<GpuCompletion>self.pending[0]).is_finished()):
            completion = (self.graphs or self.pending)[0]
            with nogil:  # a program that waits in CUDA makes no progress, and misses failures
                drive(completion.worker.engine)
            driver.check_for_faults()
            monitors = filter(None, [completion.monitor for completion in self.pending])
            of_graphs = [completion.monitor for completion in self.graphs]
            for monitor in [*islice(monitors, 1), *of_graphs]:
                if monitor is not None:
                    monitor.check_health()
        for completion in [*self.pending, *self.graphs]:
            if completion.is_finished():
                # On a thread without a context, freeing an array could start one on device 0.
                is_entered = enter_context(completion.device.gpu)
                try:
                    release(self, completion)
                finally:
                    if is_entered:
                        leave_context()
            elif completion.graph_destroyed != NULL:
                self.first_failure = self.first_failure or completion.failure()
        self.retire()
        self.graphs[:] = [completion for completion in self.graphs if not completion.is_released]
        return bool(self.pending or self.graphs)

    def synchronize(self, int rank, double deadline):
        """Wait for all work outside graphs, and raise the first failure. ``rank`` is our own."""
        cdef GpuCompletion completion
        cdef SynchronizeRequest request
        for completion in list(self.pending):
            if not completion.is_finished():
                request = SynchronizeRequest.__new__(SynchronizeRequest)
                request.worker, request.operation = completion.worker, &request.finishing
                completion.poll(&request.poll, request.operation)
                request.run(deadline)
        self.check_and_retire()
        if self.first_failure:
            self.has_raised = True
            raise error_of("synchronize", self.first_failure, rank)


cdef int retire_everywhere() except -1:
    """Release the finished work of all communicators.

    Its IPC mappings could keep a peer's new allocation at the same address from being mapped.
    """
    for reference in all_queues.valuerefs():
        if (outstanding := reference()) is not None:
            (<CompletionQueue>outstanding).retire()
    return 0


cdef int release(CompletionQueue outstanding, GpuCompletion completion) except -1:
    completion.release()
    outstanding.first_failure = outstanding.first_failure or completion.final_failure
    return 0
