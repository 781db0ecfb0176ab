"""Every collective that only moves data, on shared memory.

A rank publishes one stream: a directory with an entry for each outgoing part, then the parts.
A short stream lies in the cell, and a long one goes through the ring. Readers pick out their own
parts, so nobody needs to know a size beforehand, and ranks with nothing to say to each other
never wait for each other. One synchronisation; every byte is copied in once and out per reader.
A part in device memory has only its entry there, and follows as a message.
"""

from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libc.string cimport memcpy

from ucomm.collectives.base.pending cimport (
    FIRST_ENTRY_TAG, Run, add_run, free_run, launch, next_flight, round_is_over)
from ucomm.collectives.base.queue cimport EVERYONE, NOBODY, ExchangeTask, Task, copy_own_parts, fail
from ucomm.collectives.shm.protocol cimport (
    CELL_BYTES, SHORT_SLOT_BYTES, SLOT_BYTES, Cell, Segments, add_readers, agreed_cell, cell_of,
    chunk_of, claim_cell, claim_slot, conclude, consider_spinning, consume_before, fill_slot,
    has_chunk, publish_cell, publish_chunk, ring_for)
from ucomm.core.datatype.view cimport (
    FOLLOWS, Descriptor, Part, copy_descriptor, descriptor_size, has_device_data, make_room,
    write_part, write_piece)
from ucomm.core.sys.system cimport full_fence, prefetch
from ucomm.core.transport.engine cimport DISAGREED, NO_MEMORY, PENDING

cdef enum:
    IN_CELL = -1  # as the ring of a stream
    STREAM_START = 64  # in a cell
    UNOPENED = -1  # as the offset of an incoming part
    READ = -2

cdef struct Heading:  # the cell's data, in the cache line of its signature
    int64_t first_chunk
    int64_t stream_bytes
    int32_t ring
    int32_t entries

cdef struct Entry:  # one cache line
    int64_t place  # the offset in the stream, above 16 bits that hold the peer
    Descriptor descriptor  # tiny data takes the room of the unused dimensions


cdef inline bint travels(const Part* part, int own_rank) noexcept nogil:
    return part.peer != NOBODY and part.peer != own_rank


cdef void launch_part(
        ExchangeTask* task, int peer, Part* part, int entry, bint sending) noexcept nogil:
    cdef Task* base = &task.task
    if base.run == NULL and add_run(base, sizeof(Run), task.capacity + base.queue.size) == NULL:
        task.unread += 1  # so that it cannot pass for done
    else:
        next_flight(<Run*>base.run)
        launch(base, <Run*>base.run, peer, part, FIRST_ENTRY_TAG + entry, sending)


# Writing

cdef void send_after(ExchangeTask* task, int index, Entry* entry) noexcept nogil:
    cdef Part* part = &task.parts[index]
    cdef int rank
    entry.descriptor.flags |= FOLLOWS
    if part.peer != EVERYONE:
        launch_part(task, part.peer, part, index, True)
    for rank in range(task.task.queue.size if part.peer == EVERYONE else 0):
        if rank != task.task.queue.rank:
            launch_part(task, rank, part, index, True)


cdef inline bint repeats_previous(const ExchangeTask* task, int index) noexcept nogil:
    """Whether the data is that of the part before, as for each neighbour of an allgather."""
    cdef const Part* part = &task.parts[index]
    return index and task.by_occurrence and travels(part - 1, task.task.queue.rank) and (
        part.data == part[-1].data and part.layout == part[-1].layout
        and part.descriptor.nbytes == part[-1].descriptor.nbytes > <int64_t>sizeof(Entry)
        and part.residence == NULL and part[-1].residence == NULL)


cdef inline void plan_stream(ExchangeTask* task) noexcept nogil:
    """Place the parts, starting with the next rank's, so that all readers have work at once."""
    cdef int rank = task.task.queue.rank
    cdef int64_t end = task.sends * sizeof(Entry)
    cdef int index = rank + 1 if rank + 1 < task.sends else 0
    cdef bint has_readers = False
    cdef Part* part
    cdef size_t head
    cdef int _
    for _ in range(task.sends):
        part = &task.parts[index]
        if travels(part, rank):
            has_readers = True
            head = 8 + descriptor_size(&part.descriptor)
            if head + part.descriptor.nbytes <= sizeof(Entry) or has_device_data(part):
                task.offsets[index] = index * sizeof(Entry) + head
            elif not repeats_previous(task, index):
                task.offsets[index] = end
                end += (part.descriptor.nbytes + 63) & ~63
        index = index + 1 if index + 1 < task.sends else 0
    for index in range(1, task.sends if task.by_occurrence else 0):
        if repeats_previous(task, index):
            task.offsets[index] = task.offsets[index - 1]
    task.stream_bytes = end if has_readers else 0
    for index in range(task.sends, task.sends + task.receives):
        task.offsets[index] = UNOPENED if travels(&task.parts[index], rank) else READ
        task.unread += task.offsets[index] == UNOPENED
    task.planned = True


cdef inline void write_stream(
        Segments* segments, ExchangeTask* task, char* target, int64_t start, int64_t stop,
        int ring) noexcept nogil:
    cdef Entry* entry
    cdef Part* part
    cdef int64_t first, last
    cdef int index
    for index in range(task.sends):
        part = &task.parts[index]
        entry = <Entry*>target + index
        if not travels(part, segments.queue.rank):
            if start == 0 and task.by_occurrence:
                entry.place = NOBODY
            continue
        if start == 0:
            entry.place = task.offsets[index] << 16 | (part.peer & 0xffff)
            copy_descriptor(&entry.descriptor, &part.descriptor)
        first = max(start, task.offsets[index])
        last = min(stop, task.offsets[index] + part.descriptor.nbytes)
        if has_device_data(part):
            last = first
            if start == 0:
                send_after(task, index, entry)
        elif first < last and not repeats_previous(task, index):
            fill_slot(segments, target + first - start, part, first - task.offsets[index],
                      last - first)
        if ring != IN_CELL and (first < last or start == 0):
            if part.peer == EVERYONE:
                add_readers(segments, ring, 0, segments.queue.size)
            else:
                add_readers(segments, ring, part.peer, part.peer + 1)


cdef inline bint publish(Segments* segments, ExchangeTask* task) noexcept nogil:
    """Write the next piece of our stream, if there is room."""
    cdef Cell* cell = cell_of(segments.own, &task.task)
    cdef Heading heading = Heading(0, task.stream_bytes, IN_CELL, task.sends)
    cdef int64_t stop = task.stream_bytes
    cdef char* slot
    if not task.announced and claim_cell(segments, &task.task) == NULL:
        return False
    if task.stream_bytes <= CELL_BYTES - STREAM_START:
        write_stream(segments, task, <char*>cell + STREAM_START, 0, stop, IN_CELL)
    else:
        heading.ring = ring_for(task.stream_bytes)
        heading.first_chunk = segments.produced[heading.ring]
        slot = claim_slot(segments, heading.ring)
        if slot == NULL:
            return False
        stop = min(stop, task.published + SLOT_BYTES)
        write_stream(segments, task, slot, task.published, stop, heading.ring)
        publish_chunk(segments, heading.ring)
    task.published = stop
    if not task.announced:
        memcpy(cell.data, &heading, sizeof(heading))
        publish_cell(segments, &task.task)
        task.announced = True
    return True


# Reading

cdef inline const Entry* find_entry(
        const ExchangeTask* task, const Part* part, const Entry* entries, int count) noexcept nogil:
    cdef int skipped = 0
    cdef int index
    if not task.by_occurrence:
        return entries + part.position
    for index in range(count):
        skipped += entries[index].place & 0xffff == task.task.queue.rank
        if skipped > part.position:
            return entries + index
    return NULL


cdef inline bint open_part(Segments* segments, ExchangeTask* task, int index) noexcept nogil:
    """Look the part up in its sender's directory; if its data is at hand, read that too."""
    cdef Part* part = &task.parts[index]
    cdef char* stream = <char*>cell_of(segments.of[part.peer], &task.task) + STREAM_START
    prefetch(<Entry*>stream + part.position)
    cdef Cell* cell = agreed_cell(segments, &task.task, part.peer)
    if cell == NULL:
        return False
    cdef const Heading* heading = <Heading*>cell.data
    cdef bint chunked = heading.ring != IN_CELL
    if chunked:
        stream = chunk_of(segments, part.peer, heading.ring, heading.first_chunk)
    cdef const Entry* entry = find_entry(task, part, <Entry*>stream, heading.entries)
    cdef bint follows = entry != NULL and entry.descriptor.flags & FOLLOWS
    if entry == NULL or not (follows or make_room(part, &entry.descriptor)):
        fail(segments.queue, DISAGREED if entry == NULL else NO_MEMORY, part.peer)
        return False
    if chunked and part.descriptor.nbytes and not follows:
        task.offsets[index] = entry.place >> 16
        task.offsets[index + task.receives] = 0
    else:
        if follows:
            launch_part(task, part.peer, part, entry - <Entry*>stream, False)
        else:
            write_part(part, 0, stream + (entry.place >> 16), part.descriptor.nbytes)
        task.offsets[index] = READ
        task.unread -= 1
    task.chunked |= chunked
    return True


cdef inline bint read_chunk(Segments* segments, ExchangeTask* task, int index) noexcept nogil:
    cdef Part* part = &task.parts[index]
    cdef const Heading* heading = <Heading*>cell_of(segments.of[part.peer], &task.task).data
    cdef int64_t* done = &task.offsets[index + task.receives]
    cdef int64_t chunk = task.offsets[index] // SLOT_BYTES
    cdef int64_t within = task.offsets[index] - chunk * SLOT_BYTES
    cdef int64_t nbytes = min(SLOT_BYTES - within, part.descriptor.nbytes - done[0])
    if chunk and not has_chunk(segments, part.peer, heading.ring, heading.first_chunk + chunk):
        return False
    cdef char* slot = chunk_of(segments, part.peer, heading.ring, heading.first_chunk + chunk)
    write_piece(part, done[0], slot + within, nbytes)
    done[0] += nbytes
    task.offsets[index] += nbytes
    if done[0] == part.descriptor.nbytes:
        task.offsets[index] = READ
        task.unread -= 1
    return True


cdef void release_chunks(Segments* segments, ExchangeTask* task) noexcept nogil:
    """Tell each writer the first of its chunks that we still need."""
    cdef const Heading* heading
    cdef int64_t needed
    cdef int index, peer
    cdef int first = task.sends
    cdef int stop = task.sends + task.receives
    for index in range(first, stop):
        if task.parts[index].peer != NOBODY:
            segments.needed[task.parts[index].peer] = INT64_MAX
    for index in range(first, stop):
        peer = task.parts[index].peer
        if task.offsets[index] != READ:
            segments.needed[peer] = min(segments.needed[peer], task.offsets[index])
    for index in range(first, stop):
        peer = task.parts[index].peer
        if not travels(&task.parts[index], segments.queue.rank):
            continue
        needed = segments.needed[peer]
        heading = <Heading*>cell_of(segments.of[peer], &task.task).data
        if needed != UNOPENED and heading.ring != IN_CELL:
            needed = min(needed, heading.stream_bytes + SLOT_BYTES - 1)
            consume_before(
                segments, peer, heading.ring, heading.first_chunk + needed // SLOT_BYTES)


cdef inline bint read_parts(Segments* segments, ExchangeTask* task) noexcept nogil:
    cdef bint moved = False
    cdef int index
    for index in range(task.sends, task.sends + task.receives):
        if task.offsets[index] == UNOPENED:
            moved |= open_part(segments, task, index)
        if task.offsets[index] >= 0:
            moved |= read_chunk(segments, task, index)
    if moved and task.chunked:
        release_chunks(segments, task)
    return moved


cdef inline bint is_only_root(Segments* segments, ExchangeTask* task) noexcept nogil:
    """A root that reads nothing glances at the others' cells: of two such, one sees the other."""
    cdef int rank
    full_fence()
    for rank in range(segments.queue.size):
        if rank != segments.queue.rank:
            agreed_cell(segments, &task.task, rank)
    return segments.queue.revocation.outcome == PENDING


cdef bint advance_exchange(Task* base) noexcept nogil:
    cdef ExchangeTask* task = <ExchangeTask*>base
    cdef Segments* segments = <Segments*>base.queue.segments
    cdef bint moved = False
    if not task.planned:
        plan_stream(task)
        task.only_root = base.signature.root == base.queue.rank and not task.unread
    if task.published < task.stream_bytes:
        moved = publish(segments, task)
    if task.unread:
        moved |= read_parts(segments, task)
    if task.published == task.stream_bytes:
        if not task.copied_own:
            task.copied_own = copy_own_parts(task)
        base.done = task.copied_own and not task.unread and (
            not task.only_root or is_only_root(segments, task))
        if base.run != NULL:
            base.done &= round_is_over(base, <Run*>base.run)
            if base.done:
                free_run(base)
        elif task.unread and base.queue.engine.crowded and task.stream_bytes <= SHORT_SLOT_BYTES:
            consider_spinning(segments, base)
    return conclude(segments, base, moved)
