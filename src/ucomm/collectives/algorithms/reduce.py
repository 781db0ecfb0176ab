"""Reductions whose result only the root gets."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import Plan, Store
from ucomm.collectives.algorithms.schedule import Span


def binomial(plan: Plan) -> None:
    """Fold partial results on their way up a binomial tree.

    Cost: log n rounds; traffic log n.
    """
    total = reduce_patterns.tree_reduce(plan, plan.everyone, _cut(plan, 1))
    if plan.rank == plan.root:
        plan.complete(total)


def gather_fold(plan: Plan) -> None:
    """Ordered. The root receives and folds all inputs.

    Cost: 1 round; traffic n - 1, with as much temporary memory.
    """
    reduce_patterns.ordered_reduce(plan, _cut(plan, 1))


def pairwise(plan: Plan) -> None:
    """Ordered. Rank s receives and folds slice s of all inputs, then sends it to the root.

    Cost: ceil((n - 1) / 8) + 1 rounds; traffic 2 (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(plan, _cut(plan, plan.size))
    move_patterns.fan_in(plan, plan.everyone, lambda ranks: plan.place(Store.RESULT, ranks))


def two_level(plan: Plan) -> None:
    """Reduce up a tree in each host, then up a tree of leaders.

    Cost: log L + log H rounds; traffic log L + log H.
    """
    _, local, leaders = plan.levels()
    total = reduce_patterns.tree_reduce(plan, local, _cut(plan, 1))
    if leaders is not None:
        total = reduce_patterns.tree_reduce(plan, leaders, total)
    if plan.rank == plan.root:
        plan.complete(total)


def two_level_ring(plan: Plan) -> None:
    """Reduce up a tree in each host; leaders then reduce-scatter round a ring, and gather.

    Cost: log L + H rounds; traffic log L + 2 (H - 1) / H.
    """
    groups, local, leaders = plan.levels()
    total = reduce_patterns.tree_reduce(plan, local, _cut(plan, len(groups)))
    if leaders is not None:
        shares = reduce_patterns.ring_reduce_scatter(
            plan, leaders, total, lambda one: [move_patterns.only(one)]
        )
        plan.complete(*shares)
        move_patterns.fan_in(plan, leaders, lambda members: plan.place(Store.RESULT, members))


def _cut(plan: Plan, slices: int) -> Span:
    return plan.cut(slices, output=range(slices if plan.rank == plan.root else 0))
