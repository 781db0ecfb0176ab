"""A collective on device arrays: its steps, and the request that runs them."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport CollQueue, Task
from ucomm.collectives.base.signature cimport BARRIER, hears_from_all, kind_name
from ucomm.collectives.cuda.operands cimport Operands, operands_of
from ucomm.collectives.cuda.over_nccl cimport needs_kernel, plan_nccl
from ucomm.collectives.cuda.route_agreement cimport (
    IN_GRAPH, NEW_DEVICE, NOT_IN_GRAPH, NOT_ORDERED, ORDERED, UNABLE, UNSIZED, RouteSummary)
from ucomm.collectives.cuda.shared_gpu cimport apply_result, choose_staged, lead_offers, offer
from ucomm.collectives.cuda.work cimport (
    AT_DONE, NOWHERE, ON_STREAM, CollWork, GpuAttempt, TeamGpu, allocate_receives, broadcast_result,
    clear_summary, descriptor_exchange, new_work, read_summary, restore_receives, revoke,
    start_agreement, until_finished)
from ucomm.collectives.tasks.composite cimport Composite, open_composite
from ucomm.collectives.tasks.request cimport Collective, Exchange, Reduction
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Scope
from ucomm.core.cuda.completion cimport CompletionQueue, FlagPoll, GpuCompletion, error_of
from ucomm.core.cuda.driver cimport Device, device_of_stream, this_process
from ucomm.core.cuda.handoff cimport Handoff, failure_code
from ucomm.core.cuda.pointer_info cimport DeviceBuffer
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.transport.engine cimport (
    ABANDONED, DEVICE_FAILED, DONE, Completion, complete, is_pending, lock, unlock_after_change)
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.request cimport NEVER, Request, before_returning

import pickle
from contextlib import suppress

from ucomm import errors
from ucomm.collectives.cuda import routes
from ucomm.collectives.cuda.over_nccl import join_nccl, new_nccl_id, run_over_nccl
from ucomm.collectives.cuda.shared_gpu import run_rounds
from ucomm.collectives.cuda.work import load_kernel
from ucomm.core.arrays.device_arrays import streams_for


# The steps of a collective on device arrays, written as generators that yield requests.
#
# Every call starts with a route agreement, so signatures are compared before any work is enqueued.
# Usually one agreement is enough: ranks that share a GPU send their IPC offers with it, and rank 0
# enqueues the work before it sends the result. Otherwise the combined summary tells all ranks what
# is missing: the choice of a route, or receive buffers for blocks of unknown size. They supply that
# and agree again. If any rank cannot take part, all fall back to the host's algorithm.

cdef int MESSAGES = routes.Route.MESSAGES
cdef int CUDA_IPC = routes.Route.CUDA_IPC
cdef int NCCL = routes.Route.NCCL


cdef inline Collective subject_of(Collective request):
    """Return the single collective that a request wraps; None if it has several steps."""
    return (<Composite>request).subject if request.is_composite else request


cdef bint should_try_gpus(CollWork work, Operands operands) except -1:
    """Whether this rank should propose a GPU route.

    It must not if the agreement could stall. A rank with host arrays may finish its side of a
    rooted call without hearing from us. Unless shared memory shows that, or the rank knows to
    decline unasked, it would answer only in its next call.
    """
    cdef Team team = work.team
    cdef Collective request = operands.request
    if work.gpu.route == MESSAGES or not operands.are_on_device() or (
            team.forced and kind_name(request.family) in team.forced):
        return False
    return work.scope.stream or work.in_graph or (request.has_device_data() and (
        team.queue.segments != NULL or team.queue.size == 1
        or team.queue.route_mailbox.declines_unasked
        or (request.task.signature.root == -1 and hears_from_all(request.task.signature.kind))))


def run_call(CollWork work, Collective request):
    """Steps: run a whole call, and return its result. Each step of a composite tries the GPUs."""
    cdef CompletionQueue outstanding = work.team.stream_work()
    cdef Composite program
    turn = work.take_turn()
    if turn is not None:
        yield turn
    if outstanding.failure():
        revoke(work.team, outstanding.first_failure, False)
        outstanding.has_raised = True
        raise error_of(
            kind_name(request.task.signature.kind), outstanding.first_failure, work.team.queue.rank)
    if subject_of(request) is not None:
        return (yield from run_step(work, request))
    program, result = request, None
    while True:
        try:
            step = program.steps.send(result)
        except StopIteration as stop:
            return stop.value
        result = yield from run_step(work, step)


def run_step(CollWork work, Collective request):
    """Steps: run one reduction or data movement, on the GPUs if possible, and return its result."""
    cdef Collective subject = subject_of(request)
    cdef GpuAttempt attempt = GpuAttempt.__new__(GpuAttempt)
    attempt.work = work
    attempt.operands = operands_of(subject, work.device, work.stream, work.in_graph)
    if work.keeps_arrays:
        work.completion.kept.append(subject)
    cdef bint is_enqueued = False
    try:
        work.await_arrays()
        if should_try_gpus(work, attempt.operands):
            is_enqueued = yield from try_on_gpus(attempt)
        if not is_enqueued:
            yield from fall_back(attempt)
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from clean_up(attempt, error)
        raise
    if not is_enqueued:
        return (yield from (<Composite>request).steps) if request.is_composite else (yield request)
    work.team.count_route(subject.family, "nccl" if work.gpu.route == NCCL else "cuda_ipc")
    attempt.operands.forget_events()
    subject.operation.outcome = DONE
    if attempt.operands.exchange != NULL and (<Exchange>subject).reads_blocks():
        yield from finish_work(work, subject)
    return subject.finalize()


cdef int refuse_capture(CollWork work, Collective request, str reason) except -1:
    """Raise BufferError with this reason if the call is being captured in a CUDA graph."""
    if work.in_graph:
        call = kind_name(request.task.signature.kind)
        raise BufferError(f"{call} cannot be captured in a CUDA graph: {reason}")
    return 0


def finish_work(CollWork work, Collective request):
    """Step: wait for the GPU, because the host is about to use the data."""
    refuse_capture(work, request, "the host would have to read what arrives. Pass arrays that fit")
    work.mark_end()
    yield until_finished(work.team, work.completion)
    if work.completion.failure():
        raise error_of(kind_name(request.task.signature.kind), work.completion.failure(),
                       work.team.queue.rank)


def fall_back(GpuAttempt attempt):
    """Steps: prepare to run the host's algorithm on the device arrays."""
    cdef CollWork work = attempt.work
    cdef Operands operands = attempt.operands
    cdef Collective subject = operands.request
    if operands.exchange != NULL and operands.exchange.stream_dependency == NULL and not (
            subject.has_device_data() or attempt.agreement is not None):
        return  # host data, such as a container's scalars, need not wait for any stream
    attempt.is_refused = work.in_graph and not (
        attempt.agreement and attempt.agreement.state.is_declined)
    refuse_capture(
        work, subject,
        "some rank has no room in its pool of scratch memory, or cannot map another's arrays. "
        "Destroy the graphs that are not needed" if attempt.summary.flags & UNABLE else
        "its data would have to pass through the host. Every rank must pass device arrays, and "
        "the ranks must share one GPU, or have one each and NCCL")
    if attempt.saved_receives is not None:
        restore_receives(subject, attempt.saved_receives)
    work.hand_back_arrays()
    if subject.family == BARRIER:
        work.end = ON_STREAM
        yield from finish_work(work, subject)
    elif operands.exchange == NULL and operands.reduction.input.mem_info != NULL and (
            operands.reduction.count * operands.reduction.itemsize > EAGER_LIMIT):
        yield from load_kernel(operands)


cdef bytes prepare_agreement(GpuAttempt attempt):
    """Fill in this rank's summary, and return its IPC offer or b"". The context must be current."""
    cdef CollWork work = attempt.work
    cdef Operands operands = attempt.operands
    cdef RouteSummary* summary = &attempt.summary
    cdef int64_t staging_bytes = 0
    clear_summary(attempt)
    operands.await_events()
    if attempt.saved_receives is None:
        operands.add_to_summary(summary)
    summary.flags |= IN_GRAPH if work.in_graph else NOT_IN_GRAPH
    summary.flags |= NEW_DEVICE if work.gpu.route < 0 else UNABLE if attempt.is_unable else 0
    if summary.flags & (NEW_DEVICE | UNABLE | UNSIZED):
        return b""
    if work.gpu.route == NCCL:
        staging_bytes = plan_nccl(operands, summary)
    else:
        choose_staged(operands, work.gpu.leader_is_local)
        staging_bytes, summary.rounds = operands.staging_bytes(), operands.rounds()
    if staging_bytes:
        operands.staging = work.take_staging_buffer(staging_bytes)
        summary.flags |= UNABLE if operands.staging is None else 0
    # a graph would replay a refused offer
    if work.gpu.route == NCCL or summary.rounds or work.in_graph:
        return b""
    return offer(attempt, 0, 0)


cdef bint can_enqueue(const RouteSummary* summary) noexcept:
    """Whether the work can be enqueued: no rank lacks anything, and their calls are alike."""
    return not (
        summary.checksum or summary.flags & (NEW_DEVICE | UNABLE | UNSIZED)
        or is_split(summary, IN_GRAPH | NOT_IN_GRAPH) or is_split(summary, ORDERED | NOT_ORDERED))


cdef inline bint is_split(const RouteSummary* summary, unsigned pair) noexcept:
    """Whether the ranks disagree, by setting both of a pair of opposite flags."""
    return summary.flags & pair == pair


def try_on_gpus(GpuAttempt attempt):
    """Steps: agree on a route, and enqueue the work. Returns False to fall back to the host."""
    cdef CollWork work = attempt.work
    cdef RouteSummary* summary = &attempt.summary
    while True:
        if work.gpu.route == NCCL and needs_kernel(attempt.operands):
            yield from load_kernel(attempt.operands)  # later, another rank's launch could block it
        with work.device:
            message = prepare_agreement(attempt)
        if (yield start_agreement(attempt, message)) is None:
            return apply_result(attempt)
        read_summary(attempt)
        if attempt.owes_result and work.gpu.route == CUDA_IPC and can_enqueue(summary):
            if attempt.operands.exchange == NULL:
                yield from load_kernel(attempt.operands)
            if not (summary.rounds or work.in_graph):
                with work.device:
                    lead_offers(attempt, 0, 0)
        broadcast_result(attempt, b"")
        if apply_result(attempt):
            return True
        if can_enqueue(summary):
            return (yield from (run_over_nccl if work.gpu.route == NCCL else run_rounds)(attempt))
        if is_split(summary, IN_GRAPH | NOT_IN_GRAPH):
            attempt.is_refused = True
            raise errors.MismatchError(
                f"{kind_name(summary.signature.kind)}: some ranks are capturing this call in a "
                "CUDA graph, and others are not. All must capture it, and replay it equally often")
        if summary.flags & NEW_DEVICE:
            yield from compare_gpus(attempt)
            if work.gpu.route == MESSAGES:
                return False
        elif summary.flags & UNABLE or is_split(summary, ORDERED | NOT_ORDERED):
            return False
        else:
            yield from size_receives(attempt)


def size_receives(GpuAttempt attempt):
    """Steps: exchange the blocks' descriptors, and allocate receive buffers that fit them."""
    cdef CollWork work = attempt.work
    cdef Exchange request = attempt.operands.request
    described = descriptor_exchange(request)
    yield described
    work.scope.open()
    try:
        attempt.saved_receives = allocate_receives(request, described)
    finally:
        work.scope.close()
    attempt.is_unable = attempt.saved_receives is None or not attempt.operands.are_on_device()
    work.record_arrays()
    work.await_arrays()


def compare_gpus(GpuAttempt attempt):
    """Steps: choose the communicator's route from its ranks' GPUs, and set up NCCL if needed."""
    cdef Team team = attempt.work.team
    cdef TeamGpu gpu = attempt.work.gpu
    cdef CollQueue* queue = &team.queue
    location = routes.locate_gpu(
        gpu.device.uuid, team.hosts[queue.rank], gpu.device.gpu.ordinal, this_process(),
        gpu.device.has_flags)
    clear_summary(attempt)
    decision = yield start_agreement(attempt, pickle.dumps(location))
    read_summary(attempt)
    if queue.rank == 0:
        locations = [*map(pickle.loads, attempt.agreement.messages())]
        routes.warn_of_accidental_sharing(locations)
        route = routes.choose(locations)
        nccl_id = new_nccl_id(attempt.work.team) if route == NCCL else None
        decision = pickle.dumps((route, location.process, nccl_id))
        broadcast_result(attempt, decision)
    route, leader, nccl_id = pickle.loads(decision)
    gpu.nccl, gpu.leader_is_local = None, leader == location.process
    if route == NCCL:
        route = NCCL if nccl_id and (yield from join_nccl(attempt, nccl_id)) else MESSAGES
    gpu.route = route
    queue.route_mailbox.declines_unasked = route != MESSAGES and queue.segments == NULL


def clean_up(GpuAttempt attempt, error):
    """Steps: tell the other ranks of an error, and wait until no GPU work can write the arrays."""
    cdef CollWork work = attempt.work
    cdef Handoff handoff = attempt.handoff
    cdef bint is_launching = work.completion.monitor is not None  # as the others are, for NCCL
    cdef int64_t cause = work.completion.failure() or failure_code(
        DEVICE_FAILED if is_launching or isinstance(error, (errors.Error, MemoryError))
        else ABANDONED, work.team.queue.rank)
    if not attempt.is_refused:
        revoke(work.team, cause, attempt.owes_result)
    if is_launching:
        work.completion.monitor.check_health()
    if handoff is not None and handoff.cancel():
        handoff.release()
    elif handoff is not None:
        work.completion.handoffs.append(handoff)
        work.end = AT_DONE
    if work.end != NOWHERE and not work.in_graph:
        with suppress(errors.Error):
            work.mark_end()
            yield until_finished(work.team, work.completion)


# The request of a collective on device arrays.
#
# It leaves its communicator's queue as soon as its work is enqueued, so that later calls can follow
# it onto the stream. It completes when the GPU has finished; or at once, if the caller's stream
# waits for the work instead of the host.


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
    call.state.signature, call.described = request.task.signature, request.described
    call.operation = &call.finishing
    call.work, call.completion = work, work.completion
    call.callers_stream, call.stream_waits = work.callers_stream, work.stream_waits
    return call
