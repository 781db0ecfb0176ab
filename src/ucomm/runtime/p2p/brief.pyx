"""Small plain arrays between connected ranks, without a request object.

Each function does the whole call and returns True, or leaves no trace and returns False. All that
is unusual, errors included, is for the general route in ``transfers``.
"""

from libc.stdint cimport int64_t

from ucomm._util.arguments cimport natural
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport describe_plain
from ucomm.core.datatype.view cimport Descriptor, Part
from ucomm.core.p2p.matching cimport (
    is_eager, prepare_transfer, start_receive, start_send, withdraw_receive)
from ucomm.core.p2p.progress cimport drive, spin_briefly
from ucomm.core.transport.endpoint cimport ALWAYS_COPIED
from ucomm.core.transport.engine cimport (
    CANCELLED, DONE, PENDING, Engine, Peer, Transfer, is_pending, lock, unlock_after_change)
from ucomm.core.transport.protocol cimport EAGER_CREDIT, Envelope
from ucomm.core.worker.request cimport LENGTHY_BYTES, before_returning

from ucomm.runtime.p2p import wildcard

cdef object ANY = wildcard.ANY


cdef inline Peer* connected_peer(Team team, int64_t rank, const Part* part) noexcept:
    """NULL unless the part would travel in one piece."""
    if not 0 <= rank < team.remote_size or team.queue.engine.leaving:
        return NULL
    cdef Peer* peer = team.remote_peers[rank]
    cdef int64_t nbytes = part.descriptor.nbytes + sizeof(Envelope) + sizeof(Descriptor)
    return peer if peer.endpoint != NULL and nbytes <= min(peer.fragment, LENGTHY_BYTES) else NULL


cdef bint send_briefly(Team team, x, dest, tag) except -1:
    cdef int64_t number = natural(tag)
    cdef Part part
    return number >= 0 and describe_plain(&part, x, False) and send_part_briefly(
        team, &part, natural(dest), number)


cdef bint send_part_briefly(Team team, Part* part, int64_t dest, int64_t tag) except -1:
    cdef Engine* engine = team.queue.engine
    cdef Peer* peer = connected_peer(team, dest, part)
    cdef Transfer transfer
    if peer == NULL or part.descriptor.nbytes > ALWAYS_COPIED:
        return False
    if peer.queued or peer.credit < EAGER_CREDIT // 8:
        drive(engine)  # a rank that only sends would never hear of room or of returned credit
    prepare_transfer(&transfer, team.queue.context, tag, peer, part)
    transfer.rank = team.queue.rank
    lock(engine)
    if is_eager(&transfer):
        start_send(engine, &transfer)  # which finishes it, since it may copy the data
    unlock_after_change(engine)
    if transfer.operation.outcome != DONE:
        return False
    before_returning(team.worker)
    return True


cdef bint receive_briefly(Team team, source, tag, out) except -1:
    cdef int64_t number = natural(tag)  # -1 is ANY_VALUE
    cdef Part part
    return (number >= 0 or tag is ANY) and describe_plain(&part, out, True) and (
        receive_part_briefly(team, &part, natural(source), &number))


cdef bint receive_part_briefly(Team team, Part* part, int64_t source, int64_t* tag) except -1:
    """On success, ``tag`` and the part's descriptor become the message's."""
    cdef Engine* engine = team.queue.engine
    cdef Peer* peer = connected_peer(team, source, part)
    cdef Transfer transfer
    if peer == NULL:
        return False
    prepare_transfer(&transfer, team.queue.context, tag[0], peer, part)
    transfer.only_at_once = True
    lock(engine)
    start_receive(engine, &transfer)
    unlock_after_change(engine)
    if is_pending(&transfer.operation) and not spin_briefly(
            engine, &transfer.operation.outcome, PENDING):
        lock(engine)
        withdraw_receive(engine, &transfer, CANCELLED)
        unlock_after_change(engine)
    if transfer.operation.outcome != DONE:
        return False
    tag[0] = transfer.entry.key.tag
    before_returning(team.worker)
    return True


cdef bint can_swap_briefly(Team team, const Part* x, const Part* out, int64_t source) noexcept:
    """Whether nothing could be said against the receive, so that the send may go first."""
    return connected_peer(team, source, out) != NULL and (
        x.data + x.descriptor.nbytes <= out.data or out.data + out.descriptor.nbytes <= x.data)


cdef bint open_swap_briefly(Team team, x, dest, source, tag, out) except -1:
    """The first half of ``sendrecv``."""
    cdef int64_t number = natural(tag)
    cdef Part sent, room
    return (
        number >= 0 and describe_plain(&sent, x, False) and describe_plain(&room, out, True)
        and can_swap_briefly(team, &sent, &room, natural(source))
        and send_part_briefly(team, &sent, natural(dest), number))
