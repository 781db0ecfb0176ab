"""Scatters. At the root, part r goes to rank r and part n is its own; elsewhere part 0 comes in."""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Parts, Plan


def direct(plan: Plan) -> None:
    """The root sends every part straight to its rank.

    Cost: 1 round; traffic n - 1 parts.
    """
    move_patterns.fan_out(plan, plan.everyone, _number_parts(plan))


def binomial(plan: Plan) -> None:
    """Every rank gets the parts of its whole subtree from its parent in a binomial tree.

    Cost: log n rounds; traffic n - 1 parts.
    """
    move_patterns.down_tree(plan, plan.everyone, _number_parts(plan))


def two_level(plan: Plan) -> None:
    """Scatter down a tree of leaders, then down a tree in each host.

    Cost: log H + log L rounds; traffic n - 1 parts.
    """
    parts_for = _number_parts(plan)
    _, local, leaders = levels = plan.levels()
    if leaders is not None:
        move_patterns.down_tree(
            plan, leaders, lambda subtree: parts_for(levels.ranks_led_by(subtree))
        )
    move_patterns.down_tree(plan, local, lambda subtree: parts_for(local.ranks(subtree)))


def _number_parts(plan: Plan) -> Callable[[Iterable[int]], Parts]:
    """Return a function from ranks to the parts that are bound for them."""
    if plan.rank == plan.root:
        plan.schedule.parts = plan.size + 1
        return tuple
    plan.schedule.parts = 1
    return plan.own_or_transit
