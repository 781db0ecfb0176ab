"""The CUDA IPC route, for ranks that all share one GPU.

A GPU runs one process at a time, and switching between them costs more than most collectives. So
rank 0 leads a handoff (see ``core.cuda.handoff``), in which its kernels read and write every rank's
arrays. Reductions are always in rank order.

The cdef functions need the context to be current.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport NOBODY, Queue
from ucomm.collectives.base.signature cimport ALLREDUCE, EXSCAN, SCAN, kind_name
from ucomm.collectives.cuda.operands cimport (
    INPUT, Operand, Operands, Stretch, common, has_data, length, share_of)
from ucomm.core.buffers.buffer cimport device_error
from ucomm.core.cuda.completion cimport retire_everywhere
from ucomm.core.cuda.flags cimport as_failure
from ucomm.core.cuda.handoff cimport Handoff
from ucomm.core.cuda.ipc cimport Offer, View, new_offer
from ucomm.core.cuda.launches cimport (
    UCOMM_MOST_SOURCES, CopyBatch, FoldBatch, add_copy, add_fold, launch_copies, launch_folds,
    open_copies, open_folds)
from ucomm.core.datatype.view cimport Part, Residence
from ucomm.core.transport.engine cimport ABANDONED, DEVICE_FAILED


# The views in one rank's offer: inputs up to `outputs`, and outputs up to `end`.
cdef struct Views:
    const View* inputs
    const View* outputs
    const View* end

# A byte position in a list of contiguous views.
cdef struct Cursor:
    const View* run
    int64_t offset


# Every rank

cdef bint are_runs(Offer offer, const Part* part, int64_t itemsize) except -1:
    """Whether a reduction kernel can use the data in place: contiguous, aligned and mappable."""
    cdef int index
    if part.descriptor.nbytes == 0:
        return True
    if part.residence.piece_count == 0:
        return part.layout == NULL and <size_t>part.data % itemsize == 0 and offer.can_offer(part)
    for index in range(part.residence.piece_count):
        if not are_runs(offer, &part.residence.pieces[index], itemsize):
            return False
    return True


cdef int choose_staged(Operands operands, bint is_local) except -1:
    """Mark for staging what the leader cannot access. ``is_local``: it is in this process."""
    cdef Offer offer = new_offer(operands.device, is_local)
    cdef const Part* part
    cdef int index
    operands.stage_nothing()
    for index in range(operands.count):
        part = operands.items[index].part
        if has_data(operands, index) and not (
                offer.can_offer(part) if operands.exchange != NULL
                else are_runs(offer, part, operands.reduction.itemsize)):
            operands.stage(index)
    return 0


cdef int add_runs(Offer offer, const Part* part, Stretch stretch, bint is_output) except -1:
    """Add a byte range to the offer, as one view for each array of a concatenation."""
    cdef Residence* residence = part.residence
    cdef int64_t start = 0
    cdef Stretch piece
    cdef int index
    if residence.piece_count == 0:
        offer.add_run(residence, part.data + stretch.start, length(stretch)).is_output = is_output
    for index in range(residence.piece_count):
        piece = common(stretch, Stretch(start, residence.ends[index]))
        if length(piece):
            add_runs(offer, &residence.pieces[index],
                     Stretch(piece.start - start, piece.stop - start), is_output)
        start = residence.ends[index]
    return 0


cdef Offer offer_of(Operands operands, bint is_local):
    """Return this rank's offer for the round: a reduction's ranges, or one view for each block."""
    cdef Offer offer = new_offer(operands.device, is_local)
    cdef Operand* item
    cdef View* view
    cdef int index
    for index in range(operands.count):
        item = &operands.items[index]
        if operands.exchange == NULL and not (item.is_staged and length(item.stretch)):
            if length(item.stretch):
                add_runs(offer, item.part, item.stretch, item.is_output)
            continue
        if item.is_staged:
            view = offer.add_run(&operands.arena.block.residence, item.staged, length(item.stretch))
        else:
            view = offer.add(item.part) if has_data(operands, index) else (
                offer.add_run(NULL, NULL, 0))
        view.is_output = item.is_output
        if operands.exchange != NULL:
            view.peer, view.position = item.part.peer, item.part.position
            if item.is_staged:  # as if the whole block lay around the staged range
                view.strided.base -= item.stretch.start
                view.nbytes = view.strided.run_bytes = item.part.descriptor.nbytes
    return offer


# The leader

cdef inline void skip(Cursor* cursor, int64_t nbytes, const View* end) noexcept nogil:
    cursor.offset += nbytes
    while cursor.run + 1 < end and cursor.offset >= cursor.run.nbytes:
        cursor.offset -= cursor.run.nbytes
        cursor.run += 1


cdef bint fold_stretch(FoldBatch* batch, const Views* ranks, int first_target, int64_t start,
                       int64_t nbytes) noexcept nogil:
    """Reduce ``nbytes`` of the inputs, from ``start``, into the outputs from ``first_target`` on.

    The ranks' data may be split into views at different places, so the work is cut at each of
    those.
    """
    cdef int sources = batch.arguments.source_count
    cdef int count = sources + batch.arguments.target_count
    cdef Cursor[2 * UCOMM_MOST_SOURCES] cursors
    cdef const View* ends[2 * UCOMM_MOST_SOURCES]
    cdef char* addresses[2 * UCOMM_MOST_SOURCES]
    cdef const Views* views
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
        if step <= 0 or not add_fold(batch, addresses, addresses + sources, step // batch.itemsize):
            return False
        for index in range(count):
            skip(&cursors[index], step, ends[index])
        nbytes -= step
    return True


cdef bint fold(Operands operands, const Views* ranks) except -1:
    """Enqueue the round's reduction. A scan starts at the last rank, as it may work in place."""
    cdef int size = operands.request.team.queue.size
    cdef int kind = operands.request.family
    cdef int targets = size if kind == ALLREDUCE else 1
    cdef Stretch window = operands.items[INPUT].stretch
    cdef Stretch wanted
    cdef FoldBatch batch
    cdef bint queued = True
    cdef int rank, sources
    if not length(window):
        return True
    cdef void* kernel = operands.device.kernel(operands.kernel_name())
    open_folds(&batch, operands.device.gpu, operands.stream, kernel, operands.reduction.itemsize,
               size, targets, size)
    for rank in range(size - targets, -1, -1):
        wanted, sources = common(window, operands.wanted_by(rank)), operands.contributors(rank)
        if not length(wanted):
            continue
        with nogil:
            if kind == SCAN or kind == EXSCAN:
                queued = launch_folds(&batch)
                batch.arguments.source_count = batch.arguments.divisor = sources
            queued = queued and fold_stretch(
                &batch, ranks, rank, wanted.start - window.start, wanted.stop - wanted.start)
        if not queued:
            return False
    with nogil:
        queued = launch_folds(&batch)
    return queued


cdef const View* source_of(
        const Views* sender, int rank, int position, bint by_occurrence) noexcept:
    """Find the sender's view for a receive block of ``rank``.

    ``position`` counts all its blocks, or with ``by_occurrence`` only those for that rank.
    """
    cdef const View* view = sender.inputs
    if not by_occurrence:
        return view + position
    while view < sender.outputs:
        position -= view.peer == rank
        if position < 0:
            break
        view += 1
    return view


cdef bint copy(Operands operands, const Views* ranks, int64_t round, int64_t rounds) except -1:
    """Enqueue the round's copies into every rank's receive blocks."""
    cdef const View* source
    cdef const View* target
    cdef Stretch stretch
    cdef CopyBatch batch
    cdef bint queued = True
    cdef int rank
    open_copies(&batch, operands.device.gpu, operands.stream)
    for rank in range(operands.request.team.queue.size):
        target = ranks[rank].outputs
        while queued and target < ranks[rank].end:
            if target.peer != NOBODY and target.nbytes:
                source = source_of(
                    &ranks[target.peer], rank, target.position, operands.exchange.by_occurrence)
                stretch = share_of(target.nbytes, round, max(1, rounds))
                with nogil:
                    queued = add_copy(&batch, &target.strided, stretch.start, &source.strided,
                                      stretch.start, stretch.stop - stretch.start)
            target += 1
    with nogil:
        queued = queued and launch_copies(&batch)
    return queued


cdef int enqueue(Operands operands, list offers, int64_t round, int64_t rounds) except -1:
    """Enqueue the round's kernels on the opened offers of all ranks."""
    cdef Views* ranks = <Views*>PyMem_Malloc(len(offers) * sizeof(Views))
    cdef Offer offer
    cdef int rank
    if ranks == NULL:
        raise MemoryError()
    try:
        for rank, offer in enumerate(offers):
            ranks[rank] = Views(offer.views, offer.views, offer.views + offer.count)
            while ranks[rank].outputs < ranks[rank].end and not ranks[rank].outputs.is_output:
                ranks[rank].outputs += 1
        if not (fold(operands, ranks) if operands.exchange == NULL
                else copy(operands, ranks, round, rounds)):
            raise device_error(kind_name(operands.request.task.signature.kind))
    finally:
        PyMem_Free(ranks)
    return 0


cdef bint lead_round(Operands operands, Handoff handoff, list messages, int64_t round,
                     int64_t rounds) except -1:
    """Map the ranks' offers, and enqueue the round's work. False if they cannot be used."""
    cdef Queue* queue = &operands.request.team.queue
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
            handoff.abort(as_failure(ABANDONED, 0))
            return False
        handoff.await_followers()
        enqueue(operands, offers, round, rounds)
        handoff.signal_followers()
    except BaseException:
        handoff.abort(as_failure(DEVICE_FAILED, 0))
        raise
    return True
