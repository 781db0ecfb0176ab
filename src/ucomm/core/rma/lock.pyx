"""The queue for the lock on one rank's memory in a window. That rank is the ``owner``.

Requests are granted in order of arrival, shared ones together. Callers hold the engine's lock, and
in a direct window the spinlock.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.core.rma.state cimport (
    EXCLUSIVE, GRANTED, LOCK_STATE, ORPHANED, UNDECIDED, LockRequest, Locks, RmaHeader, RmaState,
    queue_of, send_message)
from ucomm.core.transport.engine cimport PENDING


cdef void send_lock_state(
        RmaState* rma, const LockRequest* request, int owner, int rank, int state) noexcept nogil:
    cdef RmaHeader header
    memset(&header, 0, sizeof(header))
    header.kind = LOCK_STATE
    header.serial = request.serial
    header.low = owner
    header.value = state
    send_message(rma, rank, &header, sizeof(header))


cdef void decide(RmaState* rma, LockRequest* queue, int owner, int rank) noexcept nogil:
    """Grant a request, or have it wait for the latest earlier one that it conflicts with."""
    cdef LockRequest* request = &queue[rank]
    cdef int64_t latest = 0
    cdef int other
    cdef int state = GRANTED
    for other in range(rma.size):
        if latest < queue[other].ticket < request.ticket and (
                request.mode == EXCLUSIVE or queue[other].mode == EXCLUSIVE):
            latest = queue[other].ticket
            state = other
    request.state = state  # in one step, since its rank may read it without the spinlock
    if state == GRANTED or rank == rma.rank or not rma.direct:
        send_lock_state(rma, request, owner, rank, state)


cdef void request_lock(
        RmaState* rma, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil:
    locks.tickets += 1
    queue_of(locks)[rank] = LockRequest(locks.tickets, serial, mode, UNDECIDED)
    decide(rma, queue_of(locks), owner, rank)


cdef void drop_request(RmaState* rma, Locks* locks, int owner, int rank) noexcept nogil:
    cdef LockRequest* queue = queue_of(locks)
    cdef int other
    queue[rank].ticket = 0
    for other in range(rma.size):
        if queue[other].ticket and queue[other].state == rank:
            if rma.targets[other].peer.departure == PENDING:
                decide(rma, queue, owner, other)
            else:
                drop_request(rma, locks, owner, other)  # or it would seem to have died holding it


cdef void evict(RmaState* rma, Locks* locks, int owner, int rank, int gone) noexcept nogil:
    """Remove a dead rank from the queue, unless it holds the lock: its changes may be half done."""
    cdef LockRequest* queue = queue_of(locks)
    if queue[gone].ticket and queue[gone].state != GRANTED:
        drop_request(rma, locks, owner, gone)
    elif queue[gone].ticket and queue[rank].ticket:
        send_lock_state(rma, &queue[rank], owner, rank, ORPHANED - gone)
