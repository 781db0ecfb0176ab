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


def on_one_host(collective, size, nbytes, ordered=False):
    choices = by_size(collective, Placement.SHARED, [0] * size, ordered, {})
    return next(name for up_to, name in choices if nbytes <= up_to)


@pytest.mark.parametrize("size", [17, 32, 33, 64, 256])
def test_many_ranks_of_a_host_neither_all_read_each_other_nor_cut_small_slices(size):
    for collective in "barrier", "allreduce", "reduce":
        assert on_one_host(collective, size, 8) == "shm_tree"
    assert on_one_host("scan", size, 8) == "recursive_doubling"
    for collective in "allreduce", "reduce", "reduce_scatter":
        assert (on_one_host(collective, size, 1 << 24) == "shm_sliced") == (size <= 32)
        assert on_one_host(collective, size, 1 << 24, ordered=True) == "shm_sliced"
