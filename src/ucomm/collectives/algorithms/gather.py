"""Gathers. Part 0 goes out; at the root, part ``1 + r`` comes in from rank r."""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Parts, Plan


def direct(plan: Plan) -> None:
    """Every rank sends its part straight to the root.

    Cost: 1 round; traffic n - 1 parts.
    """
    move_patterns.fan_in(plan, plan.everyone, _number_parts(plan))


def binomial(plan: Plan) -> None:
    """Every rank sends the parts of its whole subtree to its parent in a binomial tree.

    Cost: log n rounds; traffic n - 1 parts.
    """
    move_patterns.up_tree(plan, plan.everyone, _number_parts(plan))


def two_level(plan: Plan) -> None:
    """Gather up a tree in each host, then up a tree of leaders.

    Cost: log L + log H rounds; traffic n - 1 parts.
    """
    parts_from = _number_parts(plan)
    _, local, leaders = levels = plan.levels()
    move_patterns.up_tree(plan, local, lambda subtree: parts_from(local.ranks(subtree)))
    if leaders is not None:
        move_patterns.up_tree(
            plan, leaders, lambda subtree: parts_from(levels.ranks_led_by(subtree))
        )


def _number_parts(plan: Plan) -> Callable[[Iterable[int]], Parts]:
    """Return a function from ranks to the parts that hold their data here."""
    if plan.rank == plan.root:
        plan.schedule.parts = 1 + plan.size
        return lambda ranks: tuple(1 + rank for rank in ranks)
    plan.schedule.parts = 1
    return plan.own_or_transit
