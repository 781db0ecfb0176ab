"""Barrier algorithms, made of empty messages."""

from ucomm.collectives.algorithms.builder import ScheduleBuilder
from ucomm.collectives.algorithms.schedule import INPUT, OUTPUT, SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup, tree_node

_EMPTY_INPUT = SliceRange(INPUT, 0, 0)
_EMPTY_OUTPUT = SliceRange(OUTPUT, 0, 0)


def dissemination(builder: ScheduleBuilder) -> None:
    """Signal the ranks 1, 2, 4, ... ahead in turn, each after hearing from as far behind.

    Cost: log n rounds, no data.
    """
    _disseminate(builder, builder.everyone)


def two_level(builder: ScheduleBuilder) -> None:
    """Report up a tree to the host's leader, disseminate among leaders, release down the tree.

    Cost: 2 log L + log H rounds, no data.
    """
    _, local, leaders = builder.hierarchy()
    node = tree_node(local, local.me)
    children = [local.rank(child) for child, _ in node.children]
    for child in reversed(children):
        builder.receive(child, _EMPTY_OUTPUT)
        builder.wait()
    if leaders is not None:
        _disseminate(builder, leaders)
    if node.parent is not None:
        builder.send(local.rank(node.parent), _EMPTY_INPUT)
        builder.receive(local.rank(node.parent), _EMPTY_OUTPUT)
        builder.wait()
    for child in children:
        builder.send(child, _EMPTY_INPUT)
        builder.wait()


def _disseminate(builder: ScheduleBuilder, subgroup: Subgroup) -> None:
    for distance in subgroup.distances():
        builder.send(subgroup.rank(subgroup.me + distance), _EMPTY_INPUT)
        builder.receive(subgroup.rank(subgroup.me - distance), _EMPTY_OUTPUT)
        builder.wait()
