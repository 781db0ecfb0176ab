"""The steps of a collective on a shared GPU. The cdef functions need the context current."""

from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Queue
from ucomm.collectives.base.signature cimport kind_name
from ucomm.collectives.cuda.attempt cimport (
    GpuAttempt, broadcast_result, clear_summary, read_summary, start_agreement)
from ucomm.collectives.cuda.operands cimport Operands
from ucomm.collectives.cuda.route_agreement cimport ENQUEUED, UNABLE
from ucomm.collectives.cuda.shared_gpu cimport lead_round, offer_of
from ucomm.collectives.cuda.work cimport AT_DONE, ON_STREAM, CollWork
from ucomm.core.cuda.handoff cimport Handoff, follow, lead

from ucomm import errors


cdef bytes offer(GpuAttempt attempt, int64_t round, int64_t rounds):
    """Stage this round's inputs. A follower also starts a handoff, and returns its message."""
    cdef CollWork work = attempt.work
    cdef Queue* queue = &work.team.queue
    attempt.operands.select_round(round, rounds)
    if attempt.operands.staged_bytes:
        work.end = ON_STREAM
        attempt.operands.copy_staged(False)
    if queue.rank == 0:
        return b""
    attempt.handoff = follow(work.device, work.stream, work.in_graph, queue.rank, queue.peers[0], 0)
    return attempt.handoff.offer(offer_of(attempt.operands, work.gpu.leader_is_local))


cdef int lead_offers(GpuAttempt attempt, int64_t round, int64_t rounds) except -1:
    """On rank 0: enqueue a round's work on all ranks' offers, and note in the summary if it did."""
    cdef CollWork work = attempt.work
    cdef Handoff handoff = lead(
        work.device, work.stream, work.in_graph, 0, work.team.queue.size - 1)
    cdef bint is_enqueued = False
    try:
        is_enqueued = lead_round(
            attempt.operands, handoff, attempt.agreement.messages(), round, rounds)
    finally:
        if is_enqueued:
            work.completion.handoffs.append(handoff)
            work.end = ON_STREAM
        else:
            handoff.release()
    attempt.summary.flags |= ENQUEUED if is_enqueued else UNABLE
    return 0


cdef bint apply_result(GpuAttempt attempt) except -1:
    """Act on the agreement's result, and return whether the leader has enqueued the work.

    If it has not, this rank's offer is released.
    """
    cdef CollWork work = attempt.work
    cdef Handoff handoff = attempt.handoff
    cdef bint is_enqueued = attempt.summary.flags & ENQUEUED
    attempt.handoff = None
    if handoff is not None and not is_enqueued:
        handoff.release()
    elif handoff is not None:
        work.completion.handoffs.append(handoff)
        work.end = AT_DONE
        if work.stream_waits or attempt.operands.staged_bytes:
            with work.device:
                handoff.await_leader()
    return is_enqueued


def run_rounds(GpuAttempt attempt):
    """Steps: run one agreement and handoff per round, and return whether the work is enqueued.

    This is for calls whose offers could not go with the first agreement: staged or captured ones.
    """
    cdef CollWork work = attempt.work
    cdef Operands operands = attempt.operands
    cdef int64_t rounds = attempt.summary.rounds
    cdef int64_t round
    for round in range(max(1, rounds)):
        clear_summary(attempt)
        with work.device:
            if operands.staged_bytes and round == 0:
                operands.staging.begin_use(work.stream)
            message = offer(attempt, round, rounds)
        yield start_agreement(attempt, message)
        read_summary(attempt)
        if attempt.owes_result:
            with work.device:
                lead_offers(attempt, round, rounds)
            broadcast_result(attempt, b"")
        is_enqueued = apply_result(attempt)
        if operands.staged_bytes:
            with work.device:
                work.end = ON_STREAM
                if is_enqueued:
                    operands.copy_staged(True)
                operands.staging.end_use(work.stream)
        if not is_enqueued and round:
            raise errors.TransportError(
                f"{kind_name(attempt.summary.signature.kind)}: rank 0 could not map the other "
                "ranks' device memory")
        if not is_enqueued:
            return False
    return True
