"""Broadcasts. The trees move part 0; the other two work on spans."""

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Plan
from ucomm.collectives.algorithms.schedule import OUTPUT, Span


def binomial(plan: Plan) -> None:
    """Every rank that has the data passes it on, so their number doubles in each round.

    Cost: log n rounds; traffic log n.
    """
    plan.schedule.parts = 1
    move_patterns.broadcast(plan, plan.everyone, (0,))


def scatter_allgather(plan: Plan) -> None:
    """Scatter slices down a binomial tree, then pass them round a ring.

    Cost: log n + n - 1 rounds; traffic 2 (n - 1) / n.
    """
    move_patterns.scatter_then_allgather(plan, plan.everyone, _cut(plan, plan.size))


def two_level(plan: Plan) -> None:
    """Broadcast down a tree of leaders, then down a tree in each host.

    Cost: log H + log L rounds; traffic log H + log L.
    """
    plan.schedule.parts = 1
    _, local, leaders = plan.levels()
    if leaders is not None:
        move_patterns.broadcast(plan, leaders, (0,))
    move_patterns.broadcast(plan, local, (0,))


def two_level_ring(plan: Plan) -> None:
    """Scatter slices and pass them round a ring: among leaders, then in each host.

    Cost: log H + H - 1 + log L + L - 1 rounds; traffic 2 (H - 1) / H + 2 (L - 1) / L, and less
    than 4 where hosts differ in size.
    """
    groups, local, leaders = plan.levels()
    whole = _cut(plan, plan.size + -plan.size % len(groups))
    if leaders is not None:
        move_patterns.scatter_then_allgather(plan, leaders, whole)
    move_patterns.scatter_then_allgather(plan, local, whole)


def _cut(plan: Plan, slices: int) -> Span:
    """The root has only ``INPUT``, and the others only ``OUTPUT``."""
    data = plan.cut(slices)
    return data if plan.rank == plan.root else Span(OUTPUT, 0, slices)
