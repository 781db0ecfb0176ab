"""Receiving into ``out``."""

import array
import collections
import ctypes
import itertools
import mmap
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support.ranks import FRAGMENTED, LARGE, TINY, assert_same, noise, on_ranks, passed_on

import ucomm
from ucomm.core.buffers import interleaving

GUARD = -77


def layouts(shape, dtype):
    """Pairs of a view with this shape, and the guard values that it lies among."""
    rows, columns = shape
    for size, cut in [
        ((rows + 2, columns), lambda room: room[1:-1]),
        ((columns + 2, rows), lambda room: room[1:-1].T),
        ((rows + 2, 2 * columns + 1), lambda room: room[-2:0:-1, 1::2]),
        ((columns, 3, rows), lambda room: room[::-1, 1].T),
    ]:
        for order in "=", "S":
            room = np.full(size, GUARD, np.dtype(dtype).newbyteorder(order))
            yield cut(room), room


@on_ranks(2)
def test_values_are_matched_by_index_between_any_two_layouts(comm):
    for shape in (2, 3), (101, 103), (301, 303):
        values = np.arange(np.prod(shape)).reshape(shape)
        for (x, _), (out, room) in itertools.product(layouts(shape, "i4"), layouts(shape, "i4")):
            x[...] = values
            assert passed_on(comm, x, out=out) is out
            assert (out == values).all()
            out[...] = GUARD
            assert (room == GUARD).all()


@on_ranks(2)
def test_a_longer_out_gives_its_filled_prefix(comm):
    for rows in 0, 2, 3000, 30_000:
        x = np.arange(3 * rows, dtype="i4").reshape(rows, 3)
        for out, room in layouts((rows + 2, 3), "i4"):
            result = passed_on(comm, x, out=out)
            assert result.shape == x.shape and (result == x).all()
            result[...] = GUARD
            assert (room == GUARD).all()
    assert passed_on(comm, np.ones((2, 0)), out=np.ones((4, 0))).shape == (2, 0)


@on_ranks(2, ["shm"])
def test_a_flat_out_takes_any_shape(comm):
    for shape in (), (2, 3), (1, 2, 1, 1, 1, 1, 3):
        x, out = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape), np.zeros(8, int)
        assert_same(passed_on(comm, x, out=out), x.ravel())
        assert out.tolist() == [*x.flat, *[0] * (8 - x.size)]


@on_ranks(2, ["shm"])
def test_out_takes_scalars_and_arrays_of_any_dtype_or_dimension(comm):
    numbers = np.arange(1, 25)
    for x in (
        np.array(2.5),
        numbers.reshape(2, 1, 3, 1, 2, 1, 2),
        *(numbers.astype(dtype) for dtype in ("U4", "M8[s]", "i1,f8", ">i2,>f4")),
    ):
        out = np.zeros_like(x)
        assert passed_on(comm, x, out=out) is out
        assert_same(out, x)
    assert passed_on(comm, np.float32(1.5), out=np.zeros((), "f4")) == 1.5


@on_ranks(2, ["shm"])
def test_a_view_of_some_fields_leaves_the_other_fields_alone(comm):
    x, records = np.arange(1, 5).astype("i4,i4,i4"), np.full(4, GUARD).astype("i4,i4,i4")
    passed_on(comm, x[["f0", "f2"]], out=records[["f0", "f2"]])
    assert records.tolist() == [(value, GUARD, value) for value in range(1, 5)]


@on_ranks(2)
def test_any_writable_exporter_can_be_out(comm):
    numbers = np.arange(1, 5, dtype="i4")
    for out in array.array("i", [0] * 4), (ctypes.c_int32 * 4)(), np.zeros(8, "i4")[::2].data:
        assert passed_on(comm, numbers, out=out) is out
        assert list(out) == [1, 2, 3, 4]
        assert passed_on(comm, numbers[2:], out=out).tolist() == [3, 4]
    with mmap.mmap(-1, 4) as mapped:
        for out in bytearray(4), mapped:
            assert passed_on(comm, b"abcd", out=out) is out
            assert bytes(passed_on(comm, b"xy", out=out)) == b"xy"
            assert out[:] == b"xycd"


@on_ranks(2)
def test_a_message_that_does_not_fit_is_named_and_kept(comm):
    other = 1 - comm.rank
    for count, posted_first in itertools.product((TINY, FRAGMENTED // 8, LARGE // 8), (0, 1)):
        x = np.arange(count).reshape(-1, 2)
        for kind, shape, dtype, names in [
            (ValueError, (count - 1,), "i8", f"{8 * count} bytes.*{8 * count - 8} bytes"),
            (ValueError, (count // 2 - 1, 2), "i8", f"{8 * count} bytes.*{8 * count - 16} bytes"),
            (ValueError, (2, count // 2), "i8", rf"\({count // 2}, 2\).*\(2, {count // 2}\)"),
            (TypeError, x.shape, "f8", "int64.*float64"),
            (TypeError, (8 * count,), "i1", "int64.*int8"),
            (TypeError, x.shape, "m8[s]", r"int64.*timedelta64\[s\]"),
        ]:
            room = np.full(np.prod(shape) + 2, GUARD, dtype)
            out = room[1:-1].reshape(shape)
            request = comm.irecv(other, out=out) if posted_first else None
            comm.barrier()
            send = comm.isend(x, other)
            if not posted_first:
                comm.probe(other)
                request = comm.irecv(other, out=out)
            with pytest.raises(kind, match=f"from rank {other}.*{names}") as caught:
                request.wait()
            assert isinstance(caught.value, ucomm.MismatchError)
            assert_same(comm.recv(other), x)
            assert (room.astype(int) == GUARD).all()
            send.wait()


@on_ranks(2, ["shm"])
def test_a_refused_message_passes_to_the_next_posted_receive(comm):
    small, roomy = comm.irecv(out=np.zeros(2, int)), comm.irecv(out=np.zeros(3, int))
    comm.barrier()
    comm.send(np.arange(3), 1 - comm.rank)
    assert_same(roomy.wait(), np.arange(3))
    with pytest.raises(ucomm.MismatchError):
        small.wait()


@on_ranks(2, ["shm"])
def test_an_object_that_does_not_fit_is_kept_in_the_error(comm):
    for x, out, names in [
        ("text", np.zeros(4), "str, but out is an array"),
        (np.array(["ab"]), np.zeros(1, "U3"), "U2, but out has <U3"),
        (np.array(["a", "b"]), np.zeros(1, "U1"), r"\(2,\), but out has \(1,\)"),
        ([np.ones(3)], [np.zeros(2)], r"\(3,\), but out\[0\] has \(2,\)"),
        ([np.ones(3)], [np.zeros(3, "f4")], r"float64, but out\[0\] has float32"),
        ([1, 2], [0], "2 items, but out has 1"),
        ({"a": 1}, {"b": 0}, r"keys \['a'\], but out has \['b'\]"),
        (np.ones(2), [np.zeros(2)], "ndarray, but out is a list"),
    ]:
        untouched = repr(out)
        with pytest.raises(ucomm.MismatchError, match=names) as caught:
            passed_on(comm, x, out=out)
        assert (repr(caught.value.payload), repr(out)) == (repr(x), untouched)


@on_ranks(2)
def test_a_container_is_filled_leaf_by_leaf(comm):
    pair = collections.namedtuple("Pair", "array number")
    weights, column = np.zeros(LARGE, np.uint8), np.zeros((3, 2))
    out = {"pair": pair(column[:, 1], 0), "layers": [weights, None]}
    x = {"layers": (noise(LARGE), "note"), "pair": [np.arange(1.0, 4), 7]}
    assert passed_on(comm, x, out=out) is out
    assert out["layers"][0] is weights and (out["layers"][1], out["pair"].number) == ("note", 7)
    assert_same(weights, noise(LARGE))
    assert column.tolist() == [[0, 1], [0, 2], [0, 3]]


@on_ranks(2, ["shm"])
def test_an_unusable_out_is_refused_before_a_message_is_taken(comm):
    endless = []
    endless.append(endless)
    comm.send(np.arange(4.0), comm.rank)
    for kind, text, out in [
        (ValueError, "read-only bytes", bytes(32)),
        (ValueError, "read-only ndarray", np.frombuffer(bytes(32))),
        (ValueError, "read-only memoryview", np.zeros(4).data.toreadonly()),
        (ValueError, r"out\['a'\]\[1\] is a read-only", {"a": [np.zeros(4), bytes(4)]}),
        (ValueError, "share memory", as_strided(np.zeros(1), (4,), (0,))),
        (ValueError, "share memory", as_strided(np.zeros(1, ">f8"), (4,), (0,))),
        (ValueError, "share memory", as_strided(np.zeros(4), (4,), (4,))),
        (ValueError, "share memory", sliding_window_view(np.zeros(3), 2, writeable=True)),
        (ValueError, "contains itself", endless),
        (TypeError, "dtype object", np.zeros(4, object)),
        (TypeError, "a float64", np.float64(0)),
        (TypeError, "a MaskedArray", np.ma.zeros(4)),
        (TypeError, "a str", "text"),
    ]:
        with pytest.raises(kind, match=text):
            comm.recv(out=out)
    assert_same(comm.recv(), np.arange(4.0))


@on_ranks(2, ["shm"])
def test_interleaved_axes_that_share_no_element_can_be_out(comm):
    room = np.zeros(8, int)
    passed_on(comm, np.arange(1, 7).reshape(2, 3), out=as_strided(room, (2, 3), (24, 16)))
    assert room.tolist() == [1, 0, 2, 4, 3, 5, 0, 6]


INTERLEAVED = {
    "columns": lambda: list(np.ones((8, 400)).T),
    "reversed columns": lambda: list(np.ones((8, 400))[::-1].T),
    "planes": lambda: list(np.ones((3, 5, 400)).transpose(2, 0, 1)),
    "tiles": lambda: [
        tile for band in np.vsplit(np.ones((8, 600)), 2) for tile in np.hsplit(band, 200)
    ],
}


@on_ranks(1)
def test_interleaved_views_are_not_compared_in_pairs(comm):
    for make in INTERLEAVED.values():
        views = make()
        with mock.patch.object(np, "shares_memory", wraps=np.shares_memory) as compare:
            comm.allreduce(views, out=views)
        assert compare.call_count <= len(views)
        views.append(views[77][1:])
        with pytest.raises(ValueError, match=r"out\[\d+\] and out\[\d+\] overlap in memory"):
            comm.allreduce(views, out=views)


def test_views_that_share_a_byte_are_in_one_group():
    random = np.random.default_rng(0)
    memory = np.zeros(4096, np.uint8)
    for _ in range(300):
        strides = random.choice([2, 6, 24, 48, 50, 96, 240], 3)
        arrays = {}
        for index in range(8):
            start, shape = int(random.integers(1500)), random.integers(1, 4, 3)
            array = np.ndarray(shape, np.uint16, memory, start, strides)
            arrays[index] = start, array[::-1] if index % 2 else array
        groups = list(interleaving.groups(arrays))
        for one, other in itertools.combinations(arrays, 2):
            if np.shares_memory(arrays[one][1], arrays[other][1]):
                assert any(one in group and other in group for group in groups)
