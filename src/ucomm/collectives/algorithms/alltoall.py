"""All-to-all exchanges. Part r goes to rank r, and part ``n + r`` comes in from it."""

from collections.abc import Callable, Iterable
from itertools import product

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import Parts, Plan

Route = tuple[int, int]
"""The rank that a part comes from, and the rank that it is bound for."""


def pairwise(plan: Plan) -> None:
    """Send every part straight to its rank, to 8 ranks at a time, the nearest first.

    Cost: ceil((n - 1) / 8) rounds; traffic n - 1 parts.
    """
    plan.schedule.parts = 2 * plan.size
    move_patterns.all_pairs(
        plan, plan.everyone, lambda rank: (rank,), lambda rank: (plan.size + rank,)
    )


def bruck(plan: Plan) -> None:
    """In round k, every part whose journey has bit k set in its length hops 2^k ranks ahead.

    Cost: log n rounds; traffic (n / 2) log n parts.
    """
    parts_on = _number_parts(plan)
    size = plan.size

    def hopping_from(rank: int, hop: int) -> Parts:
        journeys = [(rank - length % hop, length) for length in range(hop, size) if length & hop]
        return parts_on((start % size, (start + length) % size) for start, length in journeys)

    for hop in plan.everyone.distances():
        plan.send((plan.rank + hop) % size, hopping_from(plan.rank, hop))
        plan.receive((plan.rank - hop) % size, hopping_from(plan.rank - hop, hop))
        plan.wait()


def two_level(plan: Plan) -> None:
    """Exchange pairwise in each host; leaders carry all other parts, in one bundle per host.

    Cost: ceil((L - 1) / 8) + ceil((H - 1) / 8) + 1 rounds; traffic (2 L - 1) (n - L) + L - 1
    parts, and less than 2 L n where hosts differ in size. Most pass through the leader's memory.
    """
    parts_on = _number_parts(plan)
    groups, local, leaders = plan.levels()
    here = local.ranks(range(local.size))
    elsewhere = [rank for group in groups if group != here for rank in group]

    def within_host(sender: int, receiver: int) -> Parts:
        forwarded = elsewhere if receiver == local.head else []
        return parts_on(product([here[sender]], [here[receiver], *forwarded]))

    move_patterns.all_pairs(
        plan,
        local,
        lambda member: within_host(local.me, member),
        lambda member: within_host(member, local.me),
    )
    if leaders is not None:
        move_patterns.all_pairs(
            plan,
            leaders,
            lambda host: parts_on(product(here, groups[host])),
            lambda host: parts_on(product(groups[host], here)),
        )
    move_patterns.fan_out(
        plan, local, lambda members: parts_on(product(elsewhere, local.ranks(members)))
    )


def _number_parts(plan: Plan) -> Callable[[Iterable[Route]], Parts]:
    """Return a function from routes to the parts that hold their data here."""
    plan.schedule.parts = 2 * plan.size

    def part_on(route: Route) -> int:
        source, dest = route
        if source == plan.rank:
            return dest
        return plan.size + source if dest == plan.rank else plan.transit(route)

    return lambda routes: tuple(map(part_on, routes))
