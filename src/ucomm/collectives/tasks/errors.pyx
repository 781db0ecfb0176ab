"""Builds the exceptions of a communicator whose collectives are revoked."""

from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport REMEMBERED, Revocation
from ucomm.collectives.base.signature cimport Signature, difference_text, kind_name, signature_text
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.transport.engine cimport (
    ABANDONED, CANCELLED, DEVICE_FAILED, DISAGREED, PEER_DEVICE_FAILED, PEER_LEFT, lock, unlock)
from ucomm.core.worker.request cimport Request, before_returning, failure

from ucomm import errors
from ucomm._util.format import calling_line, name_ranks

AFTERMATH = "Collectives on this communicator fail from here on; messages still work."

cdef enum:
    LISTED_SINGLY = 8  # ranks


cdef object revocation_error(Team team, const Signature* call, int64_t sequence, Request request):
    """Return the error of a call that failed at this sequence number.

    After a mismatch, and given the call's request, it lists what the other ranks called.
    """
    lock(team.queue.engine)  # another thread may be replacing it with an earlier one
    cdef Revocation cause = team.queue.revocation
    unlock(team.queue.engine)
    name = kind_name(call.kind)
    if cause.outcome == ABANDONED:
        return errors.ClosedError(
            f"{name}: the communicator is revoked, because rank {cause.ranks[0]} gave up on a "
            "collective. After a timeout or an interrupt, wait on the error's `request` before "
            "the next collective.")
    if cause.outcome == DEVICE_FAILED and cause.ranks[0] != team.queue.rank:
        return failure(name, PEER_DEVICE_FAILED, cause.ranks[0])
    if cause.outcome == CANCELLED and not team.worker.engine.leaving:
        return failure(name, PEER_LEFT, cause.ranks[0])
    if cause.outcome != DISAGREED:
        return failure(name, cause.outcome, cause.ranks[0])
    if request is not None and team.mismatch_reports is None:
        team.mismatch_reports = collect_reports(team, &cause, sequence, request)
    calls = {cause.ranks[index]: signature_text(&cause.signatures[index]) for index in range(2)}
    return errors.MismatchError("\n".join([
        f"{name}: the ranks' calls do not match.",
        *listed(calls | (team.mismatch_reports or {})),
        f"{difference_text(&cause.signatures[0], &cause.signatures[1])} Every rank must make the "
        f"same collective calls in the same order. {AFTERMATH}".lstrip()]))


cdef dict collect_reports(Team team, const Revocation* cause, int64_t sequence, Request request):
    """Tell the store what this rank passed and where, and return the same of the others."""
    lock(team.queue.engine)
    cdef Signature ours = team.queue.remembered[<size_t>cause.sequence % REMEMBERED]
    unlock(team.queue.engine)
    text = signature_text(&ours) if ours.sequence == cause.sequence else ""
    if text and sequence == cause.sequence:
        text += f" at {request.started_at() or calling_line()}"
    before_returning(team.worker)  # so that the news travels on meanwhile
    answers = team.job.watchdog.gather_answers(
        f"mismatch {team.queue.context} {cause.sequence}", team.peer_indexes, text,
        [team.peer_indexes[cause.ranks[0]], team.peer_indexes[cause.ranks[1]]])
    return {rank: answers[peer_index] for rank, peer_index in enumerate(team.peer_indexes)
            if answers.get(peer_index)}


cdef list listed(dict calls):
    if len(calls) <= LISTED_SINGLY:
        return [f"  rank {rank} called {calls[rank]}" for rank in sorted(calls)]
    callers = {}
    for rank in sorted(calls):
        callers.setdefault(calls[rank], []).append(rank)
    rarest = sorted(callers, key=lambda text: len(callers[text]))[:LISTED_SINGLY]
    return [f"  {name_ranks(callers[text])} called {text}" for text in rarest]
