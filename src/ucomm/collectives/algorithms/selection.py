"""The one table that picks an algorithm, from facts that all ranks share.

docs/performance.md says which thresholds are measured, and which follow from the stated costs.
"""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ucomm.errors import ConfigError

KIB = 1024
UNLIMITED = 2**63 - 1
"""Also the size of data whose size not all ranks know."""


class Placement(enum.Flag):
    """How a communicator's ranks lie."""

    SHARED = enum.auto()
    """On one host, with each other's segments of shared memory mapped."""
    FLAT = enum.auto()
    """Each on a host of its own, or on one host without segments."""
    NESTED = enum.auto()
    """On several hosts, some of them sharing one."""


class Rule(NamedTuple):
    """An algorithm, and the calls that it fits: those within all of these limits."""

    algorithm: str
    where: Placement = Placement.FLAT | Placement.NESTED
    up_to: int = UNLIMITED
    """Bytes: of the whole array in a reduction or broadcast, of one block otherwise."""
    max_ranks: int = UNLIMITED
    max_hosts: int = UNLIMITED
    needs_equal_hosts: bool = False


_SHARED, _NESTED = Placement.SHARED, Placement.NESTED

# On shared memory, n ranks that read each other's inputs move n^2 cache lines. A core fetches about
# ten at once, so beyond this many ranks that takes longer than the three or four steps of a tree.
_FEW_RANKS = 16
# `shm_sliced` cuts a slot into a piece for each rank. Beyond this many, those are below 4 KiB.
_SLICED_RANKS = 32
_SLOT = 128 * KIB

_SCAN = (
    Rule("shm_direct", _SHARED, max_ranks=_FEW_RANKS),
    Rule("recursive_doubling", _SHARED, 256 * KIB),
    Rule("shm_direct", _SHARED, 16 * KIB),
    Rule("pairwise", _SHARED),
    Rule("two_level", _NESTED, 256 * KIB),
    Rule("chain", max_ranks=4),
    Rule("recursive_doubling", up_to=256 * KIB),
    Rule("pairwise", max_ranks=64),  # each rank talks to every other
    Rule("two_level", _NESTED),
    Rule("recursive_doubling"),
    Rule("pairwise"),
)
_ROOTED_BLOCKS = (
    Rule("shm", _SHARED),
    Rule("direct", max_ranks=16),
    Rule("two_level", _NESTED),
    Rule("binomial"),
)

TABLE: dict[str, tuple[Rule, ...]] = {
    "barrier": (
        Rule("shm", _SHARED, max_ranks=_FEW_RANKS),
        Rule("shm_tree", _SHARED),
        Rule("two_level", _NESTED),
        Rule("dissemination"),
    ),
    "allreduce": (
        Rule("shm_direct", _SHARED, 16 * KIB, max_ranks=4),
        Rule("shm_direct", _SHARED, 2 * KIB, max_ranks=_FEW_RANKS),
        Rule("shm_sliced", _SHARED, max_ranks=_FEW_RANKS),
        Rule("shm_tree", _SHARED, 4 * KIB),
        Rule("shm_direct", _SHARED, 256),
        Rule("shm_sliced", _SHARED, max_ranks=_SLICED_RANKS),
        Rule("shm_sliced", _SHARED, _SLOT),
        Rule("halving_doubling", _SHARED, 1024 * KIB),
        Rule("ring", _SHARED),
        Rule("shm_sliced", _SHARED),
        Rule("two_level", _NESTED, 128 * KIB),
        Rule("two_level_ring", _NESTED),
        Rule("recursive_doubling", up_to=128 * KIB),
        Rule("halving_doubling", up_to=1024 * KIB),
        Rule("ring", max_ranks=16),
        Rule("halving_doubling"),
        Rule("gather_fold", up_to=256 * KIB, max_ranks=8),
        Rule("gather_fold", up_to=32 * KIB),
        Rule("pairwise"),
    ),
    "reduce": (
        Rule("shm_direct", _SHARED, max_ranks=2),
        Rule("shm_direct", _SHARED, 256 * KIB, max_ranks=4),
        Rule("shm_direct", _SHARED, 64 * KIB, max_ranks=_FEW_RANKS),
        Rule("shm_tree", _SHARED, 64 * KIB),
        Rule("shm_direct", _SHARED, 2 * KIB),
        Rule("shm_sliced", _SHARED, max_ranks=_SLICED_RANKS),
        Rule("shm_tree", _SHARED),
        Rule("shm_sliced", _SHARED),
        Rule("two_level", _NESTED, max_hosts=4),
        Rule("two_level", _NESTED, 256 * KIB),
        Rule("two_level_ring", _NESTED),
        Rule("binomial", up_to=256 * KIB),
        Rule("binomial", max_ranks=4),
        Rule("gather_fold", up_to=256 * KIB, max_ranks=8),
        Rule("gather_fold", up_to=32 * KIB),
        Rule("pairwise"),
    ),
    "scan": _SCAN,
    "exscan": _SCAN,
    "reduce_scatter": (
        Rule("shm_direct", _SHARED, 512),
        Rule("shm_sliced", _SHARED, max_ranks=_SLICED_RANKS),
        Rule("shm_sliced", _SHARED, _SLOT),
        Rule("recursive_halving", _SHARED, 1024 * KIB),
        Rule("ring", _SHARED),
        Rule("shm_sliced", _SHARED),
        Rule("two_level", _NESTED, 256 * KIB),
        Rule("two_level_ring", _NESTED, needs_equal_hosts=True),
        Rule("two_level", _NESTED),
        Rule("recursive_halving", up_to=512 * KIB),
        Rule("ring"),
        Rule("pairwise"),
    ),
    "bcast": (
        Rule("shm", _SHARED),
        Rule("two_level", _NESTED, max_hosts=4),
        Rule("two_level", _NESTED, 512 * KIB),
        Rule("two_level_ring", _NESTED),
        Rule("binomial", max_ranks=4),
        Rule("binomial", up_to=512 * KIB),
        Rule("scatter_allgather"),
    ),
    "allgather": (
        Rule("shm", _SHARED),
        Rule("two_level", _NESTED),
        Rule("ring", max_ranks=2),
        Rule("bruck"),
    ),
    "gather": _ROOTED_BLOCKS,
    "scatter": _ROOTED_BLOCKS,
    "alltoall": (
        Rule("shm", _SHARED),
        Rule("pairwise", max_ranks=3),
        Rule("two_level", _NESTED, 2 * KIB),
        Rule("bruck", up_to=2 * KIB),
        Rule("pairwise"),
    ),
    "neighbor_alltoall": (Rule("shm", _SHARED), Rule("direct")),
}
"""For each collective, the first rule that fits wins.

A reduction that must keep rank order, on more than two ranks, skips the algorithms that are not in
``_ORDERED``. That is how it reaches the rules after one that fits every size.
"""

_ONLY_ON_REQUEST = {
    "allgather": ("direct",),
}
_ORDERED = frozenset({"shm_direct", "shm_sliced", "gather_fold", "pairwise"})


def needs_shared_memory(algorithm: str) -> bool:
    """Return whether the algorithm runs on shared memory, and not by a schedule."""
    return algorithm.startswith("shm")


def keeps_order(algorithm: str) -> bool:
    """Return whether a reduction by this algorithm is one pass over the inputs in rank order."""
    return algorithm in _ORDERED


def placement_of(hosts: Sequence[int]) -> Placement:
    """Return how ranks on these hosts lie, if they share no segment."""
    return Placement.NESTED if 1 < len(set(hosts)) < len(hosts) else Placement.FLAT


def widens_halves(hosts: Sequence[int]) -> bool:
    """Return whether 16-bit floats travel as float32, so that two levels round them only once.

    That doubles their bytes, but each host sends one total instead of all of its ranks' inputs.
    """
    return len(hosts) >= 8 and 1 < len(set(hosts)) <= len(hosts) // 2


def names(collective: str) -> list[str]:
    """All the algorithms of a collective."""
    ruled = [rule.algorithm for rule in TABLE[collective]]
    return list(dict.fromkeys([*ruled, *_ONLY_ON_REQUEST.get(collective, ())]))


def check(collective: str, algorithm: str | None) -> None:
    """Raise ValueError unless the collective exists and has this algorithm."""
    if collective not in TABLE:
        raise ValueError(
            f"{collective!r} has no algorithms to choose; these do: {', '.join(TABLE)}"
        )
    if algorithm is not None and algorithm not in names(collective):
        known = ", ".join(names(collective))
        raise ValueError(f"{collective} has no algorithm {algorithm!r}; it has {known}")


def parse_overrides(text: str) -> dict[str, str]:
    """Read ``collective=algorithm`` pairs, separated by commas."""
    overrides = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        collective, _, algorithm = map(str.strip, pair.partition("="))
        try:
            check(collective, algorithm)
        except ValueError as error:
            raise ConfigError(f"UCOMM_ALGORITHMS has {pair!r}: {error}") from None
        overrides[collective] = algorithm
    return overrides


def by_size(
    collective: str,
    placement: Placement,
    hosts: Sequence[int],
    ordered: bool,
    forced: Mapping[str, str],
) -> list[tuple[int, str]]:
    """Return ``(up to how many bytes, algorithm)`` pairs; the first that fits is to be used.

    ``hosts`` has the host of each rank. A forced algorithm is passed over where it cannot run, or
    cannot give an ordered result.
    """
    size, host_sizes = len(hosts), Counter(hosts).values()

    def usable(algorithm: str) -> bool:
        if needs_shared_memory(algorithm) and placement is not Placement.SHARED:
            return False
        return not ordered or size <= 2 or keeps_order(algorithm)

    if collective in forced and usable(forced[collective]):
        return [(UNLIMITED, forced[collective])]
    return [
        (rule.up_to, rule.algorithm)
        for rule in TABLE[collective]
        if placement & rule.where and usable(rule.algorithm)
        if size <= rule.max_ranks and len(host_sizes) <= rule.max_hosts
        if not rule.needs_equal_hosts or len(set(host_sizes)) == 1
    ]
