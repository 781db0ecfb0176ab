"""What another thread can see of a rank's engine and its requests."""

from libc.stdint cimport int64_t

from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.list cimport Entry, Link, is_empty, visit_entries
from ucomm.core.transport.endpoint cimport bytes_being_fetched
from ucomm.core.transport.engine cimport PENDING, Engine, Operation, Peer, is_pending, lock, unlock
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport Worker, require_endpoint


def is_busy(Worker worker):
    """Drive the engine once, and say whether work of this rank's own is holding it up."""
    cdef Engine* engine = worker.engine
    with nogil:
        drive(engine)
    lock(engine)
    cdef bint busy = engine.polls_device or not is_empty(&engine.finished)
    unlock(engine)
    return busy


def traffic_by_peer(Worker worker):
    """``(told, heard, bytes being fetched)`` by slot; None for a peer that is gone."""
    cdef Peer* peer
    cdef int64_t told, heard, fetching
    cdef int slot
    traffic = {}
    for slot in range(worker.engine.peer_count):
        lock(worker.engine)
        peer = worker.engine.peers[slot]
        told, heard, fetching = peer.told, peer.heard, bytes_being_fetched(peer)
        unlock(worker.engine)
        if peer.absence != PENDING:
            traffic[slot] = None
        elif told or heard:
            traffic[slot] = told, heard, fetching
    return traffic


def pending_requests(Worker worker):
    """The requests that go on without their callers, oldest first, but not the steps of others."""
    cdef Engine* engine = worker.engine
    cdef Link* link
    cdef Request request
    cdef list requests = []
    lock(engine)
    try:
        link = engine.held.next
        while link != &engine.held:
            requests.append(<object>(<Operation*>link).holder)  # cannot start a garbage collection
            link = link.next
    finally:
        unlock(engine)
    return [request for request in requests
            if request.whole is None or request.whole.operation == NULL]  # or it is awaited


cdef void note_plain_receive(Entry* entry, void* found) noexcept nogil:
    (<bint*>found)[0] |= not (entry.key.context & 1)


def has_receives(Worker worker):
    """Whether any point-to-point receive is waiting for its message."""
    cdef bint found = False
    lock(worker.engine)
    visit_entries(&worker.engine.receives, note_plain_receive, &found)
    unlock(worker.engine)
    return found


def has_large_transfers(Worker worker):
    """Whether any is unfinished, and so may keep the process from ending for long."""
    cdef Engine* engine = worker.engine
    cdef bint found = False
    cdef int slot
    lock(engine)
    for slot in range(0 if engine.leaving else engine.peer_count):
        found |= not is_empty(&engine.peers[slot].rendezvous)
    unlock(engine)
    return found


def greet(Worker worker, int slot):
    """Connect to a peer, which then tells this rank when it leaves."""
    if 0 <= slot < worker.engine.peer_count:
        require_endpoint(worker, worker.engine.peers[slot])


def own_slot(Worker worker):
    return worker.engine.own_peer.slot


def obstacles_of(Request request):
    if request.operation != NULL and not is_pending(request.operation):
        return None
    return request.obstacles()


def describe(Request request):
    origin = request.started_at()
    return f"{request.describe()} (started at {origin})" if origin else request.describe()


def take_dump_request(Worker worker):
    """Whether the store has asked for this rank's state since the last call."""
    cdef bint wanted = worker.engine.dump_wanted
    if wanted:
        worker.engine.dump_wanted = False
    return wanted
