"""The request of a collective on device arrays.

It leaves its communicator's queue as soon as its work is enqueued, so that later calls can follow
it onto the stream. It completes when the GPU has finished; or at once, if the caller's stream waits
for the work instead of the host.
"""

cimport cython

from ucomm.collectives.base.queue cimport Task
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.cuda.work cimport CollWork, new_work
from ucomm.collectives.tasks.composite cimport Composite, open_composite
from ucomm.collectives.tasks.request cimport Collective, Exchange, Reduction
from ucomm.core.buffers.stream_scope cimport Scope
from ucomm.core.cuda.completion cimport CompletionQueue, FlagPoll, GpuCompletion, error_of
from ucomm.core.cuda.driver cimport Device, device_of_stream
from ucomm.core.cuda.pointer_info cimport DeviceBuffer
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.transport.engine cimport (
    DONE, Completion, complete, is_pending, lock, unlock_after_change)
from ucomm.core.worker.request cimport NEVER, Request, before_returning

from ucomm.collectives.cuda.protocol import run_call
from ucomm.core.arrays.device_arrays import streams_for


@cython.final
@cython.internal
cdef class EnqueueRequest(Request):
    """A request that finishes when a call's work is all enqueued."""

    cdef GpuCall call

    cdef str describe(self):
        return self.call.describe()

    cdef list wait_for_edges(self):
        return self.call.wait_for_edges()

    cdef int on_blocked(self) except -1:
        return self.call.on_blocked()


@cython.final
cdef class GpuCall(Composite):
    """A collective that tries the GPU routes, and falls back to the host's algorithm."""

    cdef CollWork work  # None once everything is enqueued
    cdef GpuCompletion completion
    cdef size_t callers_stream  # this and the next are copied from `work`
    cdef bint stream_waits
    cdef Completion finishing  # the end of the GPU work; `state.operation` ends with enqueueing
    cdef FlagPoll poll

    cdef void submit(self, Task* before) noexcept:
        self.work.gpu.last_call = self
        Composite.submit(self, before)

    cdef int conclude(self) except -1:
        """After the last step: let the next call enqueue, and arrange for this one to complete."""
        cdef GpuCompletion completion = self.completion
        cdef CollWork work = self.work
        self.work = None
        try:
            work.mark_end()
            if has_work(completion) and self.stream_waits and (
                    <void*>self.callers_stream != work.stream):
                with work.device:
                    completion.record_event()
        except Exception as error:
            self.failure = self.failure or error
        (<CompletionQueue>self.team.stream_work()).add(completion)
        Composite.conclude(self)
        if work.gpu.last_call is self:
            work.gpu.last_call = None
        work.pass_turn()
        if self.callers_stream or self.failure is not None:
            lock(self.worker.engine)
            complete(self.worker.engine, self.operation, DONE)
            unlock_after_change(self.worker.engine)
        else:
            completion.poll(&self.poll, self.operation)
        return 0

    def await_enqueueing(self, double deadline):
        """Wait until the work is enqueued; after a fallback to the host, until it has finished."""
        cdef EnqueueRequest wait
        if is_pending(&self.state.operation):
            wait = EnqueueRequest.__new__(EnqueueRequest)
            wait.call, wait.worker, wait.operation = self, self.worker, &self.state.operation
            try:
                wait.await_outcome(deadline)
            finally:
                before_returning(self.worker)

    cdef bint order_on(self, size_t stream, double deadline) except -1:
        self.await_enqueueing(deadline)
        if self.failure is not None or not self.stream_waits or not has_work(self.completion) or (
                self.completion.is_released or self.completion.failure()):
            return False
        if <void*>stream != self.completion.stream:
            with self.completion.device:
                self.completion.record_event()
                self.completion.order_before(<void*>stream)
        self.result = self.value
        return True

    cdef object run(self, double deadline):
        self.finish(deadline)
        if self.callers_stream:
            self.order_on(self.callers_stream, deadline)
        return self.finalize()

    cdef Request release_to_caller(self):
        if self.callers_stream:  # a capture may have ended before anybody else could enqueue
            self.finish(NEVER)
            self.order_on(self.callers_stream, NEVER)
        return Request.release_to_caller(self)

    cdef object finalize(self):
        cdef CompletionQueue outstanding = self.team.outstanding
        outstanding.retire()
        result = Composite.finalize(self)
        if not self.callers_stream and self.completion.failure():
            outstanding.has_raised = True
            raise error_of(kind_name(self.state.signature.kind), self.completion.failure(),
                           self.team.queue.rank)
        return result

    cdef list wait_for_edges(self):
        return Composite.wait_for_edges(self) if is_pending(&self.state.operation) else None

    cdef str describe(self):
        text = Composite.describe(self)
        if is_pending(self.operation) and not is_pending(&self.state.operation):
            return f"{text}, waiting for the GPU"
        return text


cdef inline bint has_work(GpuCompletion completion) noexcept:
    return completion.flag != NULL or completion.graph_destroyed != NULL


cdef Device device_of(Collective request, Scope scope):
    """Return the device of the call's first device array; None if the call belongs on the host.

    A rank without any data uses the device of its ``stream=``.
    """
    cdef BufferView* views
    cdef int count, index
    if scope.device_arrays_seen:
        return (<DeviceBuffer>scope.device_arrays_seen[0]).device
    if request.is_composite:
        request = (<Composite>request).subject
    if request is None:
        return None
    if type(request) is Reduction:
        views, count = &(<Reduction>request).state.input, 2  # which the output follows
    else:
        views, count = (<Exchange>request).state.views, (<Exchange>request).state.capacity
    for index in range(count):
        if views[index].mem_info != NULL:
            return (<DeviceBuffer>views[index].mem_info.owner).device
    for index in range(count):
        if views[index].descriptor.nbytes:
            return None
    cdef Device device = device_of_stream(<void*>scope.stream)
    request.destination = device.gpu.ordinal, streams_for(scope.stream)
    return device


def on_gpus(Collective request, Scope scope):
    """Wrap a collective in a ``GpuCall``, unless it has only host data. ``scope`` may be None."""
    if scope is None:
        scope = Scope.__new__(Scope)
    cdef Device device = device_of(request, scope)
    if device is None:
        return request
    cdef GpuCall call = GpuCall.__new__(GpuCall)
    cdef CollWork work = new_work(request.team, scope, device)
    open_composite(call, request.team, 0, -1, run_call(work, request))
    call.state.signature = request.task.signature
    call.operation = &call.finishing
    call.work, call.completion = work, work.completion
    call.callers_stream, call.stream_waits = work.callers_stream, work.stream_waits
    return call
