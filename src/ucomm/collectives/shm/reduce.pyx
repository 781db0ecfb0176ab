"""Runs reductions on shared memory. All but the tree reduce in rank order, in one pass."""

from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport CollQueue, ReduceTask, Task
from ucomm.collectives.base.signature cimport ALLREDUCE, EXSCAN, REDUCE, REDUCE_SCATTER, SCAN
from ucomm.collectives.shm.protocol cimport (
    INLINE_BYTES, INPUTS, SHARES, SLOT_BYTES, InlineSlot, ShmTeam, add_readers, agreed_inline,
    chunk_of, claim_inline, claim_slot, conclude, consider_spinning, consume_before, fill_slot,
    has_chunk, inline_of, note_that_all_have_come, publish_chunk, publish_inline, ring_for)
from ucomm.core.datatype.layout cimport contiguous_run, pack_for_peer
from ucomm.core.datatype.reduction cimport reduce_inputs
from ucomm.core.datatype.view cimport BufferView, pack_view, unpack_view, write_piece
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport store_release

cdef enum:
    LOOKAHEAD = 3  # chunks
    LONG_RUN = 2048  # bytes
    FEW_RUNS = 8
    SHORT_RUNS_AT_ONCE = 16384  # bytes
    FAN_IN = 4  # children of a rank in the tree

cdef struct Ranks:
    int first
    int stop


cdef inline int64_t first_chunk(
        ShmTeam* segments, const Task* task, int rank, int ring) noexcept nogil:
    """Where data goes through the rings, the inline slot says at which chunks it starts."""
    return (<int64_t*>inline_of(segments.of + rank, task).data)[ring]


cdef inline char* in_one_piece(const BufferView* view, int64_t offset,
                               int64_t nbytes) noexcept nogil:
    cdef int64_t length
    if view.mem_info != NULL:
        return NULL
    if view.layout == NULL:
        return view.data + offset
    cdef char* start = contiguous_run(view.data, view.layout, offset, &length)
    return start if length >= nbytes else NULL


cdef inline char* own_input(ShmTeam* segments, const ReduceTask* task, int64_t offset,
                            int64_t nbytes) noexcept nogil:
    """A range of this rank's input: where it lies, or else packed into the scratch memory."""
    cdef char* piece = in_one_piece(&task.input, offset, nbytes)
    if piece == NULL:
        piece = segments.slots[segments.queue.rank].scratch
        pack_view(piece, &task.input, offset, nbytes)
    return piece


cdef inline void reduce_piece(ShmTeam* segments, ReduceTask* task, int sources,
                              int64_t input_offset, int64_t output_offset, int64_t nbytes,
                              char* share) noexcept nogil:
    """Reduce the peers' pieces in `segments.sources` with ours, into the output and the share.

    Long runs of a layout are reduced where they lie, and short ones a few KiB at a time.
    """
    cdef int64_t length, other
    cdef int rank
    while task.input.layout != NULL and task.has_output and nbytes > LONG_RUN:
        contiguous_run(task.input.data, task.input.layout, input_offset, &length)
        contiguous_run(task.output.data, task.output.layout, output_offset, &other)
        length = min(length, other)
        length = length - length % task.itemsize if length >= LONG_RUN else range_of_short_runs(
            task, input_offset, nbytes)
        if length >= nbytes:
            break
        reduce_range(segments, task, sources, input_offset, output_offset, length, share)
        for rank in range(sources):
            segments.sources[rank] = <char*>segments.sources[rank] + length
        input_offset, output_offset = input_offset + length, output_offset + length
        nbytes -= length
        if share != NULL:
            share += length
    reduce_range(segments, task, sources, input_offset, output_offset, nbytes, share)


cdef inline int64_t range_of_short_runs(
        const ReduceTask* task, int64_t offset, int64_t nbytes) noexcept nogil:
    """Up to the next long run, if that is among the next few."""
    cdef int64_t length, stretch = 0
    cdef int _
    for _ in range(FEW_RUNS):
        contiguous_run(task.input.data, task.input.layout, offset + stretch, &length)
        if stretch and length >= LONG_RUN and stretch % task.itemsize == 0:
            return stretch
        stretch += length
        if stretch >= nbytes:
            break
    return max(stretch - stretch % task.itemsize, <int64_t>SHORT_RUNS_AT_ONCE)


cdef inline void reduce_range(ShmTeam* segments, ReduceTask* task, int sources,
                              int64_t input_offset, int64_t output_offset, int64_t nbytes,
                              char* share) noexcept nogil:
    cdef int rank = segments.queue.rank
    cdef char* scratch = segments.slots[rank].scratch
    cdef char* direct = NULL
    if nbytes == 0:
        return
    if rank < sources:
        segments.sources[rank] = own_input(segments, task, input_offset, nbytes)
    if task.has_output and not (
            task.overwrites_input and 0 < input_offset - output_offset < nbytes):
        direct = in_one_piece(&task.output, output_offset, nbytes)
    cdef char* target = scratch if direct == NULL else direct
    reduce_inputs(task.op, task.dtype, target, NULL, segments.sources, sources,
                  nbytes // task.itemsize, sources)
    if share != NULL:
        pack_for_peer(&segments.copy_tuner, share, target, NULL, 0, nbytes)
    if task.has_output and direct == NULL:
        unpack_view(&task.output, output_offset, target, nbytes)


cdef inline bint all_agree(ShmTeam* segments, ReduceTask* task, int stop) noexcept nogil:
    while task.checked < stop:
        if task.checked != segments.queue.rank:
            if agreed_inline(segments, &task.task, task.checked) == NULL:
                return False
        task.checked += 1
    if stop == segments.queue.size:
        note_that_all_have_come(segments, &task.task)
    return True


cdef inline bint find_inputs(
        ShmTeam* segments, ReduceTask* task, int ring, int stop, int64_t offset) noexcept nogil:
    """Point the sources at this offset in the peers' next chunks, if those are all there."""
    cdef int64_t chunk
    cdef int rank
    for rank in range(stop):
        if rank != segments.queue.rank:
            chunk = first_chunk(segments, &task.task, rank, ring) + task.reduced
            # An inline slot is published after its first chunk.
            if task.reduced and not has_chunk(segments, rank, ring, chunk):
                return False
            segments.sources[rank] = chunk_of(segments, rank, ring, chunk) + offset
    return True


cdef inline void consume_inputs(
        ShmTeam* segments, ReduceTask* task, int ring, int stop) noexcept nogil:
    cdef int rank
    task.reduced += 1
    for rank in range(stop):
        if rank != segments.queue.rank:
            consume_before(segments, rank, ring,
                           first_chunk(segments, &task.task, rank, ring) + task.reduced)


cdef inline char* claim_input_slot(ShmTeam* segments, ReduceTask* task, int ring) noexcept nogil:
    if not task.announced and claim_inline(segments, &task.task) == NULL:
        return NULL
    return claim_slot(segments, ring)


cdef inline void publish_input(ShmTeam* segments, ReduceTask* task, int ring) noexcept nogil:
    cdef int64_t* starts = <int64_t*>inline_of(segments.own, &task.task).data
    publish_chunk(segments, ring)
    task.published += 1
    if not task.announced:
        starts[ring] = segments.produced[ring] - 1
        starts[SHARES] = segments.produced[SHARES]
        publish_inline(segments, &task.task)
        task.announced = True


# shm_direct: every rank publishes its whole input, and whoever wants a result reduces all it needs.
# One synchronisation; a rank reads n times its result's size.

cdef inline int source_count(const CollQueue* queue, const ReduceTask* task) noexcept nogil:
    """How many ranks, from rank 0 on, this one reduces the inputs of."""
    cdef int kind = task.task.signature.kind
    if kind == SCAN or kind == EXSCAN:
        return queue.rank + (kind == SCAN)
    return queue.size if kind != REDUCE or task.has_output else 0


cdef inline Ranks readers_of(const CollQueue* queue, const ReduceTask* task) noexcept nogil:
    cdef int kind = task.task.signature.kind
    if kind == REDUCE:
        return Ranks(task.task.signature.root, task.task.signature.root + (not task.has_output))
    return Ranks(queue.rank + 1 if kind == SCAN or kind == EXSCAN else 0, queue.size)


cdef inline void reduce_wanted(ShmTeam* segments, ReduceTask* task, int sources, int64_t start,
                               int64_t stop) noexcept nogil:
    """Reduce what this rank wants of the bytes from start to stop, at which the sources point."""
    cdef int64_t origin = 0
    cdef int rank = segments.queue.rank
    cdef int source
    if task.displacements != NULL:
        origin = task.displacements[rank] * task.itemsize
        stop = min(stop, task.displacements[rank + 1] * task.itemsize)
        if origin > start:
            for source in range(sources):
                segments.sources[source] = <char*>segments.sources[source] + origin - start
            start = origin
    if stop > start:
        reduce_piece(segments, task, sources, start, start - origin, stop - start, NULL)


cdef inline bint advance_inline(
        ShmTeam* segments, ReduceTask* task, int64_t nbytes) noexcept nogil:
    cdef int sources = source_count(segments.queue, task)
    cdef bint moved = False
    cdef InlineSlot* inlined
    cdef int rank
    if not task.announced:
        inlined = claim_inline(segments, &task.task)
        if inlined == NULL:
            return False
        pack_view(inlined.data, &task.input, 0, nbytes)
        publish_inline(segments, &task.task)
        task.announced = moved = True
    if all_agree(segments, task, sources):
        for rank in range(sources):
            segments.sources[rank] = inline_of(segments.of + rank, &task.task).data
        if sources:
            reduce_wanted(segments, task, sources, 0, nbytes)
        task.task.done = True
    elif segments.queue.engine.oversubscribed:
        consider_spinning(segments, &task.task)
    return moved


cdef bint advance_in_chunks(ShmTeam* segments, ReduceTask* task, int64_t nbytes) noexcept nogil:
    cdef int sources = source_count(segments.queue, task)
    cdef Ranks readers = readers_of(segments.queue, task)
    cdef int64_t chunks = (nbytes + SLOT_BYTES - 1) // SLOT_BYTES
    cdef int64_t start = task.published * SLOT_BYTES
    cdef int ring = ring_for(nbytes)
    cdef bint moved = False
    cdef char* slot
    if task.published < chunks and task.published < task.reduced + LOOKAHEAD:
        slot = claim_input_slot(segments, task, ring)
        if slot != NULL:
            if readers.first < readers.stop:
                fill_slot(segments, slot, &task.input, start, min(SLOT_BYTES, nbytes - start))
            add_readers(segments, ring, readers.first, readers.stop)
            publish_input(segments, task, ring)
            moved = True
    # In place, a chunk must be published before its result overwrites it.
    if (task.reduced < task.published and all_agree(segments, task, sources)
            and find_inputs(segments, task, ring, sources, 0)):
        start = task.reduced * SLOT_BYTES
        if sources:
            reduce_wanted(segments, task, sources, start, min(start + SLOT_BYTES, nbytes))
        consume_inputs(segments, task, ring, sources)
        moved = True
    task.task.done = task.reduced == chunks
    if segments.queue.engine.oversubscribed and chunks == task.published == 1 and (
            not task.task.done):
        consider_spinning(segments, &task.task)
    return moved


cdef bint advance_direct(Task* base) noexcept nogil:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef ShmTeam* segments = <ShmTeam*>base.queue.segments
    cdef int64_t nbytes = task.count * task.itemsize
    if nbytes <= INLINE_BYTES:
        return conclude(segments, base, advance_inline(segments, task, nbytes))
    return conclude(segments, base, advance_in_chunks(segments, task, nbytes))


# shm_tree: a rank reduces its input with its children's partial results, and publishes that for its
# parent. In an allreduce all then read the root's. A rank compares its signature with each that it
# reads from, so none gets a result unless all agree. With d levels it takes d + 1 synchronisations,
# and a rank reads at most FAN_IN + 1 times the data, whatever n is.

cdef inline int rank_at(const Task* task, int place) noexcept nogil:
    """The rank at a place in the tree. Places count from the root, level by level."""
    return (place + max(0, task.signature.root)) % task.queue.size


cdef inline char* find_partial(ShmTeam* segments, const ReduceTask* task, int rank,
                               int64_t index) noexcept nogil:
    """A chunk of the rank's partial result; NULL until it is there."""
    cdef int64_t nbytes = task.count * task.itemsize
    cdef InlineSlot* inlined = agreed_inline(segments, &task.task, rank)
    cdef int ring = ring_for(nbytes)
    if inlined == NULL:
        return NULL
    if nbytes <= INLINE_BYTES:
        return inlined.data
    index += first_chunk(segments, &task.task, rank, ring)
    return chunk_of(segments, rank, ring, index) if has_chunk(segments, rank, ring, index) else NULL


cdef inline void consume_partial(ShmTeam* segments, const ReduceTask* task, int rank,
                                 int64_t index) noexcept nogil:
    cdef int64_t nbytes = task.count * task.itemsize
    cdef int ring = ring_for(nbytes)
    if nbytes > INLINE_BYTES:
        consume_before(
            segments, rank, ring, first_chunk(segments, &task.task, rank, ring) + index + 1)


cdef inline bint pass_up(ShmTeam* segments, ReduceTask* task) noexcept nogil:
    """Reduce and publish the next chunk, if the children's are there and we have room for it."""
    cdef int size = segments.queue.size, rank = segments.queue.rank
    cdef int place = (rank + size - rank_at(&task.task, 0)) % size
    cdef int children = max(0, min(<int>FAN_IN, size - 1 - FAN_IN * place))
    cdef int64_t total = task.count * task.itemsize, start = task.published * SLOT_BYTES
    cdef int64_t nbytes = min(SLOT_BYTES, total - start)
    cdef int child, ring = ring_for(total)
    cdef bint own_is_last = rank == size - 1  # so that two ranks reduce in order
    cdef const void** partials = segments.sources + (not own_is_last)
    for child in range(children):
        partials[child] = find_partial(
            segments, task, rank_at(&task.task, FAN_IN * place + 1 + child), task.published)
        if partials[child] == NULL:
            return False
    if not task.announced and claim_inline(segments, &task.task) == NULL:
        return False
    cdef char* target = &inline_of(segments.own, &task.task).data[0] if (
        total <= INLINE_BYTES) else claim_slot(segments, ring)
    if target == NULL:
        return False
    if nbytes and children:
        segments.sources[children * own_is_last] = own_input(segments, task, start, nbytes)
        reduce_inputs(task.op, task.dtype, target, NULL, segments.sources, children + 1,
                      nbytes // task.itemsize, 1 if place else size)
    elif nbytes:
        fill_slot(segments, target, &task.input, start, nbytes)
    for child in range(children):
        consume_partial(
            segments, task, rank_at(&task.task, FAN_IN * place + 1 + child), task.published)
    cdef int parent = rank_at(&task.task, (place - 1) // FAN_IN if place else 0)
    if total <= INLINE_BYTES:
        publish_inline(segments, &task.task)
        task.published = 1
    else:
        if place or task.task.signature.kind == REDUCE:
            add_readers(segments, ring, parent, parent + 1)
        else:
            add_readers(segments, ring, 0, size)
        publish_input(segments, task, ring)
    return True


cdef inline bint take_result(ShmTeam* segments, ReduceTask* task) noexcept nogil:
    """Copy the root's next chunk to the output, if it is there."""
    cdef int root = rank_at(&task.task, 0)
    cdef int64_t start = task.gathered * SLOT_BYTES
    cdef char* result = find_partial(segments, task, root, task.gathered)
    if result == NULL:
        return False
    note_that_all_have_come(segments, &task.task)
    if task.count:
        write_piece(
            &task.output, start, result, min(SLOT_BYTES, task.count * task.itemsize - start))
    consume_partial(segments, task, root, task.gathered)
    task.gathered += 1
    return True


cdef bint advance_tree(Task* base) noexcept nogil:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef ShmTeam* segments = <ShmTeam*>base.queue.segments
    cdef int64_t chunks = max(1, (task.count * task.itemsize + SLOT_BYTES - 1) // SLOT_BYTES)
    cdef bint moved = False
    if segments.own.entered.value != base.signature.sequence:
        store_release(&segments.own.entered.value, base.signature.sequence)
    if task.published < chunks:
        moved = pass_up(segments, task)
    if base.signature.kind == REDUCE and not task.has_output:
        task.gathered = task.published
    elif task.gathered < task.published:
        moved |= take_result(segments, task)
    base.done = task.gathered == chunks
    return conclude(segments, base, moved)


# shm_sliced: every rank owns a slice. Step by step it publishes its input for the others'
# slices, reduces its own straight out of their slots, publishes that share and collects theirs.
# Two synchronisations per step, pipelined; a rank moves about twice the data, whatever n is.

cdef struct Slicing:
    int64_t share  # the most bytes of one slice in one step
    int64_t steps
    int64_t even  # the size of a slice, where all are equal


cdef inline Slicing slice_up(const CollQueue* queue, const ReduceTask* task) noexcept nogil:
    cdef Slicing slicing
    cdef int rank
    slicing.even = (task.count * task.itemsize + 64 * queue.size - 1) // (64 * queue.size) * 64
    cdef int64_t longest = slicing.even
    if task.displacements != NULL:
        for rank in range(queue.size):
            longest = max(longest,
                          (task.displacements[rank + 1] - task.displacements[rank]) * task.itemsize)
    slicing.share = min((longest + 63) // 64 * 64 or 64, SLOT_BYTES // (queue.size - 1) // 64 * 64)
    slicing.steps = max(1, (longest + slicing.share - 1) // slicing.share)
    return slicing


cdef inline int64_t find_piece(
        const ReduceTask* task, const Slicing* slicing, int rank, int64_t step,
        int64_t* start) noexcept nogil:
    """Set where the rank's piece of the step starts, and return its size."""
    cdef int64_t stop
    if task.displacements == NULL:
        start[0] = rank * slicing.even
        stop = min(start[0] + slicing.even, task.count * task.itemsize)
    else:
        start[0] = task.displacements[rank] * task.itemsize
        stop = task.displacements[rank + 1] * task.itemsize
    start[0] += step * slicing.share
    return max(0, min(slicing.share, stop - start[0]))


cdef inline bint publish_step(
        ShmTeam* segments, ReduceTask* task, const Slicing* slicing) noexcept nogil:
    cdef CollQueue* queue = segments.queue
    cdef char* slot = claim_input_slot(segments, task, INPUTS)
    cdef int64_t start, nbytes
    cdef int rank
    if slot == NULL:
        return False
    for rank in range(queue.size):
        if rank != queue.rank:
            nbytes = find_piece(task, slicing, rank, task.published, &start)
            if nbytes:
                fill_slot(segments, slot, &task.input, start, nbytes)
            slot += slicing.share
    add_readers(segments, INPUTS, 0, queue.size)
    publish_input(segments, task, INPUTS)
    return True


cdef inline bint reduce_step(
        ShmTeam* segments, ReduceTask* task, const Slicing* slicing) noexcept nogil:
    cdef CollQueue* queue = segments.queue
    cdef Ranks readers = readers_of(queue, task)
    cdef bint shares = task.task.signature.kind != REDUCE_SCATTER and readers.first < readers.stop
    cdef char* share = NULL
    cdef int64_t start
    cdef int rank
    if not (all_agree(segments, task, queue.size)
            and find_inputs(segments, task, INPUTS, queue.size, queue.rank * slicing.share)):
        return False
    for rank in range(queue.rank):  # a writer leaves no gap for its own slice
        segments.sources[rank] = <char*>segments.sources[rank] - slicing.share
    if shares:
        share = claim_slot(segments, SHARES)
        if share == NULL:
            return False
    cdef int64_t nbytes = find_piece(task, slicing, queue.rank, task.reduced, &start)
    reduce_piece(segments, task, queue.size, start, start if task.displacements == NULL
                 else task.reduced * slicing.share, nbytes, share)
    if shares:
        add_readers(segments, SHARES, readers.first, readers.stop)
        publish_chunk(segments, SHARES)
    consume_inputs(segments, task, INPUTS, queue.size)
    return True


cdef inline bint collect_step(
        ShmTeam* segments, ReduceTask* task, const Slicing* slicing) noexcept nogil:
    cdef CollQueue* queue = segments.queue
    cdef bint moved = False
    cdef int64_t chunk, start, nbytes
    cdef char* share
    cdef int rank
    while task.next_peer < queue.size - 1:
        rank = (queue.rank + 1 + task.next_peer) % queue.size
        chunk = first_chunk(segments, &task.task, rank, SHARES) + task.gathered
        if not has_chunk(segments, rank, SHARES, chunk):
            return moved
        nbytes = find_piece(task, slicing, rank, task.gathered, &start)
        share = chunk_of(segments, rank, SHARES, chunk)
        if nbytes and task.output.data != task.input.data:
            write_piece(&task.output, start, share, nbytes)
        elif nbytes:  # in place, the lines are in the cache already
            unpack_view(&task.output, start, share, nbytes)
        consume_before(segments, rank, SHARES, chunk + 1)
        task.next_peer += 1
        moved = True
    task.next_peer = 0
    task.gathered += 1
    return True


cdef bint advance_sliced(Task* base) noexcept nogil:
    cdef ReduceTask* task = <ReduceTask*>base
    cdef ShmTeam* segments = <ShmTeam*>base.queue.segments
    cdef Slicing slicing = slice_up(base.queue, task)
    cdef bint collects = base.signature.kind == ALLREDUCE or (
        base.signature.kind == REDUCE and task.has_output)
    cdef bint moved = False
    if task.published < slicing.steps and task.published < task.reduced + LOOKAHEAD:
        moved |= publish_step(segments, task, &slicing)
    if task.reduced < task.published:
        moved |= reduce_step(segments, task, &slicing)
    if not collects:
        task.gathered = task.reduced
    elif task.gathered < task.reduced:
        moved |= collect_step(segments, task, &slicing)
    base.done = task.gathered == slicing.steps
    return conclude(segments, base, moved)
