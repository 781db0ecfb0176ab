"""Puts, gets and atomic operations move the right items, and refuse what they cannot."""

import contextlib
import threading

import ml_dtypes
import numpy as np
import pytest
from support.ranks import assert_same, on_ranks
from support.reference import UFUNCS
from support.windows import KINDS, on_windows

import ucomm
from ucomm.core.datatype.reduction import DTYPE_NAMES

INDICES = [
    np.s_[:, 3],
    np.s_[::-1, 1::2],
    np.s_[5, :],
    np.s_[-1, -2],
    np.s_[..., None, 2:4],
    np.s_[10:10],
    np.s_[...],
]
ACCUMULATIONS = {op: ufunc for op, ufunc in UFUNCS.items() if op != "mean"} | {
    "replace": lambda old, new: new,
    "no_op": lambda old, new: old,
}


def grid(rank):
    return np.arange(9000.0 * 7).reshape(9000, 7) + 10**6 * rank


def layouts(x):
    """The same values, lying in memory in different ways."""
    spaced = np.empty((*x.shape, 2), x.dtype)[..., 1]
    spaced[...] = x
    return x.copy(), x.copy(order="F"), spaced, x.astype(x.dtype.newbyteorder())


@on_windows(2, KINDS)
def test_any_layout_reaches_any_part_of_the_target(comm, make):
    window = make(grid(comm.rank))
    for target in 1 - comm.rank, comm.rank:
        model = grid(target)
        window.fence()
        window.put(model, target)
        for index in INDICES:
            for turn in range(4):
                wanted = np.array(model[index])
                out = layouts(np.zeros_like(wanted))[turn]
                assert window.get(out, target, index) is out and np.array_equal(out, wanted)
                model[index] = -wanted + turn
                window.put(layouts(np.array(model[index]))[turn], target, index)
                window.accumulate(layouts(wanted)[turn], target, index, "max")
                model[index] = np.maximum(model[index], wanted)
            assert_same(window.get(np.empty_like(model), target), model)


@on_windows(2)
def test_sizes_around_every_threshold_at_odd_offsets(comm, make):
    window = make(np.zeros(3_000_003, np.uint8))
    other, rng = 1 - comm.rank, np.random.default_rng(comm.rank)
    with window.lock(other):
        for nbytes in 0, 1, 16_385, 32_800, 65_535, 65_536, 131_073, 3_000_000:
            x = rng.integers(0, 100, nbytes, np.uint8)
            window.put(x, other, 3)
            assert_same(window.get_accumulate(x, other, 3), x)
            assert_same(
                window.get(np.empty(nbytes + 1, np.uint8), other, 2), np.r_[0, 2 * x].astype("u1")
            )


@pytest.mark.lengthy
@on_windows(2)
def test_every_dtype_with_every_op(comm, make):
    other, rng = 1 - comm.rank, np.random.default_rng(0)
    for name in DTYPE_NAMES:
        dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        old, new = rng.integers(0, 4, (2, 50)).astype(dtype)
        window = make(old)
        window.fence()
        worked = []
        for op, ufunc in ACCUMULATIONS.items():
            window.put(old, other)
            try:
                fetched = window.get_accumulate(new, other, op=op)
            except TypeError as error:
                assert f"op {op!r} does not suit" in str(error)
                continue
            worked.append(op)
            combined = ufunc(old, new).astype(dtype)
            assert_same(fetched, old)
            assert_same(window.fetch_and_op(new[1], other, 7, op), combined[7])
            combined[7] = ufunc(combined[7], new[1])
            assert_same(window.get(np.empty_like(old), other), combined)
        assert {"prod", "replace", "no_op"} <= set(worked)
        window.put(dtype.type(1), other, 3)
        swaps = [window.compare_and_swap(expected, 0, other, 3) for expected in (0, 1, 1)]
        assert swaps == [1, 1, 0] and {swap.dtype for swap in swaps} == {dtype}


@on_windows(2)
def test_records_and_text_can_be_put_replaced_and_swapped(comm, make):
    records = np.array([(index, b"abc") for index in range(5)], [("key", "i8"), ("name", "S3")])
    window = make(records)
    with window.lock(1 - comm.rank):
        assert_same(window.get_accumulate(records[::-1], 1 - comm.rank, op="replace"), records)
        assert window.compare_and_swap(records[4], records[2], 1 - comm.rank) == records[4]
        assert_same(window.get(np.empty_like(records), 1 - comm.rank), records[[2, 3, 2, 1, 0]])
        with pytest.raises(TypeError, match="has dtype"):
            window.put(np.zeros(1, "S11"), 1 - comm.rank)


@on_windows(1, KINDS[::2])
def test_an_integer_must_fit_exactly(comm, make):
    for dtype in "i1", "u1", "i4", "u4", "i8", "u8":
        window, limits = make(np.zeros(1, dtype)), np.iinfo(dtype)
        window.fence()
        window.put(limits.min, 0)
        for beyond in limits.min - 1, limits.max + 1, 2**64, -(2**64):
            with pytest.raises(ValueError, match="does not fit"):
                window.fetch_and_op(beyond, 0)
        assert window.compare_and_swap(limits.min, limits.max, 0) == limits.min
        assert window.array[0] == limits.max


@on_ranks(2)
def test_offsets_and_strides_beyond_32_bits(comm):
    other, x = 1 - comm.rank, np.arange(70_000).astype("u1")
    for make in comm.allocate_window, lambda *form: comm.window(np.zeros(*form)):
        with make((3, 2**31 * (comm.rank == 0) + 5), "u1") as window:
            window.fence()
            if other == 0:
                window.put(x, 0, 2**32 + 10)
                window.accumulate(x[1:4], 0, np.s_[::-1, 1])
                assert_same(window.get(np.empty_like(x), 0, np.s_[2, :70_000])[2:], x[2:])
            window.fence()
            assert other == 0 or window.array[:, 1].tolist() == [3, 2, 2]


@on_windows(3, KINDS)
def test_sizes_and_dtypes_may_differ_by_rank_or_be_zero(comm, make):
    contents = [np.arange(3, dtype="i1"), np.empty(0), np.arange(8.0).reshape(2, 4)]
    window, own = make(contents[comm.rank]), contents[comm.rank]
    assert (window.size, window.itemsize, window.nbytes) == (own.size, own.itemsize, own.nbytes)
    assert window.base == (window.array.ctypes.data if own.size else 0)
    assert window.group == comm.group and window.flavor in repr(window)
    with window.lock_all():
        for rank, theirs in enumerate(contents):
            assert_same(window.get(np.empty_like(theirs), rank), theirs)
        with pytest.raises(ValueError, match="outside rank 1's window of 0"):
            window.put(np.ones(1), 1)


@on_windows(2)
def test_requests_hold_their_buffers_and_keep_their_order(comm, make):
    window, other = make(np.zeros(200_000, int)), 1 - comm.rank
    x = np.arange(200_000)
    window.fence()
    requests = [
        window.iput(x + 1, other),
        window.iaccumulate(x + 0, other),
        window.iget(np.empty_like(x), other),
        window.iget_accumulate(x + 0, other, op="replace"),
        window.ifetch_and_op(5, other, 9),
        window.icompare_and_swap(14, -1, other, 9),
    ]
    put, accumulated, got, exchanged, fetched, swapped = ucomm.wait_all(requests[::-1])[::-1]
    assert (put, accumulated, fetched, swapped) == (None, None, 9, 14)
    assert_same(got, 2 * x + 1)
    assert_same(exchanged, got)
    window.iput(x[::-1].copy(), other)  # dropped
    window.fence()
    assert_same(window.array, x[::-1])


@on_windows(1)
def test_a_window_can_be_moved_within_itself(comm, make):
    model = np.arange(100_000).reshape(-1, 4)
    window = make(model)
    window.fence()
    window.put(window.array[:-1], 0, 4)
    model[1:] = model[:-1].copy()
    window.get(window.array[::-1, 0], 0, np.s_[:, 0])
    model[::-1, 0] = model[:, 0].copy()
    window.accumulate(window.array[:-1], 0, 4)
    model[1:] += model[:-1].copy()
    assert_same(window.array, model)


@on_ranks(2)
def test_a_window_over_a_strided_array_or_another_buffer(comm):
    whole, other = np.zeros((50_000, 3)), 1 - comm.rank
    with comm.window(whole[::-1, 1]) as column, comm.window(bytearray(4)) as text:
        with column.lock(other), text.lock(other):
            column.put(np.arange(50_000.0), other)
            column.accumulate(0.5, other, 1)
            text.put(b"ab", other, 1)
        comm.barrier()
        assert text.array == bytearray(b"\0ab\0")
    assert_same(whole[::-1, 1], np.r_[0, 1.5, 2:50_000])
    assert not whole[:, ::2].any()


@pytest.mark.slow
@on_windows(4)
def test_no_update_is_lost(comm, make):
    counter, locked = make(np.zeros(1, int)), make(np.zeros(1, int))
    with counter.lock_all():
        tickets = [counter.fetch_and_op(1, 0) for _ in range(10_000)]
    value = np.empty(1, int)
    for _ in range(10_000):
        with locked.lock(0):
            locked.put(locked.get(value, 0) + 1, 0)
    assert_same(np.sort(np.concatenate(comm.allgather(np.array(tickets)))), np.arange(40_000))
    assert comm.rank > 0 or (counter.array[0], locked.array[0]) == (40_000, 40_000)


@on_windows(3)
def test_items_wider_than_any_processors_atomics_are_atomic_among_ranks_and_threads(comm, make):
    window = make(np.zeros(3000, np.clongdouble))

    def add():
        for _ in range(50):
            old = window.get_accumulate(np.full(3000, 1 + 1j, np.clongdouble), 0)
            torn.append((old.real != old.imag).any())
            window.fetch_and_op(2 + 2j, 0, 1500)

    torn, threads = [], [threading.Thread(target=add) for _ in range(2)]
    window.fence()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    window.fence()
    assert torn == [False] * 100
    if comm.rank == 0:
        assert_same(window.array.real.astype(int), np.where(np.arange(3000) == 1500, 900, 300))


@on_windows(2)
def test_a_bad_access_raises_at_its_origin_and_writes_nothing(comm, make):
    window, other = make(np.zeros((2, 5), np.int32)), 1 - comm.rank
    x = np.ones(4, np.int32)
    for call in window.put, window.get, window.accumulate, window.iget_accumulate:
        with pytest.raises(ValueError, match=f"no epoch is open on rank {other}"):
            call(x, other)
    with window.lock(comm.rank), pytest.raises(ValueError, match="no epoch"):
        window.fetch_and_op(1, other)
    window.fence()
    for kind, text, call in [
        (ValueError, "4 items at offset 7 lie outside", lambda: window.put(x, other, 7)),
        (ValueError, "offset -1 lie outside", lambda: window.put(x, other, -1)),
        (ValueError, "lie outside", lambda: window.get(x, other, 2**62)),
        (ValueError, "beyond 64 bits", lambda: window.get(x, other, 2**64)),
        (ValueError, "1 items at offset 10", lambda: window.fetch_and_op(1, other, 10)),
        (ValueError, "offset 10", lambda: window.compare_and_swap(0, 1, other, 10)),
        (ValueError, r"selects \(3,\)", lambda: window.put(x, other, np.s_[0, 2:9])),
        (ValueError, "out of bounds", lambda: window.put(x, other, np.s_[2, :4])),
        (TypeError, "index", lambda: window.put(x, other, np.s_[0, [0, 1, 2, 3]])),
        (TypeError, "index", lambda: window.put(x, other, (True, slice(4)))),
        (TypeError, "offset", lambda: window.put(x, other, 1.0)),
        (ValueError, "ranks are 0 to 1", lambda: window.put(x, 2)),
        (TypeError, "float32, but rank .* has int32", lambda: window.put(x.view("f4"), other)),
        (TypeError, "not a list", lambda: window.put([1], other)),
        (ValueError, "read-only", lambda: window.get(bytes(4), other)),
        (ValueError, "op is 'mean'", lambda: window.accumulate(x, other, op="mean")),
        (TypeError, "op is <ufunc", lambda: window.accumulate(x, other, op=np.add)),
        (TypeError, "1.5 is no item", lambda: window.fetch_and_op(1.5, other)),
        (ValueError, "does not fit", lambda: window.fetch_and_op(2**31, other)),
        (ValueError, "does not fit", lambda: window.put(np.int64(2**31), other)),
        (ValueError, "takes one item", lambda: window.fetch_and_op(x, other)),
        (ValueError, "but out is", lambda: window.get_accumulate(x, other, out=x[:3])),
        (ValueError, "overlap", lambda: window.get_accumulate(x[:3], other, out=x[1:])),
    ]:
        with pytest.raises(kind, match=text):
            call()
    window.fence(last=True)
    with pytest.raises(ValueError, match="no epoch"):
        window.put(x, other)
    assert not window.array.any() and x.all()
    window.free()
    for call in (lambda: window.put(x, other), window.fence, lambda: window.array):
        with pytest.raises(ucomm.ClosedError, match="freed"):
            call()


@on_ranks(2)
def test_a_dynamic_window_reaches_only_what_is_attached(comm):
    other, small, large = 1 - comm.rank, np.zeros(4, int), np.zeros(100_000)
    with comm.dynamic_window() as window:
        assert (window.array, window.size, window.flavor) == (None, 0, "dynamic")
        at_small, at_large = comm.allgather((window.attach(small), window.attach(large)))[other]
        window.fence()
        window.put(np.arange(100_000.0), other, at_large)
        assert window.fetch_and_op(np.int64(5), other, at_small + 8) == 0
        for kind, text, call in [
            (ValueError, "not within", lambda: window.put(np.ones(100_000), other, at_large + 8)),
            (ValueError, "not within", lambda: window.get(np.ones(1), other, 0)),
            (TypeError, "another dtype", lambda: window.put(np.ones(1), other, at_small)),
            (TypeError, "NumPy scalar", lambda: window.fetch_and_op(1, other, at_small)),
            (ValueError, "overlaps", lambda: window.attach(large[5:7])),
            (ValueError, "contiguous", lambda: window.attach(np.ones(4)[::2])),
            (ValueError, "not an array that was attached", lambda: window.detach(np.ones(1))),
        ]:
            with pytest.raises(kind, match=text):
                call()
        window.fence()
        window.detach(small)
        window.fence()
        with pytest.raises(ValueError, match="not within"):
            window.put(np.ones(1, int), other, at_small)
    assert_same(large, np.arange(100_000.0))
    assert small.tolist() == [0, 5, 0, 0]


@on_ranks(2, ["shm"])
def test_a_long_atomic_access_that_times_out_has_done_nothing(comm):
    """The ranks compete for the target's guard, which each takes once for every 16 KiB."""
    ones = np.ones(1 << 17, int)
    with comm.allocate_window(len(ones), int) as window:
        window.fence()
        done = 0
        while done < 300:
            with contextlib.suppress(ucomm.TimeoutError):
                window.accumulate(ones, 0, timeout=0)
                done += 1
        window.fence()
        assert (window.get(np.empty_like(ones), 0) == 600).all()


@on_ranks(2)
def test_a_dynamic_window_tells_many_adjacent_arrays_apart(comm):
    other, rows = 1 - comm.rank, np.zeros((300, 2), int)
    order = np.random.default_rng(0).permutation(len(rows))
    with comm.dynamic_window() as window:
        addresses = {row: window.attach(rows[row]) for row in order}
        for row in order[::3]:
            window.detach(rows[row])
        for overlapping in rows, rows[order[1]], rows[order[1], 1:], rows[order[1], 1:1]:
            with pytest.raises(ValueError, match="overlaps"):
                window.attach(overlapping)
        addresses = comm.allgather(addresses)[other]
        window.fence()
        for place, row in enumerate(order):
            if place % 3:
                window.put(np.full(2, row), other, addresses[row])
            with pytest.raises(ValueError, match="not within"):
                window.put(np.ones(2, int), other, addresses[row] + (8 if place % 3 else 0))
        window.fence()
    expected = np.arange(len(rows))
    expected[order[::3]] = 0
    assert rows.T.tolist() == [expected.tolist()] * 2
