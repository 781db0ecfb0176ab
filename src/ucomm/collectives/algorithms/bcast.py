"""Broadcasts. The trees move part 0; ``scatter_allgather`` works on spans."""

from ucomm.collectives.algorithms import moving
from ucomm.collectives.algorithms.plan import Plan
from ucomm.collectives.schedule import OUTPUT, Span


def binomial(plan: Plan) -> None:
    """Every rank that has the data passes it on, so their number doubles in each round.

    Cost: log n rounds; traffic log n.
    """
    plan.schedule.parts = 1
    moving.broadcast(plan, plan.everyone, (0,))


def scatter_allgather(plan: Plan) -> None:
    """Scatter slices down a binomial tree, then pass them round a ring.

    The root has only ``INPUT``, and the others only ``OUTPUT``.
    Cost: log n + n - 1 rounds; traffic 2 (n - 1) / n.
    """
    data = plan.cut(plan.size)
    whole = data if plan.rank == plan.root else Span(OUTPUT, 0, plan.size)
    moving.scatter_then_allgather(plan, plan.everyone, whole)


def two_level(plan: Plan) -> None:
    """Broadcast down a tree of leaders, then down a tree in each host.

    Cost: log H + log L rounds; traffic log H + log L.
    """
    plan.schedule.parts = 1
    _, local, leaders = plan.levels()
    if leaders is not None:
        moving.broadcast(plan, leaders, (0,))
    moving.broadcast(plan, local, (0,))
