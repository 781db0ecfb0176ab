"""Makes a communicator of the survivors. The store decides who they are, so all agree."""

cimport cython

from ucomm.collectives.team cimport Team
from ucomm.core.engine cimport DONE, Operation, complete, lock, unlock_after_change
from ucomm.core.request cimport Request
from ucomm.core.worker cimport require_open

from ucomm.core.wording import name_ranks


@cython.final
cdef class Shrinking(Request):
    cdef Operation state
    cdef Team team
    cdef object wrap
    cdef object roll
    cdef object answers

    def conclude(self, answers):
        """Take each survivor's offer of a context, by slot; or the reason why there are none."""
        self.answers = answers
        lock(self.worker.engine)
        complete(self.worker.engine, &self.state, DONE)
        unlock_after_change(self.worker.engine)

    cdef object settle(self):
        cdef Team team = self.team
        if isinstance(self.answers, Exception):
            raise self.answers
        ranks = [rank for rank, slot in enumerate(team.slots) if slot in self.answers]
        return self.wrap(team.of_ranks(ranks, self.answers[team.slots[ranks[0]]]))

    cdef int given_up(self) except -1:
        self.team.given_up_shrink = self
        return 0

    cdef list obstacles(self):
        return [{"roll": self.roll.name, "team": self.team.slots}]

    cdef str describe(self):
        ranks = [rank for rank, slot in enumerate(self.team.slots) if slot in self.roll.missing]
        return f"shrink(), waiting for {name_ranks(ranks)}" if ranks else "shrink()"


cdef Request start_shrinking(Team team, wrap):
    cdef Shrinking request = Shrinking.__new__(Shrinking)
    cdef Request earlier = team.given_up_shrink
    require_open(team.worker)
    team.given_up_shrink = None
    if earlier is not None and earlier.interrupted:
        earlier.interrupted = False
        return earlier  # which is the one that the others take part in
    request.worker = team.worker
    request.operation = &request.state
    request.team = team
    request.wrap = wrap
    team.shrinks += 1
    request.roll = team.job.watcher.call_roll(
        f"shrink {team.queue.context} {team.shrinks}", team.slots, team.job.new_context(),
        request.conclude)
    return request
