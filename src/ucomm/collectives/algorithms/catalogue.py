"""Lists the algorithms by name, and builds their schedules. A job on one host may never load it."""

from collections.abc import Callable, Sequence

from ucomm.collectives.algorithms import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    bcast,
    gather,
    reduce,
    reduce_scatter,
    scan,
    scatter,
)
from ucomm.collectives.algorithms.builder import ScheduleBuilder
from ucomm.collectives.algorithms.schedule import Schedule

Algorithm = Callable[[ScheduleBuilder], None]


def _by_name(*algorithms: Algorithm) -> dict[str, Algorithm]:
    return {algorithm.__name__: algorithm for algorithm in algorithms}


_SCANS = _by_name(scan.chain, scan.recursive_doubling, scan.pairwise, scan.two_level)
_ROOTED = frozenset({"bcast", "gather", "reduce", "scatter"})

CATALOGUE: dict[str, dict[str, Algorithm]] = {
    "barrier": _by_name(barrier.dissemination, barrier.two_level),
    "allreduce": _by_name(
        allreduce.recursive_doubling,
        allreduce.halving_doubling,
        allreduce.ring,
        allreduce.gather_fold,
        allreduce.pairwise,
        allreduce.two_level,
        allreduce.two_level_ring,
    ),
    "reduce": _by_name(
        reduce.binomial,
        reduce.gather_fold,
        reduce.pairwise,
        reduce.two_level,
        reduce.two_level_ring,
    ),
    "scan": _SCANS,
    "exscan": _SCANS,
    "reduce_scatter": _by_name(
        reduce_scatter.recursive_halving,
        reduce_scatter.ring,
        reduce_scatter.pairwise,
        reduce_scatter.two_level,
        reduce_scatter.two_level_ring,
    ),
    "bcast": _by_name(
        bcast.binomial, bcast.scatter_allgather, bcast.two_level, bcast.two_level_ring
    ),
    "allgather": _by_name(allgather.bruck, allgather.ring, allgather.direct, allgather.two_level),
    "gather": _by_name(gather.direct, gather.binomial, gather.two_level),
    "scatter": _by_name(scatter.direct, scatter.binomial, scatter.two_level),
    "alltoall": _by_name(alltoall.pairwise, alltoall.bruck, alltoall.two_level),
}
"""The algorithms of each collective, by name."""


def build(
    collective: str, algorithm: str, rank: int, hosts: Sequence[int], root: int = 0
) -> Schedule:
    """Return one rank's schedule for an algorithm. ``hosts`` has the host number of every rank.

    A collective that has no root ignores ``root``.
    """
    if collective not in CATALOGUE:
        raise ValueError(f"no collective is called {collective!r}; use {', '.join(CATALOGUE)}")
    choices = CATALOGUE[collective]
    if algorithm not in choices:
        raise ValueError(f"{collective} has no algorithm {algorithm!r}; use {', '.join(choices)}")
    if collective not in _ROOTED:
        root = 0
    for name, value in (("rank", rank), ("root", root)):
        if not 0 <= value < len(hosts):
            raise ValueError(f"{name} {value} is out of range for {len(hosts)} ranks")
    builder = ScheduleBuilder(collective, rank, hosts, root)
    choices[algorithm](builder)
    return builder.finish()
