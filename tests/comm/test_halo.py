"""The halo exchange, which fills the ghost cells of a grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import (
    DTYPES,
    LAYOUTS,
    Fenced,
    algorithms,
    everywhere,
    laid_out,
    on,
    on_a_few,
    refused,
    values,
    variants,
)
from support.movement_strategies import seeded

import ucomm

FAMILY = "neighbor_alltoall"


def check_halo(cart, cells, widths, corners, layout="plain", dtype=np.int64, extra=()):
    """Compare with a window on the whole domain. A rank has ``cells + coord`` cells on an axis."""
    places, inside, ghostly, lengths = [], [], [], []
    for count, width, ranks, coord, periodic in zip(
        cells, widths, cart.dims, cart.coords, cart.periods, strict=True
    ):
        bounds = np.cumsum([0, *range(count, count + ranks)])
        place = np.arange(bounds[coord] - width, bounds[coord + 1] + width)
        lengths.append(bounds[-1])
        places.append(place % bounds[-1])
        inside.append(((place >= 0) & (place < bounds[-1]) | periodic).astype(int))
        ghostly.append(((place < bounds[coord]) | (place >= bounds[coord + 1])).astype(int))
    window = values((*lengths, *extra), 1, dtype)[np.ix_(*places)]
    ghost_axes = sum(np.meshgrid(*ghostly, indexing="ij"))
    filled = np.all(np.meshgrid(*inside, indexing="ij"), axis=0) & (corners | (ghost_axes <= 1))

    grid = Fenced(window, layout)
    grid.view[ghost_axes == 0] = window[ghost_axes == 0]
    expected = grid.view.copy()
    expected[filled] = window[filled]
    width = widths[0] if len(set(widths)) == 1 else widths
    assert cart.halo_exchange(grid.view, width, corners=corners) is grid.view
    grid.holds(expected)


@pytest.mark.parametrize(
    ("periodic", "expected"),
    [
        (True, [[2, 1, 2, 1]]),
        (True, [[12, 1, 2, 11], [2, 11, 12, 1]]),
        (True, [[22, 1, 2, 11], [2, 11, 12, 21], [12, 21, 22, 1]]),
        (False, [[0, 1, 2, 3]]),
        (False, [[0, 1, 2, 11], [2, 11, 12, 21], [12, 21, 22, 23]]),
    ],
)
def test_short_lines_match_values_worked_out_by_hand(job, periodic, expected):
    def check(world):
        for cart in variants(world.cart([0], periodic), FAMILY):
            assert cart.halo_exchange(np.arange(4) + 10 * cart.rank).tolist() == expected[cart.rank]

    job(len(expected)).run(check)


@pytest.mark.lengthy
@everywhere
@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_any_width_with_and_without_corners(job, where, ndim):
    def check(world):
        for periods in (True, [axis % 2 for axis in range(ndim)]):
            for cart in algorithms(world.cart([0] * ndim, periods), FAMILY):
                for corners in (False, True):
                    check_halo(cart, [2] * ndim, [1] * ndim, corners)
                    check_halo(cart, [3] * ndim, [3, 0, 2, 1][:ndim], corners, extra=(2,))

    job(*where).run(check)


@on((4, "shm", None), (4, "tcp", "abab"))
def test_faces_larger_than_the_ring_and_the_eager_limit(job, where):
    def check(world):
        check_halo(world.cart([2, 2], True), [40, 40], [20, 20], True, extra=(100,))

    job(*where).run(check)


@on_a_few
def test_layouts_and_dtypes_never_change_values(job, where):
    def check(world):
        cart = world.cart([0, 0], [True, True])
        for dtype in DTYPES:  # more kinds of array than plans are kept
            for turn in range(len(LAYOUTS)):
                layout = LAYOUTS[(turn + cart.rank) % len(LAYOUTS)]
                check_halo(cart, [3, 4], [1, 2], True, layout, dtype)

    job(*where).run(check)


@on((4, "shm", None), (4, "tcp", "abab"))
@seeded
@given(data=st.data())
def test_drawn_grids(job, where, data):
    def check(world, dims, periods, widths, spare, corners, layout, dtype, extra):
        cells = [max(1, width + more) for width, more in zip(widths, spare, strict=True)]
        check_halo(world.cart(dims, periods), cells, widths, corners, layout, dtype, extra)

    lengths = data.draw(st.sampled_from([[4], [2, 2]])) + [1] * data.draw(st.integers(0, 2))
    dims = data.draw(st.permutations(lengths))

    def per_axis(item):
        return st.lists(item, min_size=len(dims), max_size=len(dims))

    rest = st.tuples(
        per_axis(st.booleans()),
        per_axis(st.integers(0, 3)),
        per_axis(st.integers(0, 2)),
        st.booleans(),
        st.sampled_from(LAYOUTS),
        st.sampled_from(DTYPES),
        st.sampled_from([(), (3,), (1, 2)]),
    )
    job(*where).run(check, dims, *data.draw(rest))


@pytest.mark.parametrize("layout", ["plain", "swapped"])
def test_the_interior_may_be_written_while_the_exchange_is_under_way(job, layout):
    def check(world):
        cart = world.cart([2], True)
        grid = laid_out(np.arange(5) + 10 * cart.rank, layout)
        if cart.rank == 1:
            world.recv(0)
        request = cart.ihalo_exchange(grid)
        if cart.rank == 0:
            grid[2] = -1
            world.send("written", 1)
        return request.wait().tolist()

    assert job(2).run(check) == [[13, 1, -1, 3, 11], [3, 11, 12, 13, 1]]


def test_outstanding_exchanges_of_like_grids_stay_apart(job):
    def check(world):
        cart = world.cart([2], True)
        grids = [np.arange(3) + 10 * cart.rank + 100 * turn for turn in range(5)]
        ucomm.wait_all([cart.ihalo_exchange(grid) for grid in grids])
        return [int(grid[0]) for grid in grids]

    assert job(2).run(check) == [[11, 111, 211, 311, 411], [1, 101, 201, 301, 401]]


def test_misuse_and_faces_that_do_not_fit_leave_the_communicator_working(job):
    def check(world):
        cart, grid = world.cart([2, 1], True), values((4, 4), 0)
        cart.halo_exchange(grid, 1)
        for kind, pattern, *arguments in [
            (ValueError, "too few axes", grid[0]),
            (ValueError, "axis 0 has 4 cells, but width 2", grid, 2),
            (ValueError, "negative", grid, -1),
            (ValueError, "one entry for each axis", grid, [1, 1, 1]),
            (TypeError, "must be an integer", grid, 1.0),
            (TypeError, "writable array", grid.tolist()),
            (ValueError, "read-only", np.broadcast_to(grid, (4, 4))),
            (TypeError, "face from rank", grid.astype([int, float][cart.rank])),
        ]:
            with refused(kind, pattern):
                cart.halo_exchange(*arguments)
        uneven = Fenced(values((4, 4 + cart.rank), 0))
        with refused(ucomm.MismatchError, f"face from rank {1 - cart.rank}"):
            cart.halo_exchange(uneven.view)
        uneven.holds(uneven.view.copy())
        check_halo(cart, [2, 2], [1, 1], True)

    job(2).run(check)


@on((2, "shm", None), (2, "tcp", None))
@pytest.mark.parametrize("odd", [{"width": 2}, {"corners": True}], ids=str)
def test_ranks_that_ask_for_different_halos_are_told(job, where, odd):
    def check(world):
        cart = world.cart([2, 1], True)
        with refused(ucomm.MismatchError, "halo_exchange"):
            cart.halo_exchange(values((6, 6), 0), timeout=30, **(odd if cart.rank else {}))

    job(*where).run(check)
