"""The state of one collective call on the GPUs, and the steps that all routes share."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ucomm.collectives.base.queue cimport (
    NOBODY, CollQueue, Task, child_count, fail, fail_from_next, first_child, parent_of)
from ucomm.collectives.base.signature cimport SETUP
from ucomm.collectives.cuda.operands cimport Operands, StagingBuffer, staging_buffer_for
from ucomm.collectives.cuda.route_agreement cimport RouteAgreement, RouteSummary, new_agreement
from ucomm.collectives.tasks.request cimport Collective, Exchange, bind, incoming, open_table
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, Scope, new_recv_buffer
from ucomm.core.cuda.completion cimport FlagPoll, GpuCompletion, new_completion
from ucomm.core.cuda.driver cimport (
    NON_BLOCKING, PER_THREAD_STREAM, Device, cuda, enter_context, is_capturing, leave_context,
    new_event, require)
from ucomm.core.cuda.pointer_info cimport DeviceBuffer
from ucomm.core.datatype.view cimport (
    ON_DEVICE, BufferView, Descriptor, alloc_recv_buffer, copy_descriptor, describe_bytes, fits,
    release_view, take_over)
from ucomm.core.transport.engine cimport DONE, complete, lock, unlock_after_change
from ucomm.core.worker.worker cimport require_endpoint

import functools
import threading
import weakref
from collections import deque

from ucomm.collectives.cuda.routes import Route
from ucomm.core.cuda.nccl.nccl import await_destruction


# Chooses the stream that a collective runs on, and orders it with the caller's streams.
#
# A blocking call runs on the caller's stream, and so does any call in a graph capture. A
# nonblocking call runs on the communicator's own stream, which first waits for the caller's. So
# does a call on a per-thread default stream, since another thread may be the one to enqueue its
# work.
#
# A communicator's calls enqueue one at a time. Otherwise one call's work could end up behind the
# next call's wait for its inputs.

cdef int CUDA_IPC = Route.CUDA_IPC
cdef dict latest_calls = {}  # the last call not yet enqueued, by TeamGpu, where NCCL may be used


@cython.final
@cython.no_gc_clear
cdef class TeamGpu:
    """A communicator's state for collectives on one of this rank's devices."""

    def __dealloc__(self):
        cdef void* stream
        if (self.streams[0] or self.streams[1]) and enter_context(self.device.gpu):
            for stream in self.streams:
                if stream != NULL:
                    cuda.destroy_stream(stream)
            leave_context()

    def await_enqueueing(self, double deadline):
        """Wait until all calls made so far are enqueued."""
        if self.last_call is not None:
            self.last_call.await_enqueueing(deadline)

    def leave(self):
        """Destroy the NCCL communicator at exit. Any later call uses the host's algorithms."""
        self.route, self.nccl = Route.MESSAGES, None
        await_destruction()

    cdef void* own_stream(self, bint in_graph) except NULL:
        """Return the communicator's own stream, which is created on first use."""
        if self.streams[in_graph] == NULL:
            require(cuda.create_stream(&self.streams[in_graph], NON_BLOCKING), "cuStreamCreate")
        return self.streams[in_graph]


cdef TeamGpu gpu_of(Team team, Device device):
    """Return the team's state for this device. A change of device starts afresh."""
    cdef TeamGpu gpu = team.devices
    if gpu is None or gpu.device is not device:
        gpu = team.devices = TeamGpu.__new__(TeamGpu)
        gpu.device, gpu.route, gpu.waiting_calls = device, -1, deque()
    return gpu


cdef set streams_of(CollWork work):
    """Return the streams of the arrays that the scope has listed since the last call.

    Arrays on other devices record events instead.
    """
    cdef DeviceBuffer device_buffer
    cdef set streams = set()
    cdef list device_arrays_seen = work.scope.device_arrays_seen or []
    for device_buffer in device_arrays_seen[work.ordered_arrays:]:
        if device_buffer.device is not work.device:
            device_buffer.record_events()
        elif device_buffer.events_deferred:
            streams.update(device_buffer.streams)
    work.ordered_arrays = len(device_arrays_seen)
    return streams


cdef int record_events(CollWork work, set streams) except -1:
    """Record events for the work to wait for, except across the border of a graph capture."""
    cdef size_t stream
    for stream in streams:
        if <void*>stream != work.stream and work.in_graph == is_capturing(<void*>stream):
            work.events.append(<size_t>new_event(<void*>stream))
    return 0


@cython.final
@cython.no_gc_clear
cdef class CollWork:
    """The GPU work of one collective call: its stream, what that waits for, and its completion."""

    def __dealloc__(self):
        if self.events and enter_context(self.device.gpu):
            for event in self.events:
                cuda.destroy_event(<void*><size_t>event)
            leave_context()

    cdef int record_arrays(self) except -1:
        """Record events for the arrays that were allocated after the call began."""
        with self.device:
            record_events(self, streams_of(self))
        return 0

    cdef int await_arrays(self) except -1:
        """Make the stream wait for the work that was queued on the arrays' streams."""
        cdef void* event
        cdef int status
        while self.events:
            with self.device:
                event = <void*><size_t>self.events.pop()
                status = cuda.wait_for_event(self.stream, event, 0)
                require(cuda.destroy_event(event), "cuEventDestroy")
                require(status, "cuStreamWaitEvent")
        return 0

    cdef Collective take_turn(self):
        """Return a step that waits until earlier calls are enqueued; None if they are already."""
        cdef Collective wait_step = None
        if self.gpu.is_enqueueing:
            wait_step = new_local_wait(self.team)
            self.gpu.waiting_calls.append(wait_step)
        self.gpu.is_enqueueing = True
        if self.enqueued is not None:
            latest_calls[self.gpu] = self
        return wait_step

    cdef int pass_turn(self) except -1:
        """Let the next call enqueue, now that this one has."""
        self.earlier = None
        if self.enqueued is not None:
            self.enqueued.set()
            if latest_calls.get(self.gpu) is self:
                del latest_calls[self.gpu]
        self.gpu.is_enqueueing = bool(self.gpu.waiting_calls)
        return end_local_wait(self.gpu.waiting_calls.popleft()) if self.gpu.is_enqueueing else 0

    cdef int hand_back_arrays(self) except -1:
        """Record events on the arrays for the engine, which is to move the data after all."""
        cdef DeviceBuffer device_buffer
        for device_buffer in self.scope.device_arrays_seen or ():
            if device_buffer.events_deferred:
                device_buffer.streams = (<size_t>self.stream,)
                device_buffer.record_events()
        return 0

    cdef StagingBuffer take_staging_buffer(self, int64_t nbytes):
        """Return a staging buffer; None if the pool is exhausted. The context must be current."""
        cdef StagingBuffer staging = staging_buffer_for(
            self.gpu.staging and self.gpu.staging(), self.device, nbytes, self.stream,
            self.in_graph)
        if staging is not None:
            self.gpu.staging = weakref.ref(staging)
            self.completion.kept.append(staging)
        return staging

    cdef int mark_end(self) except -1:
        """Tell the completion where the work that is enqueued so far ends."""
        if self.end == AT_DONE and not self.in_graph:
            self.completion.end_at_done()
        elif self.end != NOWHERE:
            with self.device:
                self.completion.end_with_graph() if self.in_graph else (
                    self.completion.end_at_marker())
        self.end = NOWHERE
        return 0


cdef CollWork new_work(Team team, Scope scope, Device device):
    """Choose the call's stream. It must run on the calling thread, for its default streams."""
    cdef CollWork work = CollWork.__new__(CollWork)
    cdef size_t stream = 0
    cdef DeviceBuffer device_buffer
    cdef CollWork other
    work.team, work.scope, work.device, work.gpu = team, scope, device, gpu_of(team, device)
    work.events = []
    cdef set streams = streams_of(work)
    if scope.stream:
        streams.add(scope.stream)
    with device:
        for stream in streams:
            if is_capturing(<void*>stream):
                work.in_graph = True
                break
        if work.in_graph or (scope.stream and scope.blocking):
            work.callers_stream = stream = stream if work.in_graph else scope.stream
        elif not scope.blocking or len(streams) != 1:
            stream = 0
        work.stream = work.gpu.own_stream(work.in_graph) if stream in (0, PER_THREAD_STREAM) else (
            <void*>stream)
        record_events(work, streams)
    work.stream_waits = work.callers_stream or not scope.blocking
    work.completion = new_completion(team.worker, device, work.stream, team.queue.rank)
    # PyTorch keeps a graph's memory itself, and reuses that of temporaries within it.
    work.keeps_arrays = not (work.in_graph and all([
        device_buffer.is_tensor for device_buffer in scope.device_arrays_seen
        or ()]) and scope.device_arrays_seen)
    work.completion.kept.append(scope if work.keeps_arrays else team)
    if work.gpu.route != CUDA_IPC:
        work.thread = threading.get_ident()
        work.earlier = [
            other for other in latest_calls.values()
            if other.thread == work.thread and other.gpu is not work.gpu
            and other.team.worker is team.worker]
        work.enqueued = None if scope.blocking else threading.Event()
    return work


# Steps that wait for something on this rank


@cython.final
cdef class LocalWait(Collective):
    """A step of a collective that waits for something on this rank, without blocking a thread.

    It never enters the communicator's queue, so the other ranks need not have the same step.
    """

    cdef Task state
    cdef FlagPoll poll
    cdef GpuCompletion completion  # to wait for, or None
    cdef object function  # to call on another thread, or None
    cdef object failure  # what that raised

    cdef int plan(self) except -1:
        if self.function is not None:
            try:
                threading.Thread(target=self.work, name="ucomm-cuda-set-up", daemon=True).start()
            except RuntimeError:  # Python is shutting down
                self.work()
        return 0

    cdef void submit(self, Task* before) noexcept:
        if self.completion is not None:
            self.completion.poll(&self.poll, self.operation)

    def work(self):
        """Thread body: call the function, and end the wait."""
        try:
            self.function()
        except Exception as error:
            self.failure = error
        end_local_wait(self)

    cdef object finalize(self):
        if self.failure is not None:
            raise self.failure


cdef int end_local_wait(Collective wait_step) except -1:
    lock(wait_step.worker.engine)
    complete(wait_step.worker.engine, wait_step.operation, DONE)
    unlock_after_change(wait_step.worker.engine)
    return 0


cdef Collective new_local_wait(Team team):
    """Return a step that lasts until ``end_local_wait``."""
    cdef LocalWait wait_step = LocalWait.__new__(LocalWait)
    bind(wait_step, &wait_step.state, team, SETUP, -1)
    wait_step.state.signature.sequence = -1  # 0 would mean a step that failed before it was queued
    return wait_step


cdef Collective until_finished(Team team, GpuCompletion completion):
    """Return a step that lasts until the GPU has finished this work."""
    cdef LocalWait wait_step = new_local_wait(team)
    wait_step.completion = completion
    return wait_step


cdef Collective in_background(Team team, function):
    """Return a step that calls a blocking function on a thread of its own."""
    cdef LocalWait wait_step = new_local_wait(team)
    wait_step.function = function
    return wait_step


# The state of one attempt to run a collective on the GPUs, and the steps that all routes share.


@cython.final
cdef class GpuAttempt:
    """One rank's attempt to run a reduction or a data movement on the GPUs."""


cdef RouteAgreement start_agreement(GpuAttempt attempt, bytes message):
    """Return the request for a route agreement on the attempt's summary, to be yielded.

    ``message`` goes to rank 0.
    """
    cdef Team team = attempt.work.team
    cdef CollQueue* queue = &team.queue
    cdef int index
    if attempt.agreement is None and attempt.work.gpu.route < 0:
        for index in range(child_count(queue.rank, queue.size)):
            require_endpoint(team.worker, queue.peers[first_child(queue.rank) + index])
        if queue.rank:
            require_endpoint(team.worker, queue.peers[parent_of(queue.rank)])
    attempt.agreement = new_agreement(team, &attempt.summary, message, attempt.agreement is None)
    return attempt.agreement


cdef int read_summary(GpuAttempt attempt) except -1:
    """Adopt the combined summary, after an agreement that no rank has declined."""
    attempt.summary = attempt.agreement.state.summary
    attempt.summary.signature = attempt.operands.request.task.signature
    attempt.owes_result = attempt.work.team.queue.rank == 0
    return 0


cdef int broadcast_result(GpuAttempt attempt, bytes message) except -1:
    """On rank 0, send the agreement's result and a message to all. Elsewhere, do nothing."""
    if attempt.owes_result:
        attempt.agreement.state.summary.flags = attempt.summary.flags
        attempt.agreement.broadcast_result(message)
        attempt.owes_result = False
    return 0


cdef void clear_summary(GpuAttempt attempt) noexcept:
    """Reset this rank's summary for a new agreement."""
    memset(&attempt.summary, 0, sizeof(RouteSummary))
    attempt.summary.signature = attempt.operands.request.task.signature


cdef int revoke(Team team, int64_t cause, bint from_current) except -1:
    """Revoke the communicator's collectives on all ranks, with this failure code.

    ``from_current`` includes the collective that is running, and otherwise it starts with the next.
    """
    lock(team.worker.engine)
    (fail if from_current else fail_from_next)(&team.queue, cause >> 32, <int>cause)
    unlock_after_change(team.worker.engine)
    return 0


def load_kernel(Operands operands):
    """Step: load the reduction kernel, on another thread since that waits for the whole device."""
    name = operands.kernel_name()
    if name is not None and name not in operands.device.kernels:
        yield in_background(
            operands.request.team, functools.partial(operands.device.load_kernel, name))


# Receive buffers for blocks of unknown size. The ranks first run the same data movement on the
# host, with each block's descriptor in its place.


@cython.final
cdef class DescriptorExchange(Exchange):
    """A data movement on the host that sends each block's descriptor in place of its data."""

    cdef bytes table  # a descriptor for each outgoing block, and then for each incoming one

    cdef object finalize(self):
        self.raise_failure()


cdef Exchange descriptor_exchange(Exchange request):
    """Return the request that exchanges the descriptors of this request's blocks."""
    cdef DescriptorExchange step = DescriptorExchange.__new__(DescriptorExchange)
    cdef int sends = request.state.sends
    cdef BufferView* original
    cdef BufferView* view
    cdef int index
    open_table(step, request.team, SETUP, request.family, sends, request.state.receives,
               request.task.signature.root)
    step.state.by_occurrence, step.block_bytes = request.state.by_occurrence, sizeof(Descriptor)
    step.table = PyBytes_FromStringAndSize(NULL, step.state.capacity * sizeof(Descriptor))
    cdef Descriptor* table = <Descriptor*><char*>step.table
    memset(table, 0, len(step.table))
    for index in range(step.state.capacity):
        original, view = &request.state.views[index], &step.state.views[index]
        if index < sends:
            copy_descriptor(&table[index], &original.descriptor)
        describe_bytes(view, <char*>&table[index], sizeof(Descriptor))
        view.peer, view.position = original.peer, original.position
    return step


cdef bytes allocate_receives(Exchange request, Exchange described):
    """Allocate device arrays for the incoming blocks that fit no receive buffer.

    Returns what ``restore_receives`` needs. If an allocation fails, nothing changes and the result
    is None. The host's algorithm then fails to allocate likewise, and receives into host memory.
    """
    cdef Descriptor* table = <Descriptor*><char*>(<DescriptorExchange>described).table
    cdef Descriptor* arriving = table + request.state.sends
    cdef int count = request.state.receives
    cdef BufferView* views = request.state.views + request.state.sends
    cdef int index
    cdef bytes in_order = b"".join([
        (<char*>&arriving[incoming(request, index) - views])[:sizeof(Descriptor)]
        for index in range(count)])
    cdef dict new_buffers = {}
    cdef Buffer buffer
    try:
        request.lay_out(<const Descriptor*><const char*>in_order)
        for index in range(count):
            if views[index].peer != NOBODY and not fits(&views[index], &arriving[index]) and (
                    arriving[index].nbytes or arriving[index].flags & ON_DEVICE):
                new_buffers[index] = new_recv_buffer(&arriving[index], request.destination)
    except Exception:
        return None
    cdef bytes saved = (<char*>views)[:count * sizeof(BufferView)]
    for index in range(count):
        if index in new_buffers:
            buffer = new_buffers[index]
            Py_INCREF(buffer.device_buffer)  # which the view now owns
            take_over(&views[index], &buffer.view, &arriving[index])
        elif views[index].peer != NOBODY and not alloc_recv_buffer(&views[index], &arriving[index]):
            raise MemoryError()
    return saved


cdef void restore_receives(Exchange request, bytes saved) noexcept:
    """Undo ``allocate_receives``, because the call falls back to the host after all."""
    cdef BufferView* views = request.state.views + request.state.sends
    cdef int index
    for index in range(request.state.receives):
        release_view(&views[index])
    memcpy(views, <const char*>saved, len(saved))
