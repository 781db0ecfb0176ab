"""The CUDA IPC route, for ranks that all share one GPU.

A GPU runs one process at a time, and switching between them costs more than most collectives. So
rank 0 leads a handoff (see ``core.cuda.handoff``), in which its kernels read and write every rank's
arrays. Reductions are always in rank order.

The cdef functions need the context to be current.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport NOBODY, CollQueue
from ucomm.collectives.base.signature cimport ALLREDUCE, EXSCAN, SCAN, kind_name
from ucomm.collectives.cuda.operands cimport (
    INPUT, ByteRange, Operand, Operands, has_data, intersect, length, share_of)
from ucomm.collectives.cuda.route_agreement cimport ENQUEUED, UNABLE
from ucomm.collectives.cuda.work cimport (
    AT_DONE, ON_STREAM, CollWork, GpuAttempt, broadcast_result, clear_summary, read_summary,
    start_agreement)
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.cuda.completion cimport retire_everywhere
from ucomm.core.cuda.device_ops cimport (
    UCOMM_MAX_SOURCES, CopyBatch, ReduceBatch, add_copy, add_reduction, begin_copies,
    begin_reductions, launch_copies, launch_reductions)
from ucomm.core.cuda.handoff cimport Handoff, failure_code, follow, lead
from ucomm.core.cuda.ipc cimport IpcOffer, IpcView, new_offer
from ucomm.core.datatype.view cimport BufferView, MemInfo
from ucomm.core.transport.engine cimport ABANDONED, DEVICE_FAILED

from ucomm import errors


# The views in one rank's offer: inputs up to `outputs`, and outputs up to `end`.
cdef struct RankViews:
    const IpcView* inputs
    const IpcView* outputs
    const IpcView* end

# A byte position in a list of contiguous views.
cdef struct ViewCursor:
    const IpcView* run
    int64_t offset


# Every rank

cdef bint are_runs(IpcOffer offer, const BufferView* view, int64_t itemsize) except -1:
    """Whether a reduction kernel can use the data in place: contiguous, aligned and mappable."""
    cdef int index
    if view.descriptor.nbytes == 0:
        return True
    if view.mem_info.piece_count == 0:
        return view.layout == NULL and <size_t>view.data % itemsize == 0 and offer.can_offer(view)
    for index in range(view.mem_info.piece_count):
        if not are_runs(offer, &view.mem_info.pieces[index], itemsize):
            return False
    return True


cdef int choose_staged(Operands operands, bint is_local) except -1:
    """Mark for staging what the leader cannot access. ``is_local``: it is in this process."""
    cdef IpcOffer offer = new_offer(operands.device, is_local)
    cdef const BufferView* view
    cdef int index
    operands.stage_nothing()
    for index in range(operands.count):
        view = operands.items[index].view
        if has_data(operands, index) and not (
                offer.can_offer(view) if operands.exchange != NULL
                else are_runs(offer, view, operands.reduction.itemsize)):
            operands.stage(index)
    return 0


cdef int add_runs(IpcOffer offer, const BufferView* view, ByteRange extent,
                  bint is_output) except -1:
    """Add a byte range to the offer, as one view for each array of a concatenation."""
    cdef MemInfo* mem_info = view.mem_info
    cdef int64_t start = 0
    cdef ByteRange piece
    cdef int index
    if mem_info.piece_count == 0:
        offer.add_run(mem_info, view.data + extent.start, length(extent)).is_output = is_output
    for index in range(mem_info.piece_count):
        piece = intersect(extent, ByteRange(start, mem_info.ends[index]))
        if length(piece):
            add_runs(offer, &mem_info.pieces[index],
                     ByteRange(piece.start - start, piece.stop - start), is_output)
        start = mem_info.ends[index]
    return 0


cdef IpcOffer offer_of(Operands operands, bint is_local):
    """Return this rank's offer for the round: a reduction's ranges, or one view for each block."""
    cdef IpcOffer offer = new_offer(operands.device, is_local)
    cdef Operand* item
    cdef IpcView* view
    cdef int index
    for index in range(operands.count):
        item = &operands.items[index]
        if operands.exchange == NULL and not (item.is_staged and length(item.extent)):
            if length(item.extent):
                add_runs(offer, item.view, item.extent, item.is_output)
            continue
        if item.is_staged:
            view = offer.add_run(
                &operands.staging.block.mem_info, item.staged, length(item.extent))
        else:
            view = offer.add(item.view) if has_data(operands, index) else (
                offer.add_run(NULL, NULL, 0))
        view.is_output = item.is_output
        if operands.exchange != NULL:
            view.peer, view.position = item.view.peer, item.view.position
            if item.is_staged:  # as if the whole block lay around the staged range
                view.strided.base -= item.extent.start
                view.nbytes = view.strided.run_bytes = item.view.descriptor.nbytes
    return offer


# The leader

cdef inline void skip(ViewCursor* cursor, int64_t nbytes, const IpcView* end) noexcept nogil:
    cursor.offset += nbytes
    while cursor.run + 1 < end and cursor.offset >= cursor.run.nbytes:
        cursor.offset -= cursor.run.nbytes
        cursor.run += 1


cdef bint reduce_range(ReduceBatch* batch, const RankViews* ranks, int first_target, int64_t start,
                       int64_t nbytes) noexcept nogil:
    """Reduce ``nbytes`` of the inputs, from ``start``, into the outputs from ``first_target`` on.

    The ranks' data may be split into views at different places, so the work is cut at each of
    those.
    """
    cdef int sources = batch.arguments.source_count
    cdef int count = sources + batch.arguments.target_count
    cdef ViewCursor[2 * UCOMM_MAX_SOURCES] cursors
    cdef const IpcView* ends[2 * UCOMM_MAX_SOURCES]
    cdef char* addresses[2 * UCOMM_MAX_SOURCES]
    cdef const RankViews* views
    cdef int64_t step
    cdef int index
    for index in range(count):
        views = &ranks[index if index < sources else first_target + index - sources]
        cursors[index].run = views.inputs if index < sources else views.outputs
        cursors[index].offset = 0
        ends[index] = views.outputs if index < sources else views.end
        skip(&cursors[index], start if index < sources else 0, ends[index])
    while nbytes:
        step = nbytes
        for index in range(count):
            step = min(step, cursors[index].run.nbytes - cursors[index].offset)
            addresses[index] = cursors[index].run.strided.base + cursors[index].offset
        if step <= 0 or not add_reduction(
                batch, addresses, addresses + sources, step // batch.itemsize):
            return False
        for index in range(count):
            skip(&cursors[index], step, ends[index])
        nbytes -= step
    return True


cdef bint enqueue_reduction(Operands operands, const RankViews* ranks) except -1:
    """Enqueue the round's reduction. A scan starts at the last rank, as it may work in place."""
    cdef int size = operands.request.team.queue.size
    cdef int kind = operands.request.family
    cdef int targets = size if kind == ALLREDUCE else 1
    cdef ByteRange chunk = operands.items[INPUT].extent
    cdef ByteRange wanted
    cdef ReduceBatch batch
    cdef bint queued = True
    cdef int rank, sources
    if not length(chunk):
        return True
    cdef void* kernel = operands.device.kernel(operands.kernel_name())
    begin_reductions(
        &batch, operands.device.gpu, operands.stream, kernel, operands.reduction.itemsize, size,
        targets, size)
    for rank in range(size - targets, -1, -1):
        wanted, sources = intersect(chunk, operands.result_range(rank)), operands.contributors(
            rank)
        if not length(wanted):
            continue
        with nogil:
            if kind == SCAN or kind == EXSCAN:
                queued = launch_reductions(&batch)
                batch.arguments.source_count = batch.arguments.divisor = sources
            queued = queued and reduce_range(
                &batch, ranks, rank, wanted.start - chunk.start, wanted.stop - wanted.start)
        if not queued:
            return False
    with nogil:
        queued = launch_reductions(&batch)
    return queued


cdef const IpcView* source_of(
        const RankViews* sender, int rank, int position, bint by_occurrence) noexcept:
    """Find the sender's view for a receive block of ``rank``.

    ``position`` counts all its blocks, or with ``by_occurrence`` only those for that rank.
    """
    cdef const IpcView* view = sender.inputs
    if not by_occurrence:
        return view + position
    while view < sender.outputs:
        position -= view.peer == rank
        if position < 0:
            break
        view += 1
    return view


cdef bint enqueue_copies(
        Operands operands, const RankViews* ranks, int64_t round, int64_t rounds) except -1:
    """Enqueue the round's copies into every rank's receive blocks."""
    cdef const IpcView* source
    cdef const IpcView* target
    cdef ByteRange extent
    cdef CopyBatch batch
    cdef bint queued = True
    cdef int rank
    begin_copies(&batch, operands.device.gpu, operands.stream)
    for rank in range(operands.request.team.queue.size):
        target = ranks[rank].outputs
        while queued and target < ranks[rank].end:
            if target.peer != NOBODY and target.nbytes:
                source = source_of(
                    &ranks[target.peer], rank, target.position, operands.exchange.by_occurrence)
                extent = share_of(target.nbytes, round, max(1, rounds))
                with nogil:
                    queued = add_copy(&batch, &target.strided, extent.start, &source.strided,
                                      extent.start, extent.stop - extent.start)
            target += 1
    with nogil:
        queued = queued and launch_copies(&batch)
    return queued


cdef int enqueue(Operands operands, list offers, int64_t round, int64_t rounds) except -1:
    """Enqueue the round's kernels on the opened offers of all ranks."""
    cdef RankViews* ranks = <RankViews*>PyMem_Malloc(len(offers) * sizeof(RankViews))
    cdef IpcOffer offer
    cdef int rank
    if ranks == NULL:
        raise MemoryError()
    try:
        for rank, offer in enumerate(offers):
            ranks[rank] = RankViews(offer.views, offer.views, offer.views + offer.count)
            while ranks[rank].outputs < ranks[rank].end and not ranks[rank].outputs.is_output:
                ranks[rank].outputs += 1
        if not (enqueue_reduction(operands, ranks) if operands.exchange == NULL
                else enqueue_copies(operands, ranks, round, rounds)):
            raise device_error(kind_name(operands.request.task.signature.kind))
    finally:
        PyMem_Free(ranks)
    return 0


cdef bint lead_round(Operands operands, Handoff handoff, list messages, int64_t round,
                     int64_t rounds) except -1:
    """Map the ranks' offers, and enqueue the round's work. False if they cannot be used."""
    cdef CollQueue* queue = &operands.request.team.queue
    cdef list offers = [offer_of(operands, True)]
    cdef int rank
    for rank in range(1, queue.size):
        offer = handoff.accept(messages[rank], queue.peers[rank], rank)
        if offer is None:
            retire_everywhere()
            offer = handoff.accept(messages[rank], queue.peers[rank], rank)
        if offer is None:
            return False
        offers.append(offer)
    try:
        if not handoff.claim():
            handoff.abort(failure_code(ABANDONED, 0))
            return False
        handoff.await_followers()
        enqueue(operands, offers, round, rounds)
        handoff.signal_followers()
    except BaseException:
        handoff.abort(failure_code(DEVICE_FAILED, 0))
        raise
    return True


# The steps of a call


cdef bytes offer(GpuAttempt attempt, int64_t round, int64_t rounds):
    """Stage this round's inputs. A follower also starts a handoff, and returns its message."""
    cdef CollWork work = attempt.work
    cdef CollQueue* queue = &work.team.queue
    attempt.operands.select_round(round, rounds)
    if attempt.operands.staged_bytes:
        work.end = ON_STREAM
        attempt.operands.copy_staged(False)
    if queue.rank == 0:
        return b""
    attempt.handoff = follow(work.device, work.stream, work.in_graph, queue.rank, queue.peers[0], 0)
    return attempt.handoff.offer(offer_of(attempt.operands, work.gpu.leader_is_local))


cdef int lead_offers(GpuAttempt attempt, int64_t round, int64_t rounds) except -1:
    """On rank 0: enqueue a round's work on all ranks' offers, and record that in the summary."""
    cdef CollWork work = attempt.work
    cdef Handoff handoff = lead(
        work.device, work.stream, work.in_graph, 0, work.team.queue.size - 1)
    cdef bint is_enqueued = False
    try:
        is_enqueued = lead_round(
            attempt.operands, handoff, attempt.agreement.messages(), round, rounds)
    finally:
        if is_enqueued:
            work.completion.handoffs.append(handoff)
            work.end = ON_STREAM
        else:
            handoff.release()
    attempt.summary.flags |= ENQUEUED if is_enqueued else UNABLE
    return 0


cdef bint apply_result(GpuAttempt attempt) except -1:
    """Act on the agreement's result, and return whether the leader has enqueued the work.

    If it has not, this rank's offer is released.
    """
    cdef CollWork work = attempt.work
    cdef Handoff handoff = attempt.handoff
    cdef bint is_enqueued = attempt.summary.flags & ENQUEUED
    attempt.handoff = None
    if handoff is not None and not is_enqueued:
        handoff.release()
    elif handoff is not None:
        work.completion.handoffs.append(handoff)
        work.end = AT_DONE
        if work.stream_waits or attempt.operands.staged_bytes:
            with work.device:
                handoff.await_leader()
    return is_enqueued


def run_rounds(GpuAttempt attempt):
    """Steps: run one agreement and handoff per round, and return whether the work is enqueued.

    This is for calls whose offers could not go with the first agreement: staged or captured ones.
    """
    cdef CollWork work = attempt.work
    cdef Operands operands = attempt.operands
    cdef int64_t rounds = attempt.summary.rounds
    cdef int64_t round
    for round in range(max(1, rounds)):
        clear_summary(attempt)
        with work.device:
            if operands.staged_bytes and round == 0:
                operands.staging.begin_use(work.stream)
            message = offer(attempt, round, rounds)
        yield start_agreement(attempt, message)
        read_summary(attempt)
        if attempt.owes_result:
            with work.device:
                lead_offers(attempt, round, rounds)
            broadcast_result(attempt, b"")
        is_enqueued = apply_result(attempt)
        if operands.staged_bytes:
            with work.device:
                work.end = ON_STREAM
                if is_enqueued:
                    operands.copy_staged(True)
                operands.staging.end_use(work.stream)
        if not is_enqueued and round:
            raise errors.TransportError(
                f"{kind_name(attempt.summary.signature.kind)}: rank 0 could not map the other "
                "ranks' device memory")
        if not is_enqueued:
            return False
    return True
