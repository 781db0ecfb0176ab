"""Going on after ranks have died, as in MPI's user-level failure mitigation: agree, shrink, revoke.

In an agreement each surviving rank gives an answer, and all get the same set of answers. Within a
job the store decides who has survived (``watchdog``); across jobs the ranks do (``agree``).
"""

cimport cython

from ucomm.collectives.base.queue cimport abandon
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.p2p.progress cimport drive
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.context_ids cimport AGREEMENT_CONTEXT, team_id_of
from ucomm.core.transport.engine cimport (
    DONE, PEER_LEFT, PENDING, Completion, complete, lock, unlock_after_change)
from ucomm.core.worker.request cimport Request, deadline_of
from ucomm.core.worker.worker cimport require_open

from contextlib import suppress

from ucomm._util.format import name_ranks
from ucomm.errors import RankFailedError
from ucomm.runtime import agree, team_calls

cdef str REVOKE_KEY = "revoke"


@cython.final
cdef class AgreeRequest(Request):
    """The request of an agreement, which another thread completes by ``deliver``."""

    cdef Completion state
    cdef Team team
    cdef str call
    cdef object conclude
    cdef object agreement
    cdef object answers

    def deliver(self, answers):
        """Take each survivor's answer, by peer index; or the error that left this rank without."""
        if self.answers is not None:  # an interrupt has had the agreement started twice
            return
        self.answers = answers
        lock(self.worker.engine)
        complete(self.worker.engine, &self.state, DONE)
        unlock_after_change(self.worker.engine)

    cdef object finalize(self):
        self.agreement = None  # which refers back to this
        if isinstance(self.answers, Exception):
            raise self.answers
        return self.conclude({
            rank: self.answers[peer]
            for rank, peer in enumerate(self.team.peer_indexes) if peer in self.answers})

    cdef int given_up(self) except -1:
        if self.call == "shrink":
            self.team.given_up_shrink = self if self.interrupted else None
        return 0

    cdef list wait_for_edges(self):
        if self.agreement is None:
            return None
        return [{"agreement": self.agreement.name, "team": self.team.peer_indexes}]

    cdef str describe(self):
        missing = () if self.agreement is None else self.agreement.missing
        ranks = [rank for rank, peer in enumerate(self.team.peer_indexes) if peer in missing]
        return f"{self.call}(), waiting for {name_ranks(ranks)}" if ranks else f"{self.call}()"


cdef Request start_agreement(Team team, str call, answer, conclude):
    cdef AgreeRequest request = AgreeRequest.__new__(AgreeRequest)
    require_open(team.worker)
    request.worker = team.worker
    request.operation = &request.state
    request.team = team
    request.call = call
    request.conclude = conclude
    team.shrinks += 1
    name = f"{call} {team.queue.context} {team.shrinks}"
    if max(team.peer_indexes) < team.job.size:
        request.agreement = despite_interrupt(lambda: team.job.watchdog.start_agreement(
            name, team.peer_indexes, answer, request.deliver))
    else:
        shared = team.of_ranks(range(team.queue.size), team_id_of(AGREEMENT_CONTEXT))
        request.agreement = agree.start_agreement(shared, name, answer, request.deliver)
    return request


cdef Request start_shrink(Team team, wrap):
    cdef Request earlier = team.given_up_shrink
    require_open(team.worker)
    team.given_up_shrink = None
    if earlier is not None and earlier.interrupted:
        earlier.interrupted = False
        return earlier  # which is the one that the others take part in
    made = []  # so that finalizing again after an interrupt does not use the context id twice

    def conclude(offered):
        if not made:
            made.append(team.of_ranks(list(offered), offered[min(offered)]))
        return wrap(made[0])

    return start_agreement(team, "shrink", team.job.contexts.new(), conclude)


def iagree(Team team not None, answer, conclude):
    """Start an agreement. The Request's result is ``conclude`` of the survivors' answers by rank.

    An answer must be plain data, such as numbers and lists.
    """
    return start_agreement(team, "agree", answer, conclude).release_to_caller()


def shrink(Team team not None, wrap, timeout):
    """Return ``wrap`` of a team of the surviving ranks."""
    cdef double deadline = deadline_of(timeout)
    return start_shrink(team, wrap).run(deadline)


def ishrink(Team team not None, wrap):
    """Start ``shrink``, and return its Request."""
    return start_shrink(team, wrap).release_to_caller()


def failed_ranks(Team team not None):
    """List the team's ranks that are known to have died."""
    cdef int rank
    with nogil:
        drive(team.queue.engine)
    return [
        rank for rank in range(team.queue.size)
        if team.queue.peers[rank].departure not in (PENDING, PEER_LEFT)]


def revoke(Team internal not None, teams):
    """Tell every rank of an internal team of a revocation, and end the collectives of ``teams``.

    An ordinary message tells them, because it waits at ranks that have not made the team yet.
    """
    cdef Team team
    for rank in range(internal.queue.size):
        with suppress(RankFailedError):
            team_calls.send(internal, None, rank, REVOKE_KEY)
    for team in teams:
        lock(team.queue.engine)
        abandon(&team.queue)
        unlock_after_change(team.queue.engine)


def is_revoked(Team internal not None):
    """Say whether the message of any rank's ``revoke`` has arrived."""
    return team_calls.has_message(internal, REVOKE_KEY)
