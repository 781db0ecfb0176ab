"""Reductions whose result every rank gets."""

from ucomm.collectives.algorithms import move_patterns, reduce_patterns
from ucomm.collectives.algorithms.builder import Plan, narrow
from ucomm.collectives.algorithms.move_patterns import only
from ucomm.collectives.algorithms.schedule import OUTPUT, Span
from ucomm.collectives.algorithms.subgroups import Team


def recursive_doubling(plan: Plan) -> None:
    """Swap and fold whole partial results with partners 1, 2, 4, ... ranks away.

    Ranks beyond a power of two hand their input to a neighbour, and get the result from it.
    Cost: log n rounds, one more unless n is a power of two; traffic log n.
    """
    reduce_patterns.doubling_allreduce(plan, plan.everyone, plan.cut(1))


def halving_doubling(plan: Plan) -> None:
    """Reduce-scatter by halving the data and the distance, then allgather by doubling both.

    Ranks beyond a power of two hand their input to a neighbour, and get the result from it.
    Cost: 2 log n rounds; traffic 2 (n - 1) / n, plus 1 unless n is a power of two.
    """
    core = reduce_patterns.Core(plan.everyone)
    value = core.enter(plan, plan.cut(core.size))
    if (team := core.team) is not None:
        plan.complete(
            reduce_patterns.halving_reduce_scatter(plan, team, value, lambda members: members)
        )
        for distance in team.distances():
            partner = team.me ^ distance
            ours, theirs = (
                reduce_patterns.aligned_run(member, distance) for member in (team.me, partner)
            )
            plan.send(team.rank(partner), narrow(_result(plan), ours))
            plan.receive(team.rank(partner), narrow(_result(plan), theirs))
            plan.wait()
    core.leave(plan, range(core.size))


def ring(plan: Plan) -> None:
    """Send each slice round the ring twice: once to be folded, once to be handed out.

    Cost: 2 (n - 1) rounds; traffic 2 (n - 1) / n.
    """
    _ring_allreduce(plan, plan.everyone, plan.cut(plan.size))


def gather_fold(plan: Plan) -> None:
    """Ordered. Rank 0 receives and folds all inputs, then broadcasts down a tree.

    Cost: 1 + log n rounds; traffic n - 1, with as much temporary memory.
    """
    reduce_patterns.ordered_reduce(plan, plan.cut(1))
    move_patterns.broadcast(plan, plan.everyone, _result(plan))


def pairwise(plan: Plan) -> None:
    """Ordered. Rank s receives and folds slice s of all inputs, then sends it to everyone.

    Cost: 2 ceil((n - 1) / 8) rounds; traffic 2 (n - 1) / n.
    """
    reduce_patterns.ordered_reduce_scatter(plan, plan.cut(plan.size))
    result = _result(plan)
    ours = narrow(result, only(plan.rank))
    move_patterns.all_pairs(
        plan, plan.everyone, lambda _: ours, lambda rank: narrow(result, only(rank))
    )


def two_level(plan: Plan) -> None:
    """Reduce up a tree in each host, double recursively among leaders, broadcast down the tree.

    Cost: 2 log L + log H rounds, one more unless H is a power of two; traffic log L + log H.
    """
    _, local, leaders = plan.levels()
    value = reduce_patterns.tree_reduce(plan, local, plan.cut(1))
    if leaders is not None:
        reduce_patterns.doubling_allreduce(plan, leaders, value)
    move_patterns.broadcast(plan, local, _result(plan))


def two_level_ring(plan: Plan) -> None:
    """Reduce-scatter and gather in each host, run a ring of leaders, then scatter and allgather.

    Cost: 2 L - 1 + log L + 2 (H - 1) rounds; traffic 3 (L - 1) / L + 2 (H - 1) / H, and less than
    5 where hosts differ in size.
    """
    groups, local, leaders = plan.levels()
    # Links between hosts are the slow ones, so it is the leaders who must get equal shares.
    value = plan.cut(plan.size + -plan.size % len(groups))
    result = _result(plan)
    if local.size > 1:
        _reduce_shares(plan, local, value)
        move_patterns.fan_in(plan, local, move_patterns.shares_of(local, result))
        value = result
    if leaders is not None:
        _ring_allreduce(plan, leaders, value)
    move_patterns.scatter_then_allgather(plan, local, result)


def _result(plan: Plan) -> Span:
    return Span(OUTPUT, 0, plan.schedule.slices)


def _reduce_shares(plan: Plan, team: Team, value: Span) -> list[Span]:
    return reduce_patterns.ring_reduce_scatter(
        plan, team, value, lambda member: [move_patterns.share(team, value.stop, only(member))]
    )


def _ring_allreduce(plan: Plan, team: Team, value: Span) -> None:
    plan.complete(*_reduce_shares(plan, team, value))
    move_patterns.ring_allgather(plan, team, move_patterns.shares_of(team, _result(plan)))
