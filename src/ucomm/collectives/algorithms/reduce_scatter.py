"""Reductions that leave slice r of the result on rank r. Costs are for slices of equal size."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import Plan, Store
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import Span


def recursive_halving(plan: Plan) -> None:
    """Give half of the remaining slices to a partner n/2, n/4, ... ranks away, and fold the rest.

    Ranks beyond a power of two hand their input to a neighbour, and get their slice from it.
    Cost: log n rounds and traffic (n - 1) / n if n is a power of two; otherwise one more round,
    and traffic less than 3.
    """
    core = reduce_patterns.Core(plan.everyone)

    def slices_of(members: range) -> range:
        return range(core.first(members.start), core.first(members.stop))

    value = core.enter(plan, _cut(plan))
    if core.team is not None:
        plan.complete(reduce_patterns.halving_reduce_scatter(plan, core.team, value, slices_of))
    core.leave(plan, only(plan.rank | 1))  # The surplus rank of a pair is the odd one.


def ring(plan: Plan) -> None:
    """Send each slice once round the ring towards its owner, folding on the way.

    Cost: n - 1 rounds; traffic (n - 1) / n.
    """
    data = _cut(plan)
    plan.complete(
        *reduce_patterns.ring_reduce_scatter(plan, plan.everyone, data, lambda r: [only(r)])
    )


def pairwise(plan: Plan) -> None:
    """Ordered. Rank s receives and folds slice s of all inputs.

    Cost: ceil((n - 1) / 8) rounds; traffic (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(plan, _cut(plan))


def two_level(plan: Plan) -> None:
    """Reduce up a tree in each host, run a ring of leaders, and hand each rank its slice.

    Cost: log L + H rounds; traffic log L + (H - 1) / H, and less than log L + 1 where hosts
    differ in size.
    """
    groups, local, leaders = plan.levels()
    value = reduce_patterns.tree_reduce(plan, local, _cut(plan))
    if leaders is not None:
        totals = reduce_patterns.ring_reduce_scatter(
            plan, leaders, value, lambda host: _runs(groups[host])
        )
        plan.complete(*totals)
    move_patterns.fan_out(
        plan, local, lambda members: plan.place(Store.RESULT, only(*local.ranks(members)))
    )


def _cut(plan: Plan) -> Span:
    return plan.cut(plan.size, output=only(plan.rank))


def _runs(ranks: list[int]) -> list[range]:
    """Join consecutive ranks, whose slices can travel as one message."""
    runs: list[range] = []
    for rank in ranks:
        start = runs.pop().start if runs and runs[-1].stop == rank else rank
        runs.append(range(start, rank + 1))
    return runs
