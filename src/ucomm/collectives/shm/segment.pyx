"""Creates and maps a communicator's shared-memory segments, through UCX.

Any step may fail without raising, and the communicator then uses messages.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from ucomm.collectives.base.queue cimport CollQueue, Task
from ucomm.collectives.shm.protocol cimport SLOT_BYTES, Segment, ShmTeam, inline_of
from ucomm.core.sys.list cimport ListNode, detach, insert_before
from ucomm.core.transport.endpoint cimport start_catching_log, stop_catching_log
from ucomm.core.transport.engine cimport Mapping, lock, unlock
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.cuda_contexts cimport HiddenContexts, hide_cuda_contexts, restore_cuda_contexts


cdef void release(Mapping* mapping) noexcept nogil:
    cdef ShmTeam* segments = <ShmTeam*>mapping
    cdef CollQueue* queue = segments.queue
    cdef int rank
    for rank in range(queue.size):
        if segments.keys[rank] != NULL:
            ucp.ucp_rkey_destroy(segments.keys[rank])
    ucp.ucp_mem_unmap(queue.engine.context, segments.memory)
    detach(&mapping.link)
    queue.segments = queue.sleeping = NULL
    free(segments)


cdef void release_segments(CollQueue* queue) noexcept nogil:
    """Unmap the segments. Peers have their own mappings of ours, and may go on reading it."""
    if queue.segments != NULL:
        release(<Mapping*>queue.segments)


cdef ShmTeam* map_segment(CollQueue* queue) noexcept nogil:
    cdef ucp.ucp_mem_map_params_t params
    cdef ucp.ucp_mem_attr_t attributes
    cdef ListNode* link = queue.engine.mappings.next
    cdef int count = 0
    while link != &queue.engine.mappings:
        link = link.next
        count += 1
    cdef ShmTeam* segments = <ShmTeam*>malloc(sizeof(ShmTeam)) if count < MAX_SEGMENTS else NULL
    if segments == NULL:
        return NULL
    memset(segments, 0, sizeof(ShmTeam) - SLOT_BYTES)
    params.field_mask = ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH | ucp.UCP_MEM_MAP_PARAM_FIELD_FLAGS
    params.length = sizeof(Segment)
    params.flags = ucp.UCP_MEM_MAP_ALLOCATE
    if ucp.ucp_mem_map(queue.engine.context, &params, &segments.memory) != ucp.UCS_OK:
        free(segments)
        return NULL
    attributes.field_mask = ucp.UCP_MEM_ATTR_FIELD_ADDRESS
    ucp.ucp_mem_query(segments.memory, &attributes)
    segments.own = segments.of[queue.rank] = <Segment*>attributes.address
    cdef char* after_rings = <char*>segments.own.inline_slots
    memset(after_rings, 0, <char*>(segments.own + 1) - after_rings)
    segments.queue = queue
    segments.mapping.release = release
    insert_before(&queue.engine.mappings, &segments.mapping.link)
    queue.segments = segments
    queue.sleeping = &segments.own.sleeping.value
    return segments


cdef bytes create_segment(CollQueue* queue):
    """Map our segment, and return what a peer needs to reach it: nothing if that failed."""
    cdef void* key = NULL
    cdef size_t length = 0
    cdef HiddenContexts hidden
    hide_cuda_contexts(&hidden)
    lock(queue.engine)
    start_catching_log()
    cdef ShmTeam* segments = map_segment(queue)
    if segments != NULL and ucp.ucp_rkey_pack(
            queue.engine.context, segments.memory, &key, &length) != ucp.UCS_OK:
        key = NULL
    stop_catching_log()
    unlock(queue.engine)
    restore_cuda_contexts(&hidden)
    if key == NULL:
        return b""
    try:
        return (<char*>&segments.own)[:sizeof(uint64_t)] + (<char*>key)[:length]
    finally:
        ucp.ucp_rkey_buffer_release(key)


cdef bint attach(ShmTeam* segments, int rank, const char* offer) noexcept nogil:
    cdef ucp.ucp_ep_h endpoint = segments.queue.peers[rank].endpoint
    cdef uint64_t address
    memcpy(&address, offer, sizeof(address))
    if endpoint == NULL or ucp.ucp_ep_rkey_unpack(
            endpoint, offer + sizeof(address), &segments.keys[rank]) != ucp.UCS_OK:
        segments.keys[rank] = NULL
        return False
    return ucp.ucp_rkey_ptr(segments.keys[rank], address, <void**>&segments.of[rank]) == ucp.UCS_OK


cdef bint attach_segments(CollQueue* queue, list offers) except -1:
    """Map the peers' segments, given what each one's ``create_segment`` returned."""
    cdef bint attached = all(offers)
    cdef const char* offer
    cdef int rank
    for rank in range(queue.size):
        if attached and rank != queue.rank:
            offer = offers[rank]
            lock(queue.engine)
            start_catching_log()
            attached = attach(<ShmTeam*>queue.segments, rank, offer)
            stop_catching_log()
            unlock(queue.engine)
    return attached


cdef bint has_reached(CollQueue* queue, int rank, const Task* task) noexcept nogil:
    """Whether the rank has shown any sign of being in this collective, or past it."""
    cdef Segment* segment = (<ShmTeam*>queue.segments).of[rank]
    return max(segment.finished.value,
               inline_of(segment, task).signature.sequence) >= task.signature.sequence
