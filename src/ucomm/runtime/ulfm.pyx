"""What the survivors of a communicator do together. The store decides who they are."""

cimport cython

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.transport.engine cimport DONE, Operation, complete, lock, unlock_after_change
from ucomm.core.worker.request cimport Request
from ucomm.core.worker.worker cimport require_open

from ucomm._util.format import name_ranks


@cython.final
cdef class RollCall(Request):
    cdef Operation state
    cdef Team team
    cdef str call
    cdef object conclusion
    cdef object roll
    cdef object answers

    def conclude(self, answers):
        """Take each survivor's answer, by slot; or the reason why there are none."""
        if self.answers is not None:  # an interrupt has had the roll called twice
            return
        self.answers = answers
        lock(self.worker.engine)
        complete(self.worker.engine, &self.state, DONE)
        unlock_after_change(self.worker.engine)

    cdef object settle(self):
        self.roll = None  # which refers back to this
        if isinstance(self.answers, Exception):
            raise self.answers
        return self.conclusion({
            rank: self.answers[slot]
            for rank, slot in enumerate(self.team.slots) if slot in self.answers})

    cdef int given_up(self) except -1:
        if self.call == "shrink":
            self.team.given_up_shrink = self if self.interrupted else None
        return 0

    cdef list obstacles(self):
        if self.roll is None:
            return None
        return [{"agreement": self.roll.name, "team": self.team.slots}]

    cdef str describe(self):
        missing = () if self.roll is None else self.roll.missing
        ranks = [rank for rank, slot in enumerate(self.team.slots) if slot in missing]
        return f"{self.call}(), waiting for {name_ranks(ranks)}" if ranks else f"{self.call}()"


cdef Request start_roll_call(Team team, str call, answer, conclusion):
    """The result is ``conclusion`` of the survivors' answers by rank. They must be plain data."""
    cdef RollCall request = RollCall.__new__(RollCall)
    require_open(team.worker)
    request.worker = team.worker
    request.operation = &request.state
    request.team = team
    request.call = call
    request.conclusion = conclusion
    team.shrinks += 1
    name = f"{call} {team.queue.context} {team.shrinks}"
    if max(team.slots) < team.job.size:
        request.roll = despite_interrupt(
            lambda: team.job.watcher.call_roll(name, team.slots, answer, request.conclude))
    else:
        from ucomm.runtime import agree  # which needs communicators, as they need this module

        twin = team.of_ranks(range(team.queue.size), agree.CONTEXT)
        request.roll = agree.call_roll(twin, name, answer, request.conclude)
    return request


cdef Request start_shrinking(Team team, wrap):
    cdef Request earlier = team.given_up_shrink
    require_open(team.worker)
    team.given_up_shrink = None
    if earlier is not None and earlier.interrupted:
        earlier.interrupted = False
        return earlier  # which is the one that the others take part in
    made = []  # so that settling again after an interrupt does not use the context twice

    def conclusion(contexts):
        if not made:
            made.append(team.of_ranks(list(contexts), contexts[min(contexts)]))
        return wrap(made[0])

    return start_roll_call(team, "shrink", team.job.new_context(), conclusion)
