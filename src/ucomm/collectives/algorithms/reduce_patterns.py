"""Patterns that reduce spans within a team. Each returns where its result lies."""

from collections.abc import Callable, Sequence

from ucomm.collectives.algorithms.builder import Plan, Store, extent, narrow
from ucomm.collectives.algorithms.move_patterns import all_pairs, fan_in, only
from ucomm.collectives.algorithms.schedule import Span
from ucomm.collectives.algorithms.subgroups import Team, tree_node


def absorb(plan: Plan, team: Team, member: int, value: Span) -> Span:
    """Receive a member's value, end the round, and fold it with ours, the lower member's first."""
    theirs = plan.place(Store.INBOX, extent(value))
    plan.receive(team.rank(member), theirs)
    plan.wait()
    return plan.fold(theirs, value) if member < team.me else plan.fold(value, theirs)


def tree_reduce(plan: Plan, team: Team, value: Span) -> Span:
    """Fold values on their way up the tree. The head gets the total."""
    node = tree_node(team, team.me)
    for child, _ in reversed(node.children):
        value = absorb(plan, team, child, value)
    if node.parent is not None:
        plan.send(team.rank(node.parent), value)
        plan.wait()
    return value


class Core:
    """The largest power of two of a team's members.

    Each surplus member is represented by the one before it, so that a member of the core stands
    for a run of one or two.
    """

    def __init__(self, team: Team) -> None:
        self._whole = team
        self.size = 1 << team.size.bit_length() - 1
        self._surplus = team.size - self.size
        paired = team.me < 2 * self._surplus
        self.partner = team.me ^ 1 if paired else None
        """The other member of this member's pair."""
        me = team.me // 2 if paired else team.me - self._surplus
        inside = self.first(me) == team.me
        self.team = Team(self.size, me, 0, self._rank_of) if inside else None
        """None on a surplus member."""

    def first(self, member: int) -> int:
        """Return the number in the whole team of a member of the core."""
        return member + min(member, self._surplus)

    def _rank_of(self, member: int) -> int:
        return self._whole.rank(self.first(member))

    def enter(self, plan: Plan, value: Span) -> Span:
        """Fold the surplus members' values into the core."""
        if self.partner is None:
            return value
        if self.team is not None:
            return absorb(plan, self._whole, self.partner, value)
        plan.send(self._whole.rank(self.partner), value)
        plan.wait()
        return value

    def leave(self, plan: Plan, slices: range) -> None:
        """Hand slices of the result to the surplus members."""
        if self.partner is not None:
            transfer = plan.receive if self.team is None else plan.send
            transfer(self._whole.rank(self.partner), plan.place(Store.RESULT, slices))
            plan.wait()


def doubling_allreduce(plan: Plan, team: Team, value: Span) -> None:
    """Swap and fold whole values over doubling distances. Every member gets the final result."""
    core = Core(team)
    value = core.enter(plan, value)
    if core.team is not None:
        for distance in core.team.distances():
            partner = core.team.me ^ distance
            plan.send(core.team.rank(partner), value)
            value = absorb(plan, core.team, partner, value)
        plan.complete(value)
    core.leave(plan, extent(value))


def aligned_run(member: int, length: int) -> range:
    """Return the run around ``member`` that starts at a multiple of its length."""
    start = member - member % length
    return range(start, start + length)


def halving_reduce_scatter(
    plan: Plan, team: Team, value: Span, slices_of: Callable[[range], range]
) -> Span:
    """Give away half of the remaining slices in each round. The size must be a power of two."""
    for distance in reversed(team.distances()):
        partner = team.me ^ distance
        plan.send(team.rank(partner), narrow(value, slices_of(aligned_run(partner, distance))))
        value = absorb(
            plan, team, partner, narrow(value, slices_of(aligned_run(team.me, distance)))
        )
    return value


def ring_reduce_scatter(
    plan: Plan, team: Team, value: Span, runs_of: Callable[[int], Sequence[range]]
) -> list[Span]:
    """Send each member's runs of slices once round the ring towards it, folding on the way."""
    previous = (team.me - 1) % team.size
    ahead, behind = team.rank(team.me + 1), team.rank(previous)
    partials = [narrow(value, run) for run in runs_of(previous)]
    for step in range(2, team.size + 1):
        for partial in partials:
            plan.send(ahead, partial)
        owner = (team.me - step) % team.size
        pairs = [(plan.place(Store.INBOX, run), narrow(value, run)) for run in runs_of(owner)]
        for theirs, _ in pairs:
            plan.receive(behind, theirs)
        plan.wait()
        into = Store.RESULT if owner == team.me else Store.INBOX
        order = 1 if previous < team.me else -1
        partials = [plan.fold(*pair[::order], into=into) for pair in pairs]
    return partials


def operand_slots(plan: Plan, own: Span) -> tuple[Span, ...]:
    """Return a span like ``own`` for each rank's input: ours where it lies, and temporaries."""
    return tuple(
        own if rank == plan.rank else plan.schedule.temporary(own.start, own.stop)
        for rank in range(plan.size)
    )


def ordered_reduce(plan: Plan, data: Span) -> None:
    """Bring every input to the root, which computes the final result in one step."""
    if plan.rank == plan.root:
        slots = operand_slots(plan, data)
        fan_in(plan, plan.everyone, lambda ranks: slots[ranks.start])
        plan.complete(plan.fold(*slots))
    else:
        fan_in(plan, plan.everyone, lambda _: data)


def ordered_reduce_scatter(plan: Plan, data: Span) -> None:
    """Bring slice s of every input to rank s, which computes its final result in one step."""
    slots = operand_slots(plan, narrow(data, only(plan.rank)))
    all_pairs(plan, plan.everyone, lambda rank: narrow(data, only(rank)), slots.__getitem__)
    plan.complete(plan.fold(*slots))
