"""Allgathers. Part 0 goes out, and part ``1 + r`` comes in from rank r."""

from collections.abc import Callable, Iterable

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Parts, Plan


def bruck(plan: Plan) -> None:
    """Send all parts gathered so far 1, 2, 4, ... ranks back.

    Cost: log n rounds; traffic n - 1 parts.
    """
    parts_from = _number_parts(plan)
    move_patterns.bruck_allgather(
        plan, plan.everyone, lambda run: parts_from(plan.everyone.ranks(run))
    )


def ring(plan: Plan) -> None:
    """Pass each part from neighbour to neighbour.

    Cost: n - 1 rounds; traffic n - 1 parts.
    """
    move_patterns.ring_allgather(plan, plan.everyone, _number_parts(plan))


def direct(plan: Plan) -> None:
    """Send the part to every other rank at once.

    Cost: 1 round; traffic n - 1 parts.
    """
    parts_from = _number_parts(plan)
    move_patterns.all_pairs(
        plan, plan.everyone, lambda _: (0,), lambda r: parts_from([r]), peers_per_round=plan.size
    )


def two_level(plan: Plan) -> None:
    """Gather up a tree in each host, run Bruck among leaders, send what is missing down the tree.

    Cost: 2 log L + log H rounds; traffic (H - 1) L + n log L - (L - 1) parts.
    """
    parts_from = _number_parts(plan)
    _, local, leaders = levels = plan.levels()

    def missing_from(subtree: range) -> Parts:
        held = set(local.ranks(subtree))
        return parts_from(rank for rank in range(plan.size) if rank not in held)

    move_patterns.up_tree(plan, local, lambda subtree: parts_from(local.ranks(subtree)))
    if leaders is not None:
        move_patterns.bruck_allgather(
            plan, leaders, lambda run: parts_from(levels.ranks_led_by(run))
        )
    move_patterns.down_tree(plan, local, missing_from)


def _number_parts(plan: Plan) -> Callable[[Iterable[int]], Parts]:
    """Return a function from ranks to the parts that hold their data here."""
    plan.schedule.parts = 1 + plan.size
    return lambda ranks: tuple([0 if rank == plan.rank else 1 + rank for rank in ranks])
