"""The arithmetic of Cartesian topologies: dims, shifts and halos."""

from collections import defaultdict, deque
from itertools import combinations_with_replacement, product
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucomm.runtime.cart import Grid, HaloTransfer, Shift


@pytest.mark.parametrize(
    ("size", "dims", "filled"),
    [
        (6, (0, 0), (3, 2)),
        (7, (0, 0), (7, 1)),
        (6, (0, 3, 0), (2, 3, 1)),
        (72, (0, 0), (9, 8)),
        (16, (0, 0, 0), (4, 2, 2)),
        (360, (0, 0, 0), (9, 8, 5)),
        (720720, (0,) * 4, (33, 30, 28, 26)),
        (24, (2, 0, 0), (2, 4, 3)),
        (1, (0, 0), (1, 1)),
        (1, (), ()),
        (5, 0, (5,)),
        (5, 5, (5,)),
        (6, np.array([0, 2]), (3, 2)),
    ],
)
def test_zeros_in_dims_are_filled_in(size, dims, filled):
    assert Grid(size, 0, dims, False).dims == filled


@pytest.mark.parametrize("axes", [2, 3, 4])
def test_no_other_dims_lie_closer_together(axes):
    for size in range(1, 130):
        divisors = [d for d in range(size, 0, -1) if size % d == 0]
        fitting = [c for c in combinations_with_replacement(divisors, axes) if prod(c) == size]
        dims = Grid(size, 0, [0] * axes, False).dims
        assert dims in fitting
        assert dims[0] - dims[-1] == min(c[0] - c[-1] for c in fitting)


def test_ranks_lie_in_c_order():
    for rank, coords in enumerate(np.ndindex(2, 3, 4)):
        grid = Grid(24, rank, (2, 3, 4), False)
        assert (grid.coords, grid.rank_at(coords)) == (coords, rank)


def test_coords_wrap_only_on_periodic_axes():
    grid = Grid(6, 0, (2, 3), (False, True))
    assert [grid.rank_at(c) for c in [(1, -1), (0, 7), (2, 0), (-1, 0)]] == [5, 1, None, None]


def test_shift():
    grid = Grid(12, 4, (3, 4), np.array([False, True]))
    assert grid.periods == (False, True)
    assert grid.shift(0) == Shift(source=0, dest=8)
    assert grid.shift(0, -1) == Shift(source=8, dest=0)
    assert grid.shift(0, 2) == (None, None)
    assert grid.shift(1) == (7, 5)
    assert grid.shift(1, 6) == (6, 6)
    assert grid.shift(1, 0) == (4, 4)


def test_neighbors_come_axis_by_axis_and_the_lower_first():
    assert Grid(12, 3, (3, 4), (False, True)).neighbors == (None, 7, 2, 0)
    assert Grid(2, 0, (1, 2), True).neighbors == (0, 0, 1, 1)
    assert Grid(2, 0, (1, 2), False).neighbors == (None, None, None, 1)


def test_sub_keeps_the_chosen_axes():
    grid = Grid(24, 17, (2, 3, 4), (True, False, False))
    assert grid.coords == (1, 1, 1)
    assert grid.sub([True, False, True]) == ([4, 5, 6, 7, 16, 17, 18, 19], (2, 4), (True, False))
    assert grid.sub([False, True, False]) == ([13, 17, 21], (3,), (False,))
    assert grid.sub([False] * 3) == ([17], (), ())


def test_a_grid_without_axes_has_one_rank_and_no_neighbors():
    grid = Grid(1, 0, (), True)
    assert (grid.coords, grid.periods, grid.neighbors, grid.rank_at(())) == ((), (), (), 0)
    assert grid.halo_transfers((3,), 1, True) == []


def exchange_halos(arrays, dims, periods, width, corners):
    """Run all ranks' transfers at once: the k-th send to a rank meets its k-th receive."""
    in_flight = defaultdict(deque)
    transfers = [
        Grid(len(arrays), rank, dims, periods).halo_transfers(array.shape, width, corners)
        for rank, array in enumerate(arrays)
    ]
    for rank, array in enumerate(arrays):
        for dest, _, send, _ in transfers[rank]:
            if dest is not None:
                in_flight[rank, dest].append(array[send].copy())
    for rank, array in enumerate(arrays):
        for _, source, _, receive in transfers[rank]:
            if source is not None:
                cells = in_flight[source, rank].popleft()
                assert cells.shape == array[receive].shape
                array[receive] = cells
    assert not any(in_flight.values())


@pytest.mark.parametrize(
    ("periodic", "before", "after"),
    [
        (True, [[0, 1, 2, 3, 0]], [[3, 1, 2, 3, 1]]),
        (False, [[0, 1, 2, 3, 0]], [[0, 1, 2, 3, 0]]),
        (True, [[0, 1, 2, 0], [0, 3, 4, 0]], [[4, 1, 2, 3], [2, 3, 4, 1]]),
        (False, [[0, 1, 2, 0], [0, 3, 4, 0]], [[0, 1, 2, 3], [2, 3, 4, 0]]),
    ],
)
def test_halos_on_axes_of_one_and_two_ranks(periodic, before, after):
    arrays = np.array(before)
    exchange_halos(arrays, 0, periodic, 1, False)
    assert arrays.tolist() == after


@pytest.mark.parametrize(
    ("corners", "after"),
    [
        (False, [[0, 3, 4, 0], [2, 1, 2, 1], [4, 3, 4, 3], [0, 1, 2, 0]]),
        (True, [[4, 3, 4, 3], [2, 1, 2, 1], [4, 3, 4, 3], [2, 1, 2, 1]]),
    ],
)
def test_corners_are_filled_only_on_request(corners, after):
    array = np.pad([[1, 2], [3, 4]], 1)
    exchange_halos([array], (1, 1), True, 1, corners)
    assert array.tolist() == after


def test_transfers_at_the_edge_of_a_grid():
    assert Grid(2, 0, (2, 1), False).halo_transfers((10, 7, 3), (2, 1), True) == [
        HaloTransfer(dest=None, source=1, send=np.s_[2:4, 1:6], receive=np.s_[8:10, 1:6]),
        HaloTransfer(dest=1, source=None, send=np.s_[6:8, 1:6], receive=np.s_[0:2, 1:6]),
    ]


@st.composite
def axes(draw):
    """Draw whether an axis is periodic, its ghost width, and each rank's share of its cells."""
    width = draw(st.integers(0, 2))
    shares = st.lists(st.integers(max(width, 1), 3), min_size=1, max_size=3)
    return draw(st.booleans()), width, draw(shares)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(axes(), min_size=1, max_size=4), st.sampled_from([(), (2,)]), st.booleans())
def test_halos_match_the_padded_global_array(layout, trailing, corners):
    periods, widths, shares = zip(*layout, strict=True)
    shape = (*map(sum, shares), *trailing)
    padded = np.arange(1, prod(shape) + 1).reshape(shape)
    for axis, (periodic, width, _) in enumerate(layout):
        margins = [(width * (other == axis),) * 2 for other in range(len(shape))]
        padded = np.pad(padded, margins, "wrap" if periodic else "constant")

    dims = [len(cells) for cells in shares]
    arrays, expected = [], []
    for rank, coords in enumerate(product(*map(range, dims))):
        window, ghost_on = [], []
        for coord, width, cells in zip(coords, widths, shares, strict=True):
            window.append(slice(sum(cells[:coord]), sum(cells[: coord + 1]) + 2 * width))
            ghost_on.append([1] * width + [0] * cells[coord] + [1] * width)
        truth = padded[tuple(window)]
        ghost_axes = sum(np.ix_(*ghost_on, *[[0] * length for length in trailing]))
        untouched = -1 - rank
        arrays.append(np.where(ghost_axes == 0, truth, untouched))
        filled = (truth != 0) & (corners | (ghost_axes <= 1))
        expected.append(np.where(filled, truth, untouched))

    exchange_halos(arrays, dims, periods, widths, corners)
    for array, wanted in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(array, wanted)


@pytest.mark.parametrize(
    ("dims", "periods", "error", "message"),
    [
        ((2, 2), False, ValueError, r"dims \(2, 2\) make a grid of 4 ranks, but there are 6"),
        ((), False, ValueError, "make a grid of 1 ranks, but there are 6"),
        ((4, 0), False, ValueError, "6 ranks are no multiple of 4"),
        ((-2, -3), False, ValueError, "negative length"),
        ((2.0, 3), False, TypeError, r"dims\[0\] must be an integer, not 2.0"),
        (None, False, TypeError, "must be an integer, not None"),
        ((2, 3), [True], ValueError, "periods needs one entry for each axis"),
        ((2, 3), "no", TypeError, "periods must hold one bool per axis"),
        ((2, 3), None, TypeError, "periods must hold one bool per axis"),
    ],
)
def test_a_bad_grid_is_refused(dims, periods, error, message):
    with pytest.raises(error, match=message):
        Grid(6, 0, dims, periods)


@pytest.mark.parametrize(
    ("call", "arguments", "error", "message"),
    [
        ("shift", [2], ValueError, "axis 2 is out of range"),
        ("shift", [-1], ValueError, "axis -1 is out of range"),
        ("shift", [0, 0.5], TypeError, "step must be an integer"),
        ("rank_at", [(0,)], ValueError, "coords needs one entry for each axis"),
        ("sub", [[True]], ValueError, "keep needs one entry for each axis"),
        ("sub", [[0, 2]], TypeError, "keep must hold one bool per axis, but has 2"),
        ("sub", [True], TypeError, "keep must hold one bool per axis, not True"),
        ("halo_transfers", [(9,), 1, False], ValueError, "too few axes"),
        ("halo_transfers", [(9, 5), 2, False], ValueError, "axis 1 has 5 cells.* at least 6"),
        ("halo_transfers", [(9, 9), -1, False], ValueError, "width -1 is negative"),
        ("halo_transfers", [(9, 9), (1,), False], ValueError, "width needs one entry for each"),
        ("halo_transfers", [(9, 9), 1.5, False], TypeError, "must be an integer, not 1.5"),
    ],
)
def test_bad_arguments_are_named(call, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(Grid(6, 0, (2, 3), False), call)(*arguments)
