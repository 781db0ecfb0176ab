"""The GPU side of point-to-point messages: CUDA IPC handoffs, uploads, and copies of small sends.

The engine cannot do this work itself, because it needs the GIL. So ``core.p2p.device_pipeline``
hands over a ``Delegation``, and a ``DeviceTransfer`` carries it out as a state machine, whose steps
run in ``collect`` on whichever thread is waiting. Each transfer has a CUDA stream to itself, which
first waits for the array's events, so a slow kernel delays no other message.
"""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.cuda.completion cimport (
    CompletionQueue, FlagPoll, GpuCompletion, error_of, new_completion)
from ucomm.core.cuda.device_ops cimport (
    CopyBatch, Strided, add_copy, begin_copies, describe_strided, drop_events, enqueue_copy,
    enqueue_event_waits, give_back, launch_copies, take_block)
from ucomm.core.cuda.driver cimport (
    NON_BLOCKING, Device, Gpu, cuda, device_at, enter_context, is_capturing, leave_context,
    record_failure, require)
from ucomm.core.cuda.handoff cimport Handoff, failure_code, follow, lead
from ucomm.core.cuda.ipc cimport IpcOffer, IpcView, new_offer
from ucomm.core.cuda.pointer_info cimport DeviceBuffer
from ucomm.core.datatype.view cimport BufferView, ScratchBlock
from ucomm.core.p2p.delegation cimport claim_delegation, end_delegation, tell_other_end
from ucomm.core.p2p.pipeline_state cimport DelegateStarter, Delegation
from ucomm.core.transport.engine cimport (
    DEVICE_FAILED, DONE, PEER_DEVICE_FAILED, PENDING, Completion, Engine, lock, signal_event,
    unlock, unlock_after_change)
from ucomm.core.transport.protocol cimport CUDA_FAILED, ENQUEUED, NO_HANDOFF, OFFERED
from ucomm.core.worker.message_task cimport StreamRequest
from ucomm.core.worker.request cimport NEVER, Request, wait_for
from ucomm.core.worker.worker cimport Worker

import functools
import weakref
from collections import defaultdict

from ucomm.core.cuda import driver, housekeeping
from ucomm.errors import TransportError

cdef enum:
    STAGED_BYTES = 33554432  # the most that one handoff moves through a pool block
    MAX_IDLE_STREAMS = 64
    UNKNOWN = 999  # CUDA_ERROR_UNKNOWN

cdef enum:  # what a transfer is waiting for
    PEER_MESSAGE  # a control message from the peer
    STREAM_DRAIN  # its stream to drain, after a refusal or a failure
    GPU_COMPLETION  # the GPU to finish the copy

cdef object idle_streams = defaultdict(list)  # for reuse, by device
cdef int64_t active_transfers = 0  # the number of unfinished transfers


def check_for_faults():
    """Housekeeping task: check for sticky errors, after which no flag would ever be written."""
    if active_transfers:
        driver.check_for_faults()
    return active_transfers > 0


cdef int require_enqueued(bint queued) except -1:
    if not queued:
        raise driver.latest_failure()
    return 0


cdef class DeviceTransfer(Request):
    """One end of a device message, from when the engine delegates it until the GPU has finished."""

    cdef Delegation* delegation  # NULL once the transfer has ended
    cdef BufferView* view  # the array that is sent or received
    cdef Device device
    cdef void* stream
    cdef GpuCompletion completion
    cdef ScratchBlock* block  # from the pool, if the data is staged
    cdef Completion step  # completes when the next step can run
    cdef FlagPoll poll
    cdef int awaited  # what that step waits for
    cdef int64_t final_outcome  # the outcome; PENDING has the engine fall back to its own pipeline
    cdef int rank  # this and the peer's are for error messages
    cdef int peer_rank
    cdef Handoff unawaited  # a follower's handoff whose DONE its stream has not waited for
    cdef bint is_listed  # the completion is in a CompletionQueue

    cdef int begin(self) except -1:
        """Take the first step."""
        raise NotImplementedError

    cdef int on_message(self, int news, int64_t value, const char* data) except -1:
        """Handle the peer's OFFERED or ENQUEUED message."""
        raise NotImplementedError

    cdef str describe(self):
        return "copying a message on the GPU"

    # Steps

    cdef int finished(self) except -1:
        """Run the state machine until a step has to wait."""
        cdef object interrupt = None
        while self.delegation != NULL:
            try:
                self.take_step()
            except BaseException as error:
                if self.delegation == NULL:
                    raise
                self.fail(error)
                if not isinstance(error, Exception):
                    interrupt = error
            if self.delegation != NULL and self.hold():
                break
        if interrupt is not None:
            raise interrupt
        return 0

    cdef int take_step(self) except -1:
        if self.stream == NULL and self.awaited == PEER_MESSAGE:
            return self.begin()
        if self.awaited == PEER_MESSAGE:
            return self.read_message()
        if self.awaited == STREAM_DRAIN and self.unawaited is not None and (
                not self.unawaited.cancel()):
            self.completion.end_at_done()  # the leader may still be at work on the array
            return self.await_flag(GPU_COMPLETION)
        return self.end()

    cdef int await_message(self) except -1:
        """Run the next step when the peer sends a control message, leaves or fails."""
        lock(self.worker.engine)
        self.step.outcome = PENDING
        self.delegation.waiter = &self.step
        unlock_after_change(self.worker.engine)
        return 0

    cdef int read_message(self) except -1:
        cdef Delegation* delegation = self.delegation
        lock(self.worker.engine)
        cdef Delegation seen = delegation[0]
        cdef int64_t departure = delegation.transfer.peer.departure
        delegation.news, delegation.data = 0, NULL
        unlock(self.worker.engine)
        try:
            if seen.news == NO_HANDOFF:
                return self.stop(PENDING)
            if seen.news == CUDA_FAILED:
                return self.stop(PEER_DEVICE_FAILED)
            if seen.news == 0 or (seen.news == OFFERED and departure != PENDING):
                return self.stop(departure)
            return self.on_message(seen.news, seen.value, seen.data)
        finally:
            free(seen.data)

    cdef int send_control(self, int kind, int64_t value=0, bytes data=b"") except -1:
        """Send a control message to the other end."""
        lock(self.worker.engine)
        tell_other_end(self.delegation, kind, value, data, len(data))
        unlock_after_change(self.worker.engine)
        return 0

    cdef int await_flag(self, int awaited) except -1:
        """Run the next step when the work enqueued so far has finished."""
        self.awaited, self.step.outcome = awaited, PENDING
        self.completion.poll(&self.poll, &self.step)
        return 0

    # Its stream and its block

    cdef int open_stream(self) except -1:
        """Take a stream, and make it wait for the array's events. The context must be current."""
        cdef list idle = idle_streams[self.device]
        if self.view.mem_info.failed:
            raise driver.latest_failure()
        if idle:
            self.stream = <void*><size_t>idle.pop()
        else:
            require(cuda.create_stream(&self.stream, NON_BLOCKING), "cuStreamCreate")
        self.completion.stream = self.stream
        return enqueue_event_waits(self.view.mem_info, self.stream)

    cdef bint hold_block(self, int64_t nbytes, bint pinned) noexcept:
        with nogil:
            self.block = take_block(self.view.mem_info, nbytes, pinned)
        return self.block != NULL

    cdef int copy(self, char* packed, int64_t offset, int64_t nbytes, bint packs) except -1:
        """Enqueue a copy of a byte range of the array to ``packed`` if ``packs``, or from it."""
        cdef bint on_host = self.block != NULL and self.block.pinned
        cdef bint queued
        with nogil:
            queued = enqueue_copy(
                self.device.gpu, self.stream, packed, on_host, self.view, offset, nbytes, packs)
        return require_enqueued(queued)

    # Ending

    cdef int await_completion(self) except -1:
        """Wait for the end, now that all work is enqueued. Callers' streams can now wait too."""
        cdef Request request = self.whole
        self.final_outcome = DONE
        if isinstance(request, StreamRequest):
            drop_events(self.view.mem_info)  # or its result would wait for them on the host
            if not self.view.mem_info.pooled:
                self.completion.kept.append(<object>self.view.mem_info.owner)
            (<StreamRequest>request).work = self
            lock(self.worker.engine)
            signal_event(self.worker.engine)
            unlock_after_change(self.worker.engine)
        return self.await_flag(GPU_COMPLETION)

    cdef int stop(self, int64_t outcome) except -1:
        """Enqueue no more, and end with this outcome once the stream has drained."""
        self.final_outcome = outcome
        if self.stream != NULL:
            with self.device:
                self.completion.end_at_marker()
        return self.await_flag(STREAM_DRAIN)

    cdef int fail(self, error) except -1:
        """Stop after an exception, and tell the peer. The driver may accept no more work."""
        self.send_control(CUDA_FAILED)
        self.final_outcome = DEVICE_FAILED
        if not isinstance(error, (TransportError, MemoryError)):  # the driver has recorded its own
            record_failure(UNKNOWN, "an interrupted handoff")
        with nogil:
            if self.stream != NULL and enter_context(self.device.gpu):
                cuda.sync_stream(self.stream)
                leave_context()
        self.completion.flag = NULL
        return self.await_flag(STREAM_DRAIN)

    cdef int end(self) except -1:
        """Release the stream and the block, and give the outcome to the engine."""
        global active_transfers
        cdef Delegation* delegation = self.delegation
        cdef int64_t failure = self.completion.failure()
        cdef list idle = idle_streams[self.device]
        if failure and self.final_outcome == DONE:
            self.final_outcome = failure >> 32
            if self.final_outcome == DEVICE_FAILED and <int>failure != self.rank:
                self.final_outcome = PEER_DEVICE_FAILED
        self.delegation = NULL
        active_transfers -= 1
        if self.block != NULL:
            with nogil:
                give_back(self.block)
        if self.stream != NULL and len(idle) < MAX_IDLE_STREAMS:
            idle.append(<size_t>self.stream)
        elif self.stream != NULL and enter_context(self.device.gpu):
            cuda.destroy_stream(self.stream)
            leave_context()
        try:
            self.completion.release()
        finally:
            lock(self.worker.engine)
            end_delegation(delegation, self.final_outcome)
            unlock_after_change(self.worker.engine)
            self.whole = None
        return 0

    def order_before(self, size_t stream, CompletionQueue outstanding):
        """Make a caller's stream wait for the work, and let ``outstanding`` report its failure."""
        cdef Handoff unawaited = self.unawaited
        if not self.completion.is_finished():
            with self.device:
                if unawaited is not None and self.completion.event == NULL:
                    unawaited.await_leader()
                self.completion.record_event()
                self.completion.order_before(<void*>stream)
        if not self.is_listed:
            self.is_listed = True
            outstanding.add(self.completion)


@cython.final
cdef class UploadTransfer(DeviceTransfer):
    """Copies received host data to the device through a pinned block, without blocking the host."""

    cdef int begin(self) except -1:
        cdef int64_t nbytes = self.view.descriptor.nbytes
        if not self.hold_block(nbytes, True):
            return self.stop(PENDING)
        with nogil:
            memcpy(self.block.memory, self.delegation.host_data, nbytes)
        with self.device:
            self.open_stream()
            self.copy(self.block.memory, 0, nbytes, False)
            self.completion.end_at_marker()
        return self.await_completion()


@cython.final
cdef class FollowerTransfer(DeviceTransfer):
    """The end of a handoff that lets the peer access its array.

    If the array cannot be mapped, it offers a pool block instead, and stages the data through that
    in several handoffs.
    """

    cdef int64_t offset  # of the byte range that the current handoff covers
    cdef int64_t length

    cdef int begin(self) except -1:
        cdef IpcOffer offer = new_offer(self.device, self.delegation.shares_process)
        cdef bytes message = None
        self.length = self.view.descriptor.nbytes
        with self.device:
            if self.can_offer_array(offer) or self.hold_block(
                    min(self.length, STAGED_BYTES), False):
                self.open_stream()
                message = self.enqueue_offer(offer)
        if message is None:
            return self.stop(PENDING)
        self.send_control(OFFERED, 0, message)
        return self.await_message()

    cdef bint can_offer_array(self, IpcOffer offer) except -1:
        return offer.can_offer(self.view) and (
            self.view.layout == NULL or kernels_reach_peer(self.delegation))

    cdef bytes enqueue_offer(self, IpcOffer offer):
        """Start the next handoff, and return the message for the leader."""
        if self.block == NULL:
            offer.add(self.view)
        else:
            self.length = min(self.view.descriptor.nbytes - self.offset, STAGED_BYTES)
            offer.add_run(&self.block.mem_info, self.block.memory, self.length)
            if self.delegation.sending:
                self.copy(self.block.memory, self.offset, self.length, True)
        self.unawaited = follow(
            self.device, self.stream, False, self.rank, self.delegation.transfer.peer,
            self.peer_rank)
        self.completion.handoffs.append(self.unawaited)
        return self.unawaited.offer(offer)

    cdef int on_message(self, int news, int64_t value, const char* data) except -1:
        cdef bytes message = None
        if self.block == NULL:
            self.completion.end_at_done()
            return self.await_completion()
        with self.device:
            self.unawaited.await_leader()
            self.unawaited = None
            if not self.delegation.sending:
                self.copy(self.block.memory, self.offset, self.length, False)
            self.offset += self.length
            if self.offset < self.view.descriptor.nbytes:
                message = self.enqueue_offer(new_offer(self.device, self.delegation.shares_process))
            else:
                self.completion.end_at_marker()
        if message is None:
            return self.await_completion()
        self.send_control(OFFERED, self.offset, message)
        return self.await_message()


cdef inline bint kernels_reach_peer(const Delegation* delegation) noexcept:
    """Whether a kernel can access the peer's memory.

    An IPC mapping enables peer access between GPUs. Within one process nothing is mapped, so only
    cuMemcpy reaches another GPU.
    """
    return delegation.shares_gpu or not delegation.shares_process


@cython.final
cdef class LeaderTransfer(DeviceTransfer):
    """The end of a handoff that copies between its own array and the follower's."""

    cdef int begin(self) except -1:
        with self.device:
            self.open_stream()
        return self.await_message()

    cdef int on_message(self, int news, int64_t offset, const char* message) except -1:
        cdef Handoff handoff = lead(self.device, self.stream, False, self.rank, 1)
        cdef IpcOffer offer
        self.completion.handoffs.append(handoff)
        with self.device:
            offer = handoff.accept(message, self.delegation.transfer.peer, self.peer_rank)
            if offer is not None and not (self.can_copy(offer.views) and handoff.claim()):
                offer = None
            if offer is not None:
                self.enqueue_handoff(handoff, offer.views, offset)
        if offer is None:
            return self.stop(PENDING)
        self.send_control(ENQUEUED)
        if offset + offer.views.nbytes < self.view.descriptor.nbytes:
            return self.await_message()
        with self.device:
            self.completion.end_at_marker()
        return self.await_completion()

    cdef bint can_copy(self, const IpcView* view) noexcept:
        """Whether a kernel or cuMemcpy can copy between this rank's array and the follower's."""
        cdef Strided own
        cdef bint is_one_array = self.view.mem_info.piece_count == 0
        if not kernels_reach_peer(self.delegation):
            return is_one_array and self.view.layout == NULL
        return view.strided.loop_count == 0 or (is_one_array and describe_strided(&own, self.view))

    cdef int enqueue_handoff(self, Handoff handoff, const IpcView* view, int64_t offset) except -1:
        try:
            handoff.await_followers()
            if view.strided.loop_count == 0:
                self.copy(view.strided.base, offset, view.nbytes, self.delegation.sending)
            else:
                self.copy_views(view)
            handoff.signal_followers()
        except BaseException:
            handoff.abort(failure_code(DEVICE_FAILED, self.rank))
            raise
        return 0

    cdef int copy_views(self, const IpcView* view) except -1:
        """Enqueue the copy for a follower whose array is strided."""
        cdef Strided own
        cdef const Strided* target = &view.strided if self.delegation.sending else &own
        cdef const Strided* source = &own if self.delegation.sending else &view.strided
        cdef CopyBatch batch
        cdef bint queued
        describe_strided(&own, self.view)
        begin_copies(&batch, self.device.gpu, self.stream)
        with nogil:
            queued = add_copy(&batch, target, 0, source, 0, view.nbytes) and launch_copies(&batch)
        return require_enqueued(queued)


def start_delegates(Worker worker):
    """Start a transfer for each message that the engine has delegated."""
    cdef Engine* engine = worker.engine
    cdef DelegateStarter* starter = <DelegateStarter*>engine.handoffs
    cdef Delegation* delegation
    try:
        if starter.owner == NULL:
            waiter = functools.partial(await_transfers, weakref.ref(worker))
            Py_INCREF(waiter)  # it lasts as long as the engine
            starter.owner = <void*>waiter
        while True:
            lock(engine)
            delegation = claim_delegation(engine)
            unlock(engine)
            if delegation == NULL:
                return
            start_transfer(delegation)
    finally:
        lock(engine)
        starter.is_due = False
        unlock_after_change(engine)


cdef int start_transfer(Delegation* delegation) except -1:
    global active_transfers
    kind = (UploadTransfer if delegation.host_data != NULL else LeaderTransfer if delegation.leads
            else FollowerTransfer)
    cdef DeviceTransfer transfer = kind.__new__(kind)
    cdef Request request = <Request>delegation.transfer.request
    transfer.delegation, transfer.view = delegation, delegation.transfer.view
    transfer.worker, transfer.whole, transfer.operation = request.worker, request, &transfer.step
    transfer.rank, transfer.peer_rank = (<StreamRequest>request).ranks() if isinstance(
        request, StreamRequest) else (not delegation.leads, delegation.leads)
    transfer.device = device_at((<Gpu*>transfer.view.mem_info.device).ordinal)
    transfer.completion = new_completion(request.worker, transfer.device, NULL, transfer.rank)
    active_transfers += 1
    if not transfer.device.has_flags:
        transfer.stop(PENDING)
    try:
        transfer.finished()
    finally:
        housekeeping.schedule(check_for_faults)
    return 0


@cython.final
@cython.internal
cdef class TransfersDone(Request):
    """The condition that none of an engine's transfers is running."""

    cdef bint is_met(self) except -1:
        return not (<DelegateStarter*>self.worker.engine.handoffs).claimed

    cdef str describe(self):
        return "its leaving, with device arrays still being copied"


def await_transfers(worker_reference):
    """Wait for a worker's transfers before it leaves, since nothing runs their steps afterwards."""
    cdef TransfersDone condition = TransfersDone.__new__(TransfersDone)
    condition.worker = worker_reference()
    wait_for(condition, NEVER)


# Calls with ``stream=``, before their message starts


def check_stream(size_t stream, CompletionQueue outstanding, str call, int rank):
    """Check a message's ``stream=``: raise if it is being captured, or if earlier work has failed.
    """
    driver.load()  # and no context, since the stream need not be the current device's
    if is_capturing(<void*>stream):
        raise BufferError(f"{call}: a message cannot be captured in a CUDA graph")
    if outstanding is not None and outstanding.failure():
        outstanding.has_raised = True
        raise error_of(call, outstanding.first_failure, rank)


@cython.final
cdef class SendSnapshot:
    """The device copy that a small send makes of its array, so that the caller may reuse that."""

    cdef GpuCompletion completion
    cdef FlagPoll poll

    def __init__(self, StreamRequest request, Buffer copy, CompletionQueue outstanding,
                 bint blocking):
        """Track the enqueued ``copy``. Unless ``blocking``, other streams can wait for it too."""
        cdef DeviceBuffer device_buffer = copy.device_buffer
        self.completion = new_completion(
            request.worker, device_buffer.device, <void*>request.stream, request.ranks()[0])
        self.completion.kept.append(copy)
        with device_buffer.device:
            self.completion.end_at_marker()
            if not blocking:
                self.completion.record_event()
        outstanding.add(self.completion)

    def finish_with(self, StreamRequest request):
        """Complete the request when the copy is done. The caller must hold it while pending."""
        request.work = self
        self.completion.poll(&self.poll, request.operation)

    def order_before(self, size_t stream, _outstanding):
        self.completion.order_before(<void*>stream)
