"""Barrier algorithms, made of empty messages."""

from ucomm.collectives.algorithms import move_patterns
from ucomm.collectives.algorithms.builder import ScheduleBuilder
from ucomm.collectives.algorithms.schedule import OUTPUT, SliceRange
from ucomm.collectives.algorithms.subgroups import Subgroup

_EMPTY = SliceRange(OUTPUT, 0, 0)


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
    move_patterns.tree_gather(builder, local, lambda _: _EMPTY)
    if leaders is not None:
        _disseminate(builder, leaders)
    move_patterns.broadcast(builder, local, _EMPTY)


def _disseminate(builder: ScheduleBuilder, subgroup: Subgroup) -> None:
    for distance in subgroup.distances():
        builder.send(subgroup.rank(subgroup.me + distance), _EMPTY)
        builder.receive(subgroup.rank(subgroup.me - distance), _EMPTY)
        builder.wait()
