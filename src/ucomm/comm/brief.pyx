"""Small plain arrays between connected ranks, without a request object.

Each function does the whole call and returns True, or leaves no trace and returns False. All that
is unusual, errors included, is for the general route in ``transfers``.
"""

from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t

from ucomm.collectives.team cimport Team
from ucomm.core.buffer cimport describe_plain
from ucomm.core.endpoints cimport ALWAYS_COPIED
from ucomm.core.engine cimport (
    CANCELLED, DONE, PENDING, Engine, Peer, Transfer, is_pending, lock, unlock_after_change)
from ucomm.core.messages cimport (
    is_eager, prepare_transfer, start_receive, start_send, withdraw_receive)
from ucomm.core.part cimport Part
from ucomm.core.progress cimport spin_briefly
from ucomm.core.request cimport before_returning

from ucomm.comm import wildcard

cdef object ANY = wildcard.ANY


cdef inline int64_t natural(value) noexcept:
    cdef int overflow
    return max(PyLong_AsLongAndOverflow(value, &overflow), -1) if type(value) is int else -1


cdef inline Peer* connected_peer(Team team, rank) noexcept:
    cdef int64_t number = natural(rank)
    if not 0 <= number < team.remote_size or team.queue.engine.leaving:
        return NULL
    return team.remote_peers[number] if team.remote_peers[number].endpoint != NULL else NULL


cdef bint send_briefly(Team team, x, dest, tag) except -1:
    cdef Engine* engine = team.queue.engine
    cdef Peer* peer = connected_peer(team, dest)
    cdef int64_t number = natural(tag)
    cdef Transfer transfer
    cdef Part part
    if (peer == NULL or number < 0 or not describe_plain(&part, x, False)
            or part.descriptor.nbytes > ALWAYS_COPIED):
        return False
    prepare_transfer(&transfer, team.queue.context, number, peer, &part)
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
    cdef Engine* engine = team.queue.engine
    cdef Peer* peer = connected_peer(team, source)
    cdef int64_t number = natural(tag)
    cdef Transfer transfer
    cdef Part part
    if (peer == NULL or (number < 0 and tag is not ANY) or not describe_plain(&part, out, True)
            or part.descriptor.nbytes > ALWAYS_COPIED):
        return False
    prepare_transfer(&transfer, team.queue.context, number, peer, &part)  # -1 is ANY_VALUE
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
    before_returning(team.worker)
    return True
