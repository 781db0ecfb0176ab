"""Runs the collectives that only move data, on shared memory.

A rank publishes one *stream*: a directory with a header for each outgoing block, then the blocks. A
short stream lies in the inline slot, and a long one goes through the ring. Readers pick out their
own blocks, so nobody needs to know a size beforehand, and ranks with nothing for each other never
wait for each other. It takes one synchronisation; every byte is copied in once, and out once for
each reader. A block in device memory has only its header there, and follows as a message. So does a
large one that is read once, since a message can be copied just once.
"""

from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.pending cimport (
    FIRST_ENTRY_TAG, ExecState, add_exec_state, free_exec_states, post_transfer, round_is_over)
from ucomm.collectives.base.queue cimport (
    EVERYONE, NOBODY, ExchangeTask, Task, copy_own_blocks, fail)
from ucomm.collectives.shm.protocol cimport (
    INLINE_SLOT_BYTES, SHORT_SLOT_BYTES, SLOT_BYTES, InlineSlot, ShmTeam, add_readers,
    agreed_inline, chunk_of, claim_inline, claim_slot, conclude, consider_spinning, consume_before,
    fill_slot, has_chunk, inline_of, publish_chunk, publish_inline, ring_for)
from ucomm.core.datatype.view cimport (
    FOLLOWS, BufferView, Descriptor, alloc_recv_buffer, copy_descriptor, descriptor_size,
    has_device_data, unpack_view, write_piece)
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.sys.system cimport full_fence, prefetch
from ucomm.core.transport.engine cimport DISAGREED, NO_MEMORY, PENDING

cdef enum:
    INLINE = -1  # as the ring of a stream
    STREAM_START = 64  # in an inline slot
    UNOPENED = -1  # as the offset of an incoming block
    READ = -2
    SINGLE_COPY_BYTES = 2097152  # a smaller block lies in small pages, which are slow to pin
    OWN_COPY_DELAY = 64  # the most rounds; far shorter than the copy

cdef struct StreamHeader:  # the inline slot's data, in the cache line of its signature
    int64_t first_chunk
    int64_t stream_bytes
    int32_t ring
    int32_t entries

cdef struct BlockHeader:  # one cache line
    int64_t place  # the offset in the stream, above 16 bits that hold the peer
    Descriptor descriptor  # tiny data takes the place of the unused dimensions


cdef inline bint travels(const BufferView* block, int own_rank) noexcept nogil:
    return block.peer != NOBODY and block.peer != own_rank


cdef inline bint repeats_previous(const ExchangeTask* task, int index) noexcept nogil:
    """Whether the data is that of the block before, as for each neighbour of an allgather."""
    cdef const BufferView* block = &task.views[index]
    return index and task.by_occurrence and travels(block - 1, task.task.queue.rank) and (
        block.data == block[-1].data and block.layout == block[-1].layout
        and block.descriptor.nbytes == block[-1].descriptor.nbytes > <int64_t>sizeof(BlockHeader)
        and block.mem_info == NULL and block[-1].mem_info == NULL)


cdef bint is_read_once(const ExchangeTask* task, const BufferView* block) noexcept nogil:
    """Whether one rank reads an outgoing block, once. Other data is better copied in for all."""
    cdef int index = block - task.views
    if block.peer == EVERYONE:
        return task.task.queue.size == 2 and task.task.signature.root != -1
    return not (repeats_previous(task, index) or (
        index + 1 < task.sends and repeats_previous(task, index + 1)))


cdef inline bint follows_as_message(const ExchangeTask* task,
                                    const BufferView* block) noexcept nogil:
    """Whether a block is on a device, or is better sent by a single copy."""
    return has_device_data(block) or (
        block.descriptor.nbytes >= SINGLE_COPY_BYTES and block.layout == NULL
        and task.task.queue.engine.shm.allows_single_copy and is_read_once(task, block))


cdef void post_block(
        ExchangeTask* task, int peer, BufferView* block, int entry, bint sending) noexcept nogil:
    cdef Task* base = &task.task
    if base.run == NULL and add_exec_state(
            base, sizeof(ExecState), task.capacity + base.queue.size) == NULL:
        task.unread += 1  # so that it cannot pass for done
    else:
        post_transfer(base, <ExecState*>base.run, peer, block, FIRST_ENTRY_TAG + entry, sending)


# Writing

cdef void send_after(ExchangeTask* task, int index, BlockHeader* entry) noexcept nogil:
    cdef BufferView* block = &task.views[index]
    cdef int rank
    entry.descriptor.flags |= FOLLOWS
    for rank in range(task.task.queue.size):
        if block.peer in (rank, EVERYONE) and rank != task.task.queue.rank:
            post_block(task, rank, block, index, True)


cdef inline void plan_stream(ExchangeTask* task) noexcept nogil:
    """Place the blocks, starting with the next rank's, so that all readers have work at once."""
    cdef int rank = task.task.queue.rank, sends = task.sends, unread = 0
    cdef BufferView* views = task.views
    cdef int64_t* offsets = task.offsets
    cdef int64_t end = sends * sizeof(BlockHeader)
    cdef int index = rank + 1 if rank + 1 < sends else 0
    cdef int64_t own_bytes = 0
    cdef bint has_readers = False, has_own_block = False
    cdef BufferView* block
    cdef size_t head
    cdef int _
    for _ in range(sends):
        block = &views[index]
        if travels(block, rank):
            has_readers = True
            head = 8 + descriptor_size(&block.descriptor)
            if head + block.descriptor.nbytes <= sizeof(BlockHeader) or follows_as_message(
                    task, block):
                offsets[index] = index * sizeof(BlockHeader) + head
            elif not repeats_previous(task, index):
                offsets[index] = end
                end += (block.descriptor.nbytes + 63) & ~63
        elif block.peer == rank:
            own_bytes = block.descriptor.nbytes
        index = index + 1 if index + 1 < sends else 0
    for index in range(1, sends if task.by_occurrence else 0):
        if repeats_previous(task, index):
            offsets[index] = offsets[index - 1]
    for index in range(sends, sends + task.receives):
        if travels(&views[index], rank):
            offsets[index] = UNOPENED
            unread += 1
        else:
            offsets[index] = READ
            has_own_block |= views[index].peer == rank
    task.copied_own = not has_own_block
    # A gather's root first lets the single copies start, which its senders can then make meanwhile.
    task.own_copy_delay = 0 if has_readers or own_bytes < SINGLE_COPY_BYTES else OWN_COPY_DELAY
    task.stream_bytes, task.unread, task.planned = end if has_readers else 0, unread, True


cdef inline void write_stream(ShmTeam* segments, ExchangeTask* task, char* target, int64_t start,
                              int64_t stop, int ring) noexcept nogil:
    cdef BlockHeader* entry
    cdef BufferView* block
    cdef int64_t offset, first, last
    cdef int index, rank = segments.queue.rank
    for index in range(task.sends):
        block = &task.views[index]
        entry = <BlockHeader*>target + index
        if not travels(block, rank):
            if start == 0 and task.by_occurrence:
                entry.place = NOBODY
            continue
        offset = task.offsets[index]
        if start == 0:
            entry.place = offset << 16 | (block.peer & 0xffff)
            copy_descriptor(&entry.descriptor, &block.descriptor)
        first = max(start, offset)
        last = min(stop, offset + block.descriptor.nbytes)
        if follows_as_message(task, block):
            last = first
            if start == 0:
                send_after(task, index, entry)
        elif first < last and not repeats_previous(task, index):
            fill_slot(segments, target + first - start, block, first - offset, last - first)
        if ring != INLINE and (first < last or start == 0):
            if block.peer == EVERYONE:
                add_readers(segments, ring, 0, segments.queue.size)
            else:
                add_readers(segments, ring, block.peer, block.peer + 1)


cdef inline bint publish(ShmTeam* segments, ExchangeTask* task) noexcept nogil:
    """Write the next piece of our stream, if there is room."""
    cdef InlineSlot* inlined = inline_of(segments.own, &task.task)
    cdef StreamHeader header = StreamHeader(0, task.stream_bytes, INLINE, task.sends)
    cdef int64_t stop = task.stream_bytes
    cdef char* slot
    if not task.announced and claim_inline(segments, &task.task) == NULL:
        return False
    if task.stream_bytes <= INLINE_SLOT_BYTES - STREAM_START:
        write_stream(segments, task, <char*>inlined + STREAM_START, 0, stop, INLINE)
    else:
        header.ring = ring_for(task.stream_bytes)
        header.first_chunk = segments.produced[header.ring]
        slot = claim_slot(segments, header.ring)
        if slot == NULL:
            return False
        stop = min(stop, task.published + SLOT_BYTES)
        write_stream(segments, task, slot, task.published, stop, header.ring)
        publish_chunk(segments, header.ring)
    task.published = stop
    if not task.announced:
        memcpy(inlined.data, &header, sizeof(header))
        publish_inline(segments, &task.task)
        task.announced = True
    return True


# Reading

cdef inline const BlockHeader* find_entry(const ExchangeTask* task, const BufferView* block,
                                          const BlockHeader* entries, int count) noexcept nogil:
    cdef int skipped = 0
    cdef int index
    if not task.by_occurrence:
        return entries + block.position
    for index in range(count):
        skipped += entries[index].place & 0xffff == task.task.queue.rank
        if skipped > block.position:
            return entries + index
    return NULL


cdef inline bint open_block(ShmTeam* segments, ExchangeTask* task, int index) noexcept nogil:
    """Look the block up in its sender's directory; if its data is at hand, read that too."""
    cdef BufferView* block = &task.views[index]
    cdef char* stream = <char*>inline_of(segments.of + block.peer, &task.task) + STREAM_START
    prefetch(<BlockHeader*>stream + block.position)
    cdef InlineSlot* inlined = agreed_inline(segments, &task.task, block.peer)
    if inlined == NULL:
        return False
    cdef const StreamHeader* header = <StreamHeader*>inlined.data
    cdef bint chunked = header.ring != INLINE
    if chunked:
        stream = chunk_of(segments, block.peer, header.ring, header.first_chunk)
    cdef const BlockHeader* entry = find_entry(task, block, <BlockHeader*>stream, header.entries)
    cdef bint follows = entry != NULL and entry.descriptor.flags & FOLLOWS
    if entry == NULL or not (follows or alloc_recv_buffer(block, &entry.descriptor)):
        fail(segments.queue, DISAGREED if entry == NULL else NO_MEMORY, block.peer)
        return False
    if chunked and block.descriptor.nbytes and not follows:
        task.offsets[index] = entry.place >> 16
        task.offsets[index + task.receives] = 0
    else:
        if follows:
            post_block(task, block.peer, block, entry - <BlockHeader*>stream, False)
        else:
            unpack_view(block, 0, stream + (entry.place >> 16), block.descriptor.nbytes)
        task.offsets[index] = READ
        task.unread -= 1
    task.chunked |= chunked
    return True


cdef inline bint read_chunk(ShmTeam* segments, ExchangeTask* task, int index) noexcept nogil:
    cdef BufferView* block = &task.views[index]
    cdef InlineSlot* inlined = inline_of(segments.of + block.peer, &task.task)
    cdef const StreamHeader* header = <StreamHeader*>inlined.data
    cdef int64_t* done = &task.offsets[index + task.receives]
    cdef int64_t chunk = task.offsets[index] // SLOT_BYTES
    cdef int64_t within = task.offsets[index] - chunk * SLOT_BYTES
    cdef int64_t nbytes = min(SLOT_BYTES - within, block.descriptor.nbytes - done[0])
    if chunk and not has_chunk(segments, block.peer, header.ring, header.first_chunk + chunk):
        return False
    cdef char* slot = chunk_of(segments, block.peer, header.ring, header.first_chunk + chunk)
    write_piece(block, done[0], slot + within, nbytes)
    done[0] += nbytes
    task.offsets[index] += nbytes
    if done[0] == block.descriptor.nbytes:
        task.offsets[index] = READ
        task.unread -= 1
    return True


cdef void release_chunks(ShmTeam* segments, ExchangeTask* task) noexcept nogil:
    """Tell each writer the first of its chunks that we still need."""
    cdef const StreamHeader* header
    cdef int64_t needed
    cdef int index, peer
    cdef int first = task.sends
    cdef int stop = task.sends + task.receives
    for index in range(first, stop):
        if task.views[index].peer != NOBODY:
            segments.peers[task.views[index].peer].needed = INT64_MAX
    for index in range(first, stop):
        peer = task.views[index].peer
        if task.offsets[index] != READ:
            segments.peers[peer].needed = min(segments.peers[peer].needed, task.offsets[index])
    for index in range(first, stop):
        peer = task.views[index].peer
        if not travels(&task.views[index], segments.queue.rank):
            continue
        needed = segments.peers[peer].needed
        header = <StreamHeader*>inline_of(segments.of + peer, &task.task).data
        if needed != UNOPENED and header.ring != INLINE:
            needed = min(needed, header.stream_bytes + SLOT_BYTES - 1)
            consume_before(
                segments, peer, header.ring, header.first_chunk + needed // SLOT_BYTES)


cdef inline bint read_blocks(ShmTeam* segments, ExchangeTask* task) noexcept nogil:
    cdef bint moved = False
    cdef int index
    for index in range(task.sends, task.sends + task.receives):
        if task.offsets[index] == UNOPENED:
            moved |= open_block(segments, task, index)
        if task.offsets[index] >= 0:
            moved |= read_chunk(segments, task, index)
    if moved and task.chunked:
        release_chunks(segments, task)
    return moved


cdef inline bint is_only_root(ShmTeam* segments, ExchangeTask* task) noexcept nogil:
    """Check that no other rank takes itself for the root. Of two that do, one sees the other."""
    cdef int rank
    full_fence()
    for rank in range(segments.queue.size):
        if rank != segments.queue.rank:
            agreed_inline(segments, &task.task, rank)
    return segments.queue.revocation.outcome == PENDING


cdef bint advance_exchange(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef ShmTeam* segments = <ShmTeam*>base.queue.segments
    cdef bint moved = False
    if not task.planned:
        plan_stream(task)
        task.only_root = base.signature.root == base.queue.rank and not task.unread
    if task.published < task.stream_bytes:
        moved = publish(segments, task)
    if task.unread:
        moved |= read_blocks(segments, task)
    if task.published == task.stream_bytes:
        if task.own_copy_delay:
            task.own_copy_delay = task.own_copy_delay - 1 if task.unread else 0
            moved = True
        elif not task.copied_own:
            task.copied_own = copy_own_blocks(task)
        base.done = task.copied_own and not task.unread and (
            not task.only_root or is_only_root(segments, task))
        if base.run != NULL:
            base.done &= round_is_over(base, <ExecState*>base.run)
            if base.done:
                free_exec_states(base)
        elif task.unread and base.queue.engine.oversubscribed and (
                task.stream_bytes <= SHORT_SLOT_BYTES):
            consider_spinning(segments, base)
    return conclude(segments, base, moved)
