"""Subclasses of arrays keep their meaning, or are refused."""

import numpy as np
import pytest
from support.ranks import assert_same, on_ranks, passed_on

import ucomm

SECONDS = {"s": 1, "min": 60}


class Duration(np.ndarray):
    """It has a unit that only its arithmetic knows of."""

    def __new__(cls, values, unit):
        self = np.array(values, float).view(cls)
        self.unit = unit
        return self

    def __array_finalize__(self, model):
        self.unit = getattr(model, "unit", None)

    def __array_ufunc__(self, ufunc, method, *inputs):
        operands = [seconds(x) if isinstance(x, Duration) else x for x in inputs]
        return type(self)(getattr(ufunc, method)(*operands), "s")


class Converting(Duration):
    def __setitem__(self, index, value):
        np.asarray(self)[index] = seconds(value) / SECONDS[self.unit]


class Tagged(np.ndarray):
    pass


def seconds(x):
    return np.asarray(x) * SECONDS[x.unit]


def own(comm, kind=Duration):
    """60 and 120 seconds on rank 0, and 1 and 2 on rank 1."""
    return kind([1, 2], "s" if comm.rank else "min")


@on_ranks(2, ["shm"])
def test_they_are_reduced_by_their_own_arithmetic(comm):
    x = own(comm)
    for op, expected in ("sum", [61, 122]), ("max", [60, 120]), ("mean", [30.5, 61]):
        assert seconds(comm.allreduce(x, op)).tolist() == expected
        result = comm.iallreduce({"time": x, "count": np.ones(1)}, op).wait()
        assert seconds(result["time"]).tolist() == expected
    assert seconds(comm.scan(x)).tolist() == [[60, 120], [61, 122]][comm.rank]
    assert passed_on(comm, x).unit == ("min" if comm.rank else "s")


@on_ranks(2, ["shm"])
def test_a_unit_in_a_slot_is_kept(comm):
    class Slotted(np.ndarray):
        __slots__ = ("unit",)
        __array_finalize__ = Duration.__array_finalize__

        def __add__(self, other):
            return Duration(seconds(self) + seconds(other), "s")

    x = own(comm).view(Slotted)
    assert passed_on(comm, x).unit == ("min" if comm.rank else "s")
    assert seconds(comm.allreduce(x)).tolist() == [61, 122]


@on_ranks(2, ["shm"])
def test_a_subclass_of_a_numpy_scalar_keeps_its_class_and_arithmetic(comm):
    for base in np.float64, np.float16, np.int32:

        class Span(base):
            def __add__(self, other):
                return sum(float(x) * SECONDS[x.unit] for x in (self, other))

        x = Span(1)
        x.unit = "s" if comm.rank else "min"
        arrived = passed_on(comm, x)
        assert type(arrived).__name__ == "Span" and arrived.dtype == base
        assert arrived.unit == ("min" if comm.rank else "s")
        assert comm.allreduce(x) == 61
        assert comm.allreduce([x], "mean") == [30.5]

    class Count(np.int8):
        pass

    assert comm.allreduce(Count(100), "mean") == 100


@on_ranks(2, ["shm"])
def test_their_rows_are_scattered_with_their_unit(comm):
    x = own(comm)
    assert seconds(comm.scatter(x)).tolist() == [60 + 60 * comm.rank]
    room = Converting([0] * (2 * comm.rank), "s")
    assert seconds(comm.scatterv(x, [0, 2], out=room)).tolist() == [60, 120] * comm.rank
    assert np.asarray(ucomm.BufferRegion(x)).tolist() == [1, 2]


@on_ranks(2, ["shm"])
def test_an_out_that_converts_is_filled_by_its_own_assignment(comm):
    x = own(comm, Converting)
    assert comm.bcast(x, out=x) is x and seconds(x).tolist() == [60, 120]
    x = own(comm, Converting)
    assert comm.allreduce(x, out=x) is x and np.allclose(seconds(x), [61, 122])
    tree = {"time": (x := own(comm, Converting))}
    assert comm.allreduce(tree, out=tree)["time"] is x and np.allclose(seconds(x), [61, 122])
    room = Converting([0, 0, 9], "s")
    assert len(passed_on(comm, Converting([1, 2], "min"), out=room)) == 2
    assert seconds(room).tolist() == [60, 120, 9]
    with pytest.raises(ucomm.MismatchError, match="shape"):
        comm.bcast(Converting([1], "s"), out=room)


@on_ranks(2, ["shm"])
def test_calls_that_would_lose_the_unit_refuse_it(comm):
    x, plain = own(comm), np.zeros(2)
    for call in (
        lambda: comm.allreduce(x, out=x),
        lambda: comm.allreduce([x], out=[x]),
        lambda: comm.allreduce(plain, out=x),
        lambda: comm.bcast(x, out=x),
        lambda: comm.recv(out={"time": x}),
        lambda: comm.allgather(plain[:1], out=x),
        lambda: comm.allgatherv(x),
        lambda: comm.alltoall(x),
        lambda: comm.reduce_scatter(x),
        lambda: comm.allgatherv(x, out=np.zeros(4)),
        lambda: comm.allgather(x, out=np.zeros(4)),
    ):
        with pytest.raises(TypeError, match="Duration"):
            call()


@on_ranks(2, ["shm"])
def test_a_unit_is_not_dropped_into_a_plain_out(comm):
    with pytest.raises(ucomm.MismatchError, match="Duration") as caught:
        passed_on(comm, Duration([1], "min"), out=np.zeros(1))
    assert caught.value.payload.unit == "min"


@on_ranks(2, ["shm"])
def test_a_window_exposes_their_memory_but_takes_only_plain_operands(comm):
    x = own(comm)
    with comm.window(x) as window:
        window.fence()
        assert window.array is x and window.get(np.zeros(2), 0).tolist() == [1, 2]
        with pytest.raises(TypeError, match="Duration"):
            window.put(x, 0)


@on_ranks(2, ["shm"])
def test_other_subclasses_are_plain_data(comm):
    for kind in Tagged, np.matrix, np.recarray, np.memmap:
        x = np.full((2, 2), 3.0).view(kind)
        assert_same(comm.allreduce(x, "prod"), np.full((2, 2), 9.0))
        assert comm.alltoall(x, out=x) is x


def test_a_region_views_the_bare_memory_of_a_subclass():
    x = np.arange(3.0)
    region = ucomm.BufferRegion(x.view(Duration))
    assert region.ptr == x.ctypes.data
    assert_same(np.asarray(region), x)
