"""The table's choices for placements that no test job is large enough to have."""

import pytest

from ucomm.collectives.algorithms.selection import Placement, by_size


@pytest.mark.parametrize("collective", ["bcast", "reduce"])
@pytest.mark.parametrize(
    ("host_count", "nbytes", "expected"),
    [(4, 1 << 30, "two_level"), (5, 1 << 10, "two_level"), (5, 1 << 20, "two_level_ring")],
)
def test_only_large_data_on_many_hosts_leaves_the_tree(collective, host_count, nbytes, expected):
    hosts = [rank // 8 for rank in range(8 * host_count)]
    choices = by_size(collective, Placement.NESTED, hosts, False, {})
    assert next(name for up_to, name in choices if nbytes <= up_to) == expected


@pytest.mark.parametrize(
    ("hosts", "nbytes", "expected"),
    [
        ([0, 0, 1, 1], 1 << 10, "two_level"),
        ([0, 1, 0, 1], 1 << 20, "two_level_ring"),
        ([0, 0, 0, 1], 1 << 20, "two_level"),
    ],
)
def test_a_large_reduce_scatter_takes_the_rails_if_every_rank_is_on_one(hosts, nbytes, expected):
    choices = by_size("reduce_scatter", Placement.NESTED, hosts, False, {})
    assert next(name for up_to, name in choices if nbytes <= up_to) == expected
