"""The queue for the lock on one rank's part of a window, which is the ``owner``.

Claims are granted in order of arrival, shared ones together. Callers hold the engine's lock, and
in a direct window the guard.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.core.rma.state cimport (
    EXCLUSIVE, GRANTED, LOCK_STATE, ORPHANED, UNDECIDED, Claim, Locks, Note, Site, claims_of,
    send_note)
from ucomm.core.transport.engine cimport PENDING


cdef void tell(Site* site, const Claim* claim, int owner, int rank, int state) noexcept nogil:
    cdef Note note
    memset(&note, 0, sizeof(note))
    note.kind = LOCK_STATE
    note.serial = claim.serial
    note.low = owner
    note.value = state
    send_note(site, rank, &note, sizeof(note))


cdef void decide(Site* site, Claim* claims, int owner, int rank) noexcept nogil:
    """Grant a claim, or have it wait for the latest earlier one that it conflicts with."""
    cdef Claim* claim = &claims[rank]
    cdef int64_t latest = 0
    cdef int other
    cdef int state = GRANTED
    for other in range(site.size):
        if latest < claims[other].ticket < claim.ticket and (
                claim.mode == EXCLUSIVE or claims[other].mode == EXCLUSIVE):
            latest = claims[other].ticket
            state = other
    claim.state = state  # in one step, since its rank may read it without the guard
    if state == GRANTED or rank == site.rank or not site.direct:
        tell(site, claim, owner, rank, state)


cdef void claim_lock(
        Site* site, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil:
    locks.tickets += 1
    claims_of(locks)[rank] = Claim(locks.tickets, serial, mode, UNDECIDED)
    decide(site, claims_of(locks), owner, rank)


cdef void drop_claim(Site* site, Locks* locks, int owner, int rank) noexcept nogil:
    cdef Claim* claims = claims_of(locks)
    cdef int other
    claims[rank].ticket = 0
    for other in range(site.size):
        if claims[other].ticket and claims[other].state == rank:
            if site.targets[other].peer.absence == PENDING:
                decide(site, claims, owner, other)
            else:
                drop_claim(site, locks, owner, other)  # or it would seem to have died holding it


cdef void evict(Site* site, Locks* locks, int owner, int rank, int gone) noexcept nogil:
    """A holder's claim stays for good, since what it was changing may be half done."""
    cdef Claim* claims = claims_of(locks)
    if claims[gone].ticket and claims[gone].state != GRANTED:
        drop_claim(site, locks, owner, gone)
    elif claims[gone].ticket and claims[rank].ticket:
        tell(site, &claims[rank], owner, rank, ORPHANED - gone)
