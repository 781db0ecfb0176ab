"""Barriers, made of empty messages."""

from ucomm.collectives.algorithms.builder import Plan
from ucomm.collectives.algorithms.schedule import INPUT, OUTPUT, Span
from ucomm.collectives.algorithms.subgroups import Team, tree_node

_SIGNAL = Span(INPUT, 0, 0)
_NOWHERE = Span(OUTPUT, 0, 0)


def dissemination(plan: Plan) -> None:
    """Signal the ranks 1, 2, 4, ... ahead in turn; news of each arrival doubles its reach.

    Cost: log n rounds, no data.
    """
    _disseminate(plan, plan.everyone)


def two_level(plan: Plan) -> None:
    """Report up a tree to the host's leader, disseminate among leaders, release down the tree.

    Cost: 2 log L + log H rounds, no data.
    """
    _, local, leaders = plan.levels()
    node = tree_node(local, local.me)
    children = [local.rank(child) for child, _ in node.children]
    for child in reversed(children):
        plan.receive(child, _NOWHERE)
        plan.wait()
    if leaders is not None:
        _disseminate(plan, leaders)
    if node.parent is not None:
        plan.send(local.rank(node.parent), _SIGNAL)
        plan.receive(local.rank(node.parent), _NOWHERE)
        plan.wait()
    for child in children:
        plan.send(child, _SIGNAL)
        plan.wait()


def _disseminate(plan: Plan, team: Team) -> None:
    for distance in team.distances():
        plan.send(team.rank(team.me + distance), _SIGNAL)
        plan.receive(team.rank(team.me - distance), _NOWHERE)
        plan.wait()
