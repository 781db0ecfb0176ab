"""Every algorithm, run symbolically, is its collective at the cost that its docstring states.

Some algorithms take n^2 steps in all, which is minutes for a thousand ranks. The suite runs those
on fewer; running this file as a script, with `tests` on the path, checks them on 1,000 and 1,024.
"""

import gc
import random
from collections import Counter
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

import pytest
from support.schedule_checker import check

from ucomm.collectives.algorithms.catalogue import CATALOGUE, build
from ucomm.collectives.algorithms.schedule import Copy, Reduce
from ucomm.collectives.algorithms.selection import Placement, by_size


def log(count):
    return (count - 1).bit_length()


def uneven(count):
    """1 unless the count is a power of two."""
    return int(count & (count - 1) != 0)


def batches(count):
    return -(-(count - 1) // 8)


def others(count):
    return Fraction(count - 1, count)


class Shape(NamedTuple):
    n: int
    H: int
    L: int

    @property
    def equal_hosts(self):
        return self.n == self.H * self.L


def tree_of_trees(s):
    return log(s.L) + log(s.H)


SCAN_COSTS = {
    "chain": lambda s: (s.n - 1, 1),
    "recursive_doubling": lambda s: (log(s.n), log(s.n)),
    "pairwise": lambda s: (2 * batches(s.n), 2 * others(s.n)),
    "two_level": lambda s: (log(s.L) + tree_of_trees(s), log(s.L) + log(max(s.L, s.H))),
}
GATHER_COSTS = {
    "direct": lambda s: (1, s.n - 1),
    "binomial": lambda s: (log(s.n), s.n - 1),
    "two_level": lambda s: (tree_of_trees(s), s.n - 1),
}
# Rounds and traffic, as in the docstrings.
COSTS = {
    "barrier": {
        "dissemination": lambda s: (log(s.n), 0),
        "two_level": lambda s: (log(s.L) + tree_of_trees(s), 0),
    },
    "allreduce": {
        "recursive_doubling": lambda s: (log(s.n) + uneven(s.n), log(s.n)),
        "halving_doubling": lambda s: (2 * log(s.n), 2 * others(s.n) + uneven(s.n)),
        "ring": lambda s: (2 * (s.n - 1), 2 * others(s.n)),
        "gather_fold": lambda s: (1 + log(s.n), s.n - 1),
        "pairwise": lambda s: (2 * batches(s.n), 2 * others(s.n)),
        "two_level": lambda s: (log(s.L) + tree_of_trees(s) + uneven(s.H), tree_of_trees(s)),
        "two_level_ring": lambda s: (
            (2 * (s.L + s.H - 2), 2 * others(s.n)) if s.equal_hosts else (2 * (s.L + s.H - 1), 5)
        ),
    },
    "reduce": {
        "binomial": lambda s: (log(s.n), log(s.n)),
        "gather_fold": lambda s: (1, s.n - 1),
        "pairwise": lambda s: (batches(s.n) + 1, 2 * others(s.n)),
        "two_level": lambda s: (tree_of_trees(s), tree_of_trees(s)),
        "two_level_ring": lambda s: (log(s.L) + s.H, log(s.L) + 2 * others(s.H)),
    },
    "scan": SCAN_COSTS,
    "exscan": SCAN_COSTS,
    "reduce_scatter": {
        "recursive_halving": lambda s: (log(s.n) + uneven(s.n), 3 if uneven(s.n) else others(s.n)),
        "ring": lambda s: (s.n - 1, others(s.n)),
        "pairwise": lambda s: (batches(s.n), others(s.n)),
        "two_level": lambda s: (log(s.L) + s.H, log(s.L) + (others(s.H) if s.equal_hosts else 1)),
        "two_level_ring": lambda s: (
            (s.L + s.H - 2, others(s.n)) if s.equal_hosts else (s.L + s.H - 1, 3)
        ),
    },
    "bcast": {
        "binomial": lambda s: (log(s.n), log(s.n)),
        "scatter_allgather": lambda s: (log(s.n) + s.n - 1, 2 * others(s.n)),
        "two_level": lambda s: (tree_of_trees(s), tree_of_trees(s)),
        "two_level_ring": lambda s: (
            tree_of_trees(s) + s.H + s.L - 2,
            2 * others(s.H) + 2 * others(s.L) if s.equal_hosts else 4,
        ),
    },
    "allgather": {
        "bruck": lambda s: (log(s.n), s.n - 1),
        "ring": lambda s: (s.n - 1, s.n - 1),
        "direct": lambda s: (1, s.n - 1),
        "two_level": lambda s: (
            log(s.L) + tree_of_trees(s),
            (s.H - 1) * s.L + s.n * log(s.L) - (s.L - 1),
        ),
    },
    "gather": GATHER_COSTS,
    "scatter": GATHER_COSTS,
    "alltoall": {
        "pairwise": lambda s: (batches(s.n), s.n - 1),
        "bruck": lambda s: (log(s.n), Fraction(s.n, 2) * log(s.n)),
        "two_level": lambda s: (
            batches(s.L) + batches(s.H) + 1,
            (2 * s.L - 1) * (s.n - s.L) + s.L - 1 if s.equal_hosts else 2 * s.L * s.n,
        ),
    },
}

ALGORITHMS = [(collective, name) for collective in CATALOGUE for name in CATALOGUE[collective]]
TWO_LEVEL = [entry for entry in ALGORITHMS if entry[1].startswith("two_level")]
ON_RAILS = [("allreduce", "two_level_ring"), ("reduce_scatter", "two_level_ring")]
ROOTED = [entry for entry in ALGORITHMS if entry[0] in ("reduce", "bcast", "gather", "scatter")]
QUADRATIC = [
    (collective, name)
    for collective, name in ALGORITHMS
    if name in ("ring", "pairwise", "scatter_allgather")
    or collective == "alltoall"
    or (collective, name) == ("allgather", "direct")
]
# The most temporary memory that each reduction takes, in multiples of the data.
TEMPORARIES = {"allreduce": 1, "reduce": 2, "reduce_scatter": 2, "scan": 3, "exscan": 4}
LARGE_SIZES = (1000, 1024)


def each(entries):
    return pytest.mark.parametrize(("collective", "name"), entries)


@pytest.fixture(autouse=True)
def no_cycle_collection():
    """Searching millions of live steps for cycles would double the time taken."""
    gc.disable()
    yield
    gc.enable()


def placement(size):
    """Hosts in blocks, dealt round, at random, or in uneven runs, depending on the size."""
    generator = random.Random(size)
    count = generator.randint(2, 9)
    dealt = [rank % count for rank in range(size)]
    drawn = generator.choices(range(count), weights=range(1, count + 1), k=size)
    return [sorted(dealt), dealt, drawn, sorted(drawn, reverse=True)][size % 4]


def placements(size):
    """Every way to group this many ranks into hosts."""
    if size == 0:
        return [[]]
    return [[*rest, h] for rest in placements(size - 1) for h in range(max(rest, default=-1) + 2)]


def groups_of(collective, hosts):
    """Number the group of each rank: its host, or in scans its run on that host."""
    if len(set(hosts)) == 1:
        return list(range(len(hosts)))
    if collective in ("scan", "exscan"):
        return [number for number, (_, run) in enumerate(groupby(hosts)) for _ in run]
    return hosts


def verify(collective, name, hosts, root=0):
    """Check all that is promised of an algorithm; return its actual and its stated cost."""
    size = len(hosts)
    schedules = [build(collective, name, rank, hosts, root) for rank in range(size)]
    cuts = collective == "bcast" and name in ("scatter_allgather", "two_level_ring")
    found = check(collective, schedules, root, spans=True if cuts else None)
    case = f"{size} ranks, root {root}, hosts starting {hosts[:64]}"
    groups = groups_of(collective, hosts)
    members = Counter(groups)
    rounds, traffic = COSTS[collective][name](Shape(size, len(members), max(members.values())))
    assert found.rounds <= rounds, case
    assert found.traffic <= traffic, case
    limit = size - 1 if name == "gather_fold" else TEMPORARIES.get(collective, 0)
    if (collective, name) == ("reduce_scatter", "two_level_ring"):
        limit += len(set(members.values())) > 1  # for the results of the ranks on no rail
    assert found.temporaries <= limit, case
    if collective in TEMPORARIES and (size <= 2 or name in ("gather_fold", "pairwise")):
        assert found.ordered, case
    if name.startswith("two_level"):
        crossing = [link for link in found.links if groups[link[0]] != groups[link[1]]]
        ranks = {rank for link in crossing for rank in link}
        per_host = min(members.values()) if (collective, name) in ON_RAILS else 1
        assert set(Counter(groups[rank] for rank in ranks).values()) <= {per_host}, case
        if (collective, name) in ON_RAILS:
            assert len(crossing) == len(ranks), case  # each sends to one other host
    return (found.rounds, found.traffic), (rounds, traffic)


def test_every_algorithm_has_a_stated_cost():
    assert {c: set(names) for c, names in CATALOGUE.items()} == {c: set(COSTS[c]) for c in COSTS}
    assert all("Cost:" in CATALOGUE[collective][name].__doc__ for collective, name in ALGORITHMS)


@each(ALGORITHMS)
@pytest.mark.parametrize(("least", "most"), [(1, 24), pytest.param(25, 64, marks=pytest.mark.slow)])
def test_is_right_on_1_to_64_ranks(collective, name, least, most):
    for size in range(least, most + 1):
        verify(collective, name, placement(size), root=random.Random(-size).randrange(size))


@pytest.mark.slow
@each([entry for entry in ALGORITHMS if entry not in QUADRATIC])
@pytest.mark.parametrize("size", LARGE_SIZES)
def test_is_right_on_a_thousand_ranks(collective, name, size):
    verify(collective, name, [rank // 32 for rank in range(size)], root=size // 3)


@pytest.mark.parametrize("collective", CATALOGUE)
@pytest.mark.parametrize("nbytes", [8, 2**26])
def test_the_default_on_4096_ranks_needs_few_peers_and_bounded_memory(collective, nbytes):
    hosts = [rank // 32 for rank in range(4096)]
    choices = by_size(collective, Placement.NESTED, hosts, False, {})
    name = next(name for up_to, name in choices if nbytes <= up_to)
    # A leader that collects from all others, or exchanges with them, needs each as a peer.
    few = 32 + 128 if collective in ("alltoall", "reduce") else 32 + 7
    for rank in 0, 31, 2048, 4095:
        schedule = build(collective, name, rank, hosts)
        steps = [step for steps in schedule.rounds for step in steps if hasattr(step, "peer")]
        if (collective, nbytes) != ("alltoall", 2**26):
            assert len({step.peer for step in steps}) <= few, name
        assert len(steps) <= 3 * len(hosts), name
        held = sum(stop - start for start, stop in schedule.temporaries)
        assert held <= TEMPORARIES.get(collective, 0) * schedule.slices


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["barrier", "allreduce", "reduce", "bcast", "scan"])
def test_the_default_for_small_data_is_right_on_4096_ranks_with_few_peers_for_each(collective):
    hosts = [rank // 32 for rank in range(4096)]
    _, name = by_size(collective, Placement.NESTED, hosts, False, {})[0]
    found = check(collective, [build(collective, name, rank, hosts) for rank in range(4096)])
    assert max(Counter(sender for sender, _ in found.links).values()) <= 2 * log(32) + log(128)
    assert found.rounds <= 2 * log(32) + log(128)
    assert found.traffic <= log(4096) and found.temporaries <= TEMPORARIES.get(collective, 0)


@each(ROOTED)
def test_is_right_for_every_root(collective, name):
    for size in range(1, 12):
        for root in range(size):
            verify(collective, name, placement(size), root)


@each(TWO_LEVEL)
def test_is_right_for_every_placement_of_a_few_ranks(collective, name):
    for size in range(1, 7):
        for number, hosts in enumerate(placements(size)):
            verify(collective, name, [size - host for host in hosts], root=number % size)


@each(ALGORITHMS)
def test_stated_cost_is_exact_on_equal_hosts(collective, name):
    actual, stated = verify(collective, name, [rank // 4 for rank in range(32)])
    assert actual == stated


@each([entry for entry in ALGORITHMS if entry[0] in ("allreduce", "reduce", "reduce_scatter")])
def test_makes_no_pass_just_to_copy(collective, name):
    for size in range(2, 10):
        for rank in range(size):
            for steps in build(collective, name, rank, placement(size), size // 2).rounds:
                assert not any(isinstance(step, Copy) for step in steps)
                assert all(len(step.sources) > 1 for step in steps if isinstance(step, Reduce))


def test_flat_algorithms_build_a_rank_of_a_huge_job_without_visiting_the_others():
    hosts = range(2**40 + 5)
    assert len(build("allreduce", "halving_doubling", 12345, hosts).rounds) == 80
    assert len(build("bcast", "binomial", 0, hosts).rounds) == 41


def test_collectives_without_a_root_ignore_it():
    hosts = [0, 0, 1, 1]
    assert build("allreduce", "two_level", 1, hosts, 1) == build("allreduce", "two_level", 1, hosts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sort", "ring", 0, [0]), "no collective is called 'sort'"),
        (("barrier", "ring", 0, [0]), "barrier has no algorithm 'ring'; use dissemination"),
        (("barrier", "two_level", 2, [0, 0]), "rank 2 is out of range for 2 ranks"),
        (("barrier", "two_level", 0, []), "rank 0 is out of range for 0 ranks"),
        (("bcast", "binomial", 0, [0, 0], -1), "root -1 is out of range for 2 ranks"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        build(*arguments)


if __name__ == "__main__":
    gc.disable()
    for collective, name in QUADRATIC:
        # Folding every prefix afresh reads n^3 / 2 operands in all.
        for size in (250, 256) if collective.endswith("scan") else LARGE_SIZES:
            (rounds, traffic), _ = verify(
                collective, name, [r // 32 for r in range(size)], size // 3
            )
            print(f"{collective} {name} on {size}: {rounds} rounds, traffic {float(traffic):.3f}")
            gc.collect()
