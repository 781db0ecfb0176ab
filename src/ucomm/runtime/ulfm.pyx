"""Going on after ranks have died, as in MPI's user-level failure mitigation: agree, shrink, revoke.

In an agreement each surviving rank gives an answer, and all get the same set of answers. Within a
job the store decides who has survived (``watchdog``); across jobs the ranks do (``agree``).
"""

cimport cython

from ucomm.collectives.base.queue cimport CollQueue, abandon, tell, visit_neighbors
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
from ucomm.errors import Error, RankFailedError
from ucomm.runtime import agree, team_calls

cdef str REVOKE_KEY = "revoke"
cdef double CLAIM_SECONDS = 1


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


cdef bint mark_if_present(CollQueue* queue, int rank, void* marks) noexcept nogil:
    (<char*>marks)[rank] = queue.peers[rank].departure == PENDING
    return (<char*>marks)[rank]


cdef bint is_first_to_revoke(Team internal) except -1:
    """Ask the store. After a further failure there is a new first, since the last may be dead."""
    job = internal.job
    key = f"ucomm/revoked/{job.identity[0]}/{internal.queue.context}/{len(failed_ranks(internal))}"
    if job.store is None or internal.worker.store_lost:
        return True
    try:
        return job.store.add(key, 1, timeout=CLAIM_SECONDS) == 1
    except Error:
        return True


cdef int send_revocation(Team internal, ranks) except -1:
    for rank in ranks:
        with suppress(RankFailedError):
            team_calls.send(internal, None, rank, REVOKE_KEY)
    return 0


def revoke(Team internal not None, teams):
    """Tell the ranks of an internal team of a revocation, and end the collectives of ``teams``.

    Every rank that revokes, or hears of it, tells its neighbours in a sparse graph. But a rank
    that computes, or has freed the communicator, passes nothing on. So the first tells all.
    An ordinary message tells them, because it waits at ranks that have not made the team yet.
    """
    cdef bytearray is_near = bytearray(internal.queue.size)
    cdef char* near_ranks = is_near
    cdef Team team
    cdef int index
    visit_neighbors(&internal.queue, mark_if_present, near_ranks)
    is_near[internal.queue.rank] = True
    send_revocation(internal, [rank for rank, near in enumerate(is_near) if near])
    others = [rank for rank, near in enumerate(is_near) if not near]
    cdef bint tells_all = others and is_first_to_revoke(internal)
    if tells_all:
        send_revocation(internal, others)
    for team in teams:
        lock(team.queue.engine)
        abandon(&team.queue)
        for index in range(team.queue.size if tells_all else 0):
            if not near_ranks[index]:
                tell(&team.queue, index, &team.queue.revocation)
        unlock_after_change(team.queue.engine)


def is_revoked(Team internal not None):
    """Say whether the message of any rank's ``revoke`` has arrived."""
    return team_calls.has_message(internal, REVOKE_KEY)
