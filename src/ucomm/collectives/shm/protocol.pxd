# The protocol of collectives in shared memory. Its rings of slots are not those of messages.
#
# Every rank has its part of a communicator's segment, which it alone
# writes and all others read. The segment starts with a `Header`, then has each rank's `RankPart`,
# and then each rank's `Slots`, so small collectives need few page tables.
#
# For each collective a rank publishes an *inline slot*: its signature, with small data beside it.
# Larger data goes in chunks through a ring of larger slots. A writer reuses an inline slot once all
# ranks have finished the collective that last used it, and a ring's slot once the chunk's readers
# have consumed it. So a rank that only writes, like the root of a broadcast, runs ahead. Data of a
# few KiB has a ring with many more slots, since where cores are short each full ring costs a task
# switch.
#
# Ordering, on Arm as on x86: data is written before a release store of its inline slot's sequence
# or of `produced`, and read after an acquire load of that. Readers finish reading before a release
# store of `consumed` or `finished`, which the writer acquires before it overwrites. A sleeper
# sets its bit, fences, and looks again; a publisher stores, fences, and reads the bits. With
# full fences on both sides, at least one of the two sees the other's store. Stores that go
# past the cache are not ordered by a release store, so the code that makes them ends with a fence.

from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport CollQueue, Task, disagree, fail, signature_at
from ucomm.collectives.base.signature cimport Signature, agree
from ucomm.core.datatype.layout cimport LONG_COPY_BYTES, CopyTuner, pack_for_peer
from ucomm.core.datatype.view cimport BufferView, pack_view
from ucomm.core.sys.segments cimport SegmentName
from ucomm.core.sys.system cimport (
    exchange_acquire, full_fence, load_acquire, now, prefetch_for_writing, sched_getcpu,
    store_release)
from ucomm.core.transport.dispatch cimport post_control
from ucomm.core.transport.engine cimport Mapping, Peer
from ucomm.core.transport.protocol cimport CREDIT


cdef extern from "sys/affinity.h" nogil:
    void move_to_emptier_core(const int* cores, int ranks, int here)

cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t word)

cdef enum:
    MAX_RANKS = 256
    INLINE_SLOTS = 64
    RELEASE_BATCH = 16  # inline slots
    INLINE_SLOT_BYTES = 1024
    INLINE_BYTES = 984  # after the signature
    SLOTS = 4
    SLOT_BYTES = 131072
    SHORT_SLOTS = 32
    SHORT_SLOT_BYTES = 16384
    # Large arrays begin just behind the start of a page, and a copy is up to 1.6 times slower
    # where source and target lie nearly alike in their pages.
    SLOT_SHIFT = 2048
    WAITS_PER_CLOCK_READ = 16
    CORE_CHECKS_PER_SECOND = 1000

cdef enum:  # the rings
    INPUTS
    SHARES  # of a sliced reduction's result
    SHORT_INPUTS
    RINGS

cdef struct Counter:
    int64_t value
    char padding[120]  # neighbouring cache lines are fetched in pairs

cdef struct InlineSlot:
    Signature signature
    char data[INLINE_BYTES]

cdef struct Header:
    uint64_t cookie
    char padding[120]
    int64_t sleepers[16]  # a bit for each rank, and padding
    int64_t cores[MAX_RANKS]  # where each rank last ran, if ranks outnumber cores

cdef struct RankPart:
    InlineSlot inline_slots[INLINE_SLOTS]
    Counter entered  # the sequence number of the last collective on a tree, which publishes late
    Counter finished  # the sequence number of the last collective
    Counter released  # the same, up to a batch behind, so that polling it slows nobody
    Counter memory_types[2]  # whether its data is on a device, for alternate calls
    Counter offered  # the sequence number of the last collective that it offered to run on its GPU
    Counter produced[RINGS]  # chunks, ever
    int64_t consumed[MAX_RANKS][RINGS]  # of each writer's chunks

cdef struct Slots:
    char long_slots[2][SLOTS][SLOT_BYTES]
    char short_slots[SHORT_SLOTS][SHORT_SLOT_BYTES]
    char scratch[SLOT_BYTES]  # which nobody else reads

cdef struct Readers:
    uint64_t words[MAX_RANKS >> 6]

cdef struct PeerState:
    int64_t consumed[RINGS]  # of our chunks, as last seen
    int64_t needed  # the first offset in its stream that we have yet to read

cdef struct ShmTeam:  # this rank's private view of a team's segment
    Mapping mapping
    CollQueue* queue
    SegmentName name
    Header* header
    RankPart* own
    RankPart* of  # by rank, as are the next three
    Slots* slots
    PeerState* peers
    const void** sources
    int64_t all_finished  # a lower bound
    int laggard  # the rank that last kept an inline slot in use
    int64_t released
    int64_t inline_uses[INLINE_SLOTS]
    int64_t produced[RINGS]
    Readers long_readers[2][SLOTS]
    Readers short_readers[SHORT_SLOTS]
    CopyTuner copy_tuner
    unsigned waits
    double next_core_check
    int memory_type_turn
    int departures_seen
    bint has_departed_peer


cdef inline InlineSlot* inline_of(RankPart* segment, const Task* task) noexcept nogil:
    return &segment.inline_slots[<size_t>task.signature.sequence % INLINE_SLOTS]


cdef inline InlineSlot* claim_inline(ShmTeam* segments, const Task* task) noexcept nogil:
    """Our inline slot for this collective; NULL while somebody may still read what it holds."""
    cdef int64_t last_use = segments.inline_uses[<size_t>task.signature.sequence % INLINE_SLOTS]
    if last_use > segments.all_finished and not have_all_finished(segments, last_use):
        return NULL
    return inline_of(segments.own, task)


cdef inline bint have_all_finished(ShmTeam* segments, int64_t sequence) noexcept nogil:
    """Look at the rank that was behind last time first, so that polling reads one counter."""
    cdef bint batched = sequence + RELEASE_BATCH <= segments.own.finished.value
    cdef int64_t finished, least = INT64_MAX
    cdef int _, rank = segments.laggard
    for _ in range(segments.queue.size):
        finished = load_acquire(
            &segments.of[rank].released.value if batched else &segments.of[rank].finished.value)
        if finished < sequence:
            segments.laggard = segments.queue.awaited = rank
            return False
        least = min(least, finished)
        rank = rank + 1 if rank + 1 < segments.queue.size else 0
    segments.all_finished = least
    return True


cdef inline void note_that_all_have_come(ShmTeam* segments, const Task* task) noexcept nogil:
    """They have then finished the earlier collectives, and no counter need be read to know it."""
    segments.all_finished = task.signature.sequence - 1


cdef inline void publish_inline(ShmTeam* segments, const Task* task) noexcept nogil:
    cdef Signature* signature = &inline_of(segments.own, task).signature
    memcpy(<char*>signature + 8, <const char*>&task.signature + 8, sizeof(Signature) - 8)
    store_release(&signature.sequence, task.signature.sequence)
    segments.inline_uses[<size_t>task.signature.sequence % INLINE_SLOTS] = task.signature.sequence
    # Take a coming inline slot back from its last readers now, rather than when it is written.
    cdef char* coming = <char*>&segments.own.inline_slots[
        <size_t>(task.signature.sequence + 2) % INLINE_SLOTS]
    prefetch_for_writing(coming)
    prefetch_for_writing(coming + 64)


cdef inline void report_disagreement(
        ShmTeam* segments, const Task* task, int rank) noexcept nogil:
    """Blame the earliest collective in which the rank's inline slot differs from our signature."""
    cdef Signature theirs = inline_of(segments.of + rank, task).signature
    cdef const Signature* earlier
    cdef const Signature* ours
    cdef int64_t sequence
    for sequence in range(max(1, theirs.sequence - INLINE_SLOTS // 2), theirs.sequence):
        earlier = &segments.of[rank].inline_slots[<size_t>sequence % INLINE_SLOTS].signature
        ours = signature_at(segments.queue, sequence)
        if load_acquire(&earlier.sequence) == sequence and not agree(earlier, ours):
            theirs = earlier[0]
            break
    disagree(segments.queue, rank, &theirs)


cdef inline InlineSlot* agreed_inline(
        ShmTeam* segments, const Task* task, int rank) noexcept nogil:
    """The rank's inline slot, once it is there. NULL before, and if its signature differs."""
    cdef InlineSlot* inlined = inline_of(segments.of + rank, task)
    if load_acquire(&inlined.signature.sequence) != task.signature.sequence:
        segments.queue.awaited = rank
        return NULL
    if agree(&inlined.signature, &task.signature):
        return inlined
    report_disagreement(segments, task, rank)
    return NULL


cdef inline int ring_for(int64_t nbytes) noexcept nogil:
    return SHORT_INPUTS if nbytes <= SHORT_SLOT_BYTES else INPUTS


cdef inline int64_t slot_count(int ring) noexcept nogil:
    return SHORT_SLOTS if ring == SHORT_INPUTS else SLOTS


cdef inline Readers* next_readers(ShmTeam* segments, int ring) noexcept nogil:
    if ring == SHORT_INPUTS:
        return &segments.short_readers[<size_t>segments.produced[ring] % SHORT_SLOTS]
    return &segments.long_readers[ring][<size_t>segments.produced[ring] % SLOTS]


cdef inline char* chunk_of(ShmTeam* segments, int rank, int ring, int64_t chunk) noexcept nogil:
    if ring == SHORT_INPUTS:
        return segments.slots[rank].short_slots[<size_t>chunk % SHORT_SLOTS]
    return segments.slots[rank].long_slots[ring][<size_t>chunk % SLOTS]


cdef inline int words_for(int ranks) noexcept nogil:
    return (ranks + 63) >> 6


cdef inline char* claim_slot(ShmTeam* segments, int ring) noexcept nogil:
    """The slot for our next chunk; NULL while a reader still needs the chunk in it."""
    cdef int64_t chunk = segments.produced[ring]
    cdef uint64_t* readers = next_readers(segments, ring).words
    cdef int own_rank = segments.queue.rank
    cdef int64_t* seen
    cdef int word, rank
    for word in range(words_for(segments.queue.size)):
        while readers[word]:
            rank = 64 * word + lowest_bit(readers[word])
            seen = &segments.peers[rank].consumed[ring]
            if rank != own_rank and seen[0] <= chunk - slot_count(ring):
                seen[0] = load_acquire(&segments.of[rank].consumed[own_rank][ring])
                if seen[0] <= chunk - slot_count(ring):
                    segments.queue.awaited = rank
                    return NULL
            readers[word] &= readers[word] - 1
    return chunk_of(segments, own_rank, ring, chunk)


cdef inline void add_readers(ShmTeam* segments, int ring, int first, int stop) noexcept nogil:
    """Name ranks that will consume the chunk in the claimed slot."""
    cdef Readers* readers = next_readers(segments, ring)
    cdef int count
    while first < stop:
        count = min(stop - first, 64 - (first & 63))
        readers.words[first >> 6] |= ~<uint64_t>0 >> (64 - count) << (first & 63)
        first += count


cdef inline void publish_chunk(ShmTeam* segments, int ring) noexcept nogil:
    segments.produced[ring] += 1
    store_release(&segments.own.produced[ring].value, segments.produced[ring])


cdef inline bint has_chunk(ShmTeam* segments, int rank, int ring, int64_t chunk) noexcept nogil:
    if load_acquire(&segments.of[rank].produced[ring].value) > chunk:
        return True
    segments.queue.awaited = rank
    return False


cdef inline void consume_before(
        ShmTeam* segments, int rank, int ring, int64_t chunk) noexcept nogil:
    store_release(&segments.own.consumed[rank][ring], chunk)


cdef inline void fill_slot(ShmTeam* segments, char* slot, const BufferView* view, int64_t offset,
                           int64_t nbytes) noexcept nogil:
    if nbytes < LONG_COPY_BYTES:
        pack_view(slot, view, offset, nbytes)
    else:
        pack_for_peer(&segments.copy_tuner, slot, view.data, view.layout, offset, nbytes)


cdef inline void check_departed_peers(ShmTeam* segments, const Task* task) noexcept nogil:
    """Fail the task if a rank has gone without finishing it. Blame one that failed by itself."""
    cdef CollQueue* queue = segments.queue
    cdef Peer* peer
    cdef int rank, blamed = -1
    if segments.departures_seen == queue.engine.departures and not segments.has_departed_peer:
        return
    segments.departures_seen = queue.engine.departures
    for rank in range(queue.size):
        peer = queue.peers[rank]
        segments.has_departed_peer |= peer.departure_handled
        if peer.departure_handled and (blamed < 0 or queue.peers[blamed].failed_second) and (
                load_acquire(&segments.of[rank].finished.value) < task.signature.sequence):
            blamed = rank
    if blamed >= 0:
        fail(queue, queue.peers[blamed].departure, blamed)


cdef inline int64_t publish_core(ShmTeam* segments) noexcept nogil:
    cdef int64_t core = sched_getcpu()
    if segments.header.cores[segments.queue.rank] != core:
        store_release(&segments.header.cores[segments.queue.rank], core)
    return core


cdef inline void spread_out(ShmTeam* segments) noexcept nogil:
    """Move the last rank on each core to an emptier one, if ranks outnumber cores.

    Waking pulls ranks onto one core, where the kernel can leave them for seconds if they yield.
    """
    cdef int64_t core = publish_core(segments)
    cdef int[MAX_RANKS] cores
    cdef int here = 0
    cdef int rank
    segments.waits += 1
    if segments.waits % WAITS_PER_CLOCK_READ or now() < segments.next_core_check:
        return
    segments.next_core_check = now() + 1.0 / <int>CORE_CHECKS_PER_SECOND
    for rank in range(segments.queue.size):
        cores[rank] = load_acquire(&segments.header.cores[rank])
        here += cores[rank] == core
        if cores[rank] == core and rank > segments.queue.rank:
            return
    move_to_emptier_core(cores, segments.queue.size, here)
    publish_core(segments)


cdef inline void consider_spinning(ShmTeam* segments, const Task* task) noexcept nogil:
    """Let the wait spin if no awaited rank shares this core. That halves the context switches."""
    cdef int64_t core = publish_core(segments)
    cdef int rank
    for rank in range(segments.queue.size):
        if load_acquire(&segments.header.cores[rank]) == core and (
                load_acquire(&inline_of(segments.of + rank, task).signature.sequence)
                != task.signature.sequence):
            return
    segments.queue.engine.core_is_idle = True


cdef inline bint conclude(ShmTeam* segments, Task* task, bint moved) noexcept nogil:
    """End an advance of the task: wake the ranks that may wait for what it has published."""
    cdef uint64_t sleepers
    cdef int word
    if task.done:
        store_release(&segments.own.finished.value, task.signature.sequence)
        if task.signature.sequence >= segments.released + RELEASE_BATCH:
            segments.released = task.signature.sequence
            store_release(&segments.own.released.value, segments.released)
    elif not moved:
        check_departed_peers(segments, task)
        if segments.queue.engine.oversubscribed:
            spread_out(segments)
        return False
    full_fence()
    for word in range(words_for(segments.queue.size)):
        if load_acquire(&segments.header.sleepers[word]):
            sleepers = exchange_acquire(&segments.header.sleepers[word], 0)
            while sleepers:  # any message wakes a rank
                post_control(
                    segments.queue.peers[64 * word + lowest_bit(sleepers)], CREDIT, 0, NULL, 0)
                sleepers &= sleepers - 1
    return True
