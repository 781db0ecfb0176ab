"""Reads the state of a rank's engine and requests, for the watchdog thread and for finalizing."""

from libc.stdint cimport int64_t

from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.list cimport Entry, ListNode, is_empty, visit_entries
from ucomm.core.transport.context_ids cimport COLLECTIVE_BIT
from ucomm.core.transport.dispatch cimport bytes_being_fetched, has_rendezvous
from ucomm.core.transport.engine cimport PENDING, Completion, Engine, Peer, is_pending, lock, unlock
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport Worker, require_endpoint


def is_busy(Worker worker):
    """Make progress once, and return whether the rank has local work left, such as on a GPU."""
    cdef Engine* engine = worker.engine
    with nogil:
        drive(engine)
    lock(engine)
    cdef bint busy = engine.polls_device or not is_empty(&engine.finished)
    unlock(engine)
    return busy


def traffic_by_peer(Worker worker):
    """Return ``(sent, received, bytes being fetched)`` by peer index, for deadlock detection.

    A peer that has left or failed has None, and one without any traffic is left out.
    """
    cdef Peer* peer
    cdef int64_t events_sent, events_received, fetching
    cdef int peer_index
    traffic = {}
    for peer_index in range(worker.engine.peer_count):
        lock(worker.engine)
        peer = worker.engine.peers[peer_index]
        events_sent, events_received = peer.events_sent, peer.events_received
        fetching = bytes_being_fetched(peer)
        unlock(worker.engine)
        if peer.departure != PENDING:
            traffic[peer_index] = None
        elif events_sent or events_received:
            traffic[peer_index] = events_sent, events_received, fetching
    return traffic


def pending_requests(Worker worker):
    """Return the pending requests that the engine holds, oldest first, but no steps of others."""
    cdef Engine* engine = worker.engine
    cdef ListNode* link
    cdef Request request
    cdef list requests = []
    lock(engine)
    try:
        link = engine.held.next
        while link != &engine.held:
            requests.append(<object>(<Completion*>link).holder)  # cannot start a garbage collection
            link = link.next
    finally:
        unlock(engine)
    return [request for request in requests
            if request.whole is None or request.whole.operation == NULL]  # or it is awaited


cdef void record_plain_receive(Entry* entry, void* found) noexcept nogil:
    (<bint*>found)[0] |= not (entry.key.context & COLLECTIVE_BIT)


def has_receives(Worker worker):
    """Whether any point-to-point receive is waiting for its message."""
    cdef bint found = False
    lock(worker.engine)
    visit_entries(&worker.engine.receives, record_plain_receive, &found)
    unlock(worker.engine)
    return found


def has_large_transfers(Worker worker):
    """Whether any rendezvous is unfinished, which may delay the process's exit for long."""
    cdef Engine* engine = worker.engine
    cdef bint found = False
    cdef int peer_index
    lock(engine)
    for peer_index in range(0 if engine.leaving else engine.peer_count):
        found |= has_rendezvous(engine.peers[peer_index])
    unlock(engine)
    return found


def send_connect(Worker worker, int peer_index):
    """Connect to a peer, so that it will tell this rank when it leaves."""
    if 0 <= peer_index < worker.engine.peer_count:
        require_endpoint(worker, worker.engine.peers[peer_index])


def wait_count(Worker worker):
    """Return how many waits there have been. The progress thread stays off while that grows."""
    return worker.engine.waits


def waiter_count(Worker worker):
    """Return how many of the program's threads are in the wait loop."""
    return worker.engine.waiters


def own_peer_index(Worker worker):
    """Return this rank's own peer index."""
    return worker.engine.own_peer.peer_index


def wait_for_edges_of(Request request):
    """Return a request's wait-for edges; None if it has finished or is making progress."""
    if request.operation != NULL and not is_pending(request.operation):
        return None
    return request.wait_for_edges()


def describe(Request request):
    """Return a request's description, with the source line that started it if that is known."""
    origin = request.started_at()
    return f"{request.describe()} (started at {origin})" if origin else request.describe()


def take_dump_request(Worker worker):
    """Whether the store has asked for this rank's state since the last call."""
    cdef bint wanted = worker.engine.dump_wanted
    if wanted:
        worker.engine.dump_wanted = False
    return wanted
