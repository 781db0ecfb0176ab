# Moves the bulk of a large put or get within a host by a rendezvous, as for a message: so by a
# single copy that both ends make, or through the ring if that is faster.
#
# The last bytes are left to one of the window's messages (``protocol``), whose answer shows that
# the target's memory was exposed to the end. If the rendezvous fails or is declined, such messages
# move everything, and report any error. Callers hold the engine's lock.

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport BufferView, describe_bytes
from ucomm.core.p2p.matching cimport prepare_transfer
from ucomm.core.rma.state cimport Bulk
from ucomm.core.transport.dispatch cimport abandon_rendezvous
from ucomm.core.transport.engine cimport CANCELLED, Peer
from ucomm.core.transport.shm_endpoint cimport ShmEndpoint
from ucomm.core.transport.shm_rendezvous cimport (
    bytes_offered, fetch_by_shm, offer_data, read_rts, release_by_shm)


cdef enum:
    BULK_BYTES = 262144  # the smallest put or get that goes this way
    LAST_BYTES = 64

cdef enum:  # an access's `bulk_state`
    BULK_UNTRIED
    BULK_ASKED  # a get waits for the target's ready-to-send (RTS)
    BULK_MOVING
    BULK_ENDED  # it has finished, or the access takes no rendezvous


cdef inline bint prepare_bulk(Bulk** place, Peer* peer, char* data, int64_t nbytes) noexcept nogil:
    """Describe one end, which is allocated on first use. False if it cannot or must not start."""
    if data == NULL or peer.broken or peer.sent_closed or not peer.sends_by_ring:
        return False
    if place[0] == NULL:
        place[0] = <Bulk*>calloc(1, sizeof(Bulk))
    if place[0] != NULL:
        describe_bytes(&place[0].view, data, nbytes)
        prepare_transfer(&place[0].transfer, 0, 0, peer, &place[0].view)
    return place[0] != NULL


cdef inline size_t send_bulk(
        Bulk** place, Peer* peer, char* data, int64_t nbytes, char* rts) noexcept nogil:
    """Offer some bytes, and write the RTS for them. Returns its length, or 0 without an offer."""
    cdef size_t length = 0
    cdef const char* made
    if prepare_bulk(place, peer, data, nbytes):
        made = offer_data(<ShmEndpoint*>peer.shm, &place[0].transfer, &length)
        if made != NULL:
            memcpy(rts, made, length)
    return length


cdef inline bint receive_bulk(Bulk** place, Peer* peer, char* data, int64_t nbytes,
                              const char* rts, size_t length, bint may_help) noexcept nogil:
    """Fetch what an RTS offers, or with no ``data`` refuse it. Returns whether it is fetched.

    If the sender ``may_help`` with the copy, a cancellation has to wait for it.
    """
    cdef void* handle = read_rts(peer, rts, length)
    if handle == NULL:
        return False
    if bytes_offered(handle) == nbytes and prepare_bulk(place, peer, data, nbytes):
        fetch_by_shm(peer, handle, &place[0].transfer, may_help)
        return True
    peer.events_sent += 1  # which the sender counts as it ends
    release_by_shm(peer, handle, True)
    return False


cdef inline void cancel_bulk(Bulk* bulk) noexcept nogil:
    """End a rendezvous if it is under way. Its memory is not used afterwards."""
    if bulk != NULL and bulk.transfer.posts:
        abandon_rendezvous(&bulk.transfer, CANCELLED)


cdef inline void cancel_bulk_within(Bulk* bulk, const BufferView* region) noexcept nogil:
    if bulk != NULL and region.data <= bulk.view.data < region.data + region.descriptor.nbytes:
        cancel_bulk(bulk)


cdef inline bint was_cancelled(const Bulk* bulk, int64_t serial) noexcept nogil:
    """Whether an access has lost its bulk here. A sender that streams does not learn of that."""
    return bulk != NULL and bulk.serial == serial and bulk.transfer.failure == CANCELLED
