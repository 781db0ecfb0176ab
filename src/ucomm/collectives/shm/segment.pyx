"""Creates and maps the shared memory of a communicator's collectives.

Rank 0 makes one segment, which the others know by the random cookie in its header. Any step
may fail without raising, and the communicator then uses messages.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport CollQueue, Task
from ucomm.collectives.shm.protocol cimport (
    SLOT_SHIFT, Header, PeerState, RankPart, ShmTeam, Slots, inline_of)
from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.sys.segments cimport (
    SegmentName, attach_segment, create_segment, detach_segment, withdraw_name)
from ucomm.core.transport.engine cimport Mapping, lock, unlock

import os

cdef size_t PAGE_BYTES = 4096

cdef struct Offer:
    SegmentName name
    uint64_t cookie


cdef size_t start_of_slots(int ranks) noexcept:
    return (1 + (ranks * sizeof(RankPart) + PAGE_BYTES - 1) // PAGE_BYTES) * PAGE_BYTES + SLOT_SHIFT


cdef void release(Mapping* mapping) noexcept nogil:
    cdef ShmTeam* segments = <ShmTeam*>mapping
    detach_segment(segments.header, segments.name.nbytes)
    withdraw_name(&segments.name)
    detach(&mapping.link)
    segments.queue.segments = segments.queue.sleepers = NULL
    free(segments)


cdef void release_segments(CollQueue* queue) noexcept nogil:
    """Unmap the segment. Peers have their own mappings, and may go on reading our part."""
    if queue.segments != NULL:
        release(<Mapping*>queue.segments)


cdef bint adopt(CollQueue* queue, char* memory, SegmentName name) noexcept:
    """Give a mapped segment to the queue. False, having unmapped it, if memory has run out."""
    cdef ShmTeam* segments = <ShmTeam*>calloc(
        1, sizeof(ShmTeam) + queue.size * (sizeof(PeerState) + sizeof(void*)))
    if segments == NULL:
        detach_segment(memory, name.nbytes)
        withdraw_name(&name)
        return False
    segments.peers = <PeerState*>(segments + 1)
    segments.sources = <const void**>(segments.peers + queue.size)
    segments.of = <RankPart*>(memory + PAGE_BYTES)
    segments.slots = <Slots*>(memory + start_of_slots(queue.size))
    segments.own = segments.of + queue.rank
    segments.header, segments.name, segments.queue = <Header*>memory, name, queue
    segments.mapping.release = release
    lock(queue.engine)
    insert_before(&queue.engine.mappings, &segments.mapping.link)
    queue.segments = segments
    queue.sleepers = segments.header.sleepers
    unlock(queue.engine)
    return True


cdef bytes offer_segment(CollQueue* queue):
    """On rank 0: make the segment, and return what the others need; nothing if that has failed."""
    cdef Offer offer
    offer.cookie = int.from_bytes(os.urandom(8))
    cdef char* memory = <char*>create_segment(
        &offer.name, start_of_slots(queue.size) + queue.size * sizeof(Slots),
        queue.engine.allows_sysv)
    if memory == NULL or not adopt(queue, memory, offer.name):
        return b""
    (<Header*>memory).cookie = offer.cookie
    return (<char*>&offer)[:sizeof(offer)]


cdef bint accept_segment(CollQueue* queue, bytes offered) except -1:
    """Map the segment that rank 0 has offered, unless UCX is to use a network within a host."""
    cdef Offer offer
    if len(offered) != sizeof(offer) or queue.rank == 0:
        return len(offered) != 0
    memcpy(&offer, <const char*>offered, sizeof(offer))
    cdef char* memory = <char*>attach_segment(&offer.name) if queue.peers[0].shares_memory else NULL
    if memory == NULL or (<Header*>memory).cookie != offer.cookie:
        detach_segment(memory, offer.name.nbytes)
        return False
    offer.name.fd = -1  # which is rank 0's
    return adopt(queue, memory, offer.name)


cdef void withdraw_offer(CollQueue* queue) noexcept nogil:
    """Free what the offer takes, once all ranks have answered it. Callers hold the lock."""
    if queue.segments != NULL:
        withdraw_name(&(<ShmTeam*>queue.segments).name)


cdef bint has_reached(CollQueue* queue, int rank, const Task* task) noexcept nogil:
    """Whether the rank has shown any sign of being in this collective, or past it."""
    cdef RankPart* segment = (<ShmTeam*>queue.segments).of + rank
    return max(segment.finished.value, segment.entered.value,
               inline_of(segment, task).signature.sequence) >= task.signature.sequence
