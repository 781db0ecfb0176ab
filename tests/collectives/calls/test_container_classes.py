"""Named tuples match by name, and containers with operators of their own are reduced by those."""

import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from support.jobs import clean_environment
from support.ranks import PATIENCE, on_ranks, passed_on

import ucomm

Forward = namedtuple("Forward", "a b")
Backward = namedtuple("Backward", "b a")
Other = namedtuple("Other", "a c")


class Length(namedtuple("Length", "value scale")):
    def __add__(self, other):
        return Length(self.value + other.value * other.scale / self.scale, self.scale)

    def __truediv__(self, count):
        return Length(self.value / count, self.scale)

    def __lt__(self, other):
        return self.value * self.scale < other.value * other.scale


class Lengths(list):
    def __init__(self, items, scale):
        super().__init__(items)
        self.scale = scale

    def __add__(self, other):
        pairs = zip(self, other, strict=True)
        return Lengths([a + b * other.scale / self.scale for a, b in pairs], self.scale)


class Sparse(dict):
    def __add__(self, other):
        return Sparse({key: self.get(key, 0) + other.get(key, 0) for key in {*self, *other}})


class Clock(tuple):
    def __new__(cls, *hours):
        return super().__new__(cls, hours)

    def __add__(self, other):
        return Clock(*[(a + b) % 12 for a, b in zip(self, other, strict=True)])


class Settings(dict):
    def __or__(self, other):
        return Settings({**self, **other})


@on_ranks(2)
def test_a_container_with_arithmetic_is_reduced_by_it(comm):
    for values, op, expected in [
        ([Length(1, 1000), Length(500, 1)], "sum", Length(1.5, 1000)),
        ([Length(1, 1000), Length(500, 1)], "mean", Length(0.75, 1000)),
        ([Length(1, 1000), Length(500, 1)], "max", Length(1, 1000)),
        ([Length(1, 1000), Length(500, 1)], "min", Length(500, 1)),
        ([Lengths([1], 1000), Lengths([500], 1)], "sum", Lengths([1.5], 1000)),
        ([Sparse(a=1), Sparse(a=2, b=5)], "sum", Sparse(a=3, b=5)),
        ([Clock(7, 1), Clock(8, 2)], "sum", Clock(3, 3)),
        ([Settings(a=1), Settings(b=2)], "bor", Settings(a=1, b=2)),
    ]:
        x = values[comm.rank]
        for result in comm.allreduce(x, op), comm.allreduce({"in": [x]}, op)["in"][0]:
            assert (type(result), result) == (type(expected), expected)
        assert comm.scan(x, op) == expected or comm.rank == 0


@on_ranks(2, ["shm"])
def test_an_operator_that_such_a_container_only_inherits_is_refused(comm):
    for x, op in (Length(1, 1), "prod"), (Clock(1, 2), "max"), (Sparse(a=1), "bor"):
        for tree in x, [x]:
            with pytest.raises(TypeError, match="arithmetic of its own but no __"):
                comm.dup().allreduce(tree, op)


@on_ranks(2, ["shm"])
def test_such_a_container_is_filled_with_its_unit(comm):
    for wrap in (lambda x: x), (lambda x: {"in": x}):
        array = np.full(2, [1.0, 500.0][comm.rank])
        x = wrap(Length(array, [1000, 1][comm.rank]))
        result = comm.allreduce(x, out=x)
        result = result["in"] if type(result) is dict else result
        assert result.value is array and (array.tolist(), result.scale) == ([1.5, 1.5], 1000)

        out = Lengths([0], 7)
        comm.allreduce(wrap([Lengths([1], 1000), Lengths([500], 1)][comm.rank]), out=wrap(out))
        assert (out, out.scale) == ([1.5], 1000)
    result = passed_on(comm, Clock(1, 2), out=Clock(0, 0))
    assert (type(result), result) == (Clock, (1, 2))
    with pytest.raises(ucomm.MismatchError, match="is a Length, but out is a Clock"):
        passed_on(comm, Length(1, 2), out=Clock(0, 0))


@on_ranks(2, ["shm"])
def test_other_subclasses_are_reduced_leaf_by_leaf(comm):
    for kind in Counter, OrderedDict, Settings, lambda items: defaultdict(int, items):
        x = kind({"a": comm.rank - 2, "b": 0})
        for op, expected in ("sum", -3), ("max", -1):
            result = comm.allreduce(x, op)
            assert (type(result), dict(result)) == (type(x), {"a": expected, "b": 0})


@on_ranks(2)
def test_named_tuples_are_reduced_by_name(comm):
    kind, opposite = [(Forward, Backward), (Backward, Forward)][comm.rank]
    assert comm.allreduce(kind(a=1, b=100)) == kind(a=2, b=200)
    for key in "text", range(3):  # the ranks must compare the second kind of key first
        x = {key: kind(a=np.ones(2), b=100)}
        out = {key: opposite(a=np.zeros(2), b=0)}
        for result in comm.allreduce(x), comm.allreduce(x, out=out):
            assert (result[key].a.tolist(), result[key].b) == ([2, 2], 200)
        assert type(out[key]) is opposite
    with pytest.raises(ucomm.MismatchError, match="containers differ"):
        comm.dup().allreduce([Forward, Other][comm.rank](1, 2))
    with pytest.raises(ValueError, match="same keys"):
        comm.dup().allreduce(Forward(1, 2), out=Other(0, 0))


@on_ranks(2, ["shm"])
def test_a_named_out_and_a_plain_sequence_match_by_position(comm):
    assert comm.allreduce(Backward(1, 100), out=[0, 0]) == [2, 200]
    assert comm.allreduce([1, 100], out=Backward(0, 0)) == Backward(2, 200)
    assert passed_on(comm, Backward(1, 100), out=[0, 0]) == [1, 100]


@on_ranks(2, ["shm"])
def test_a_named_out_is_filled_by_name(comm):
    x = Forward(a=np.ones(2), b=100)
    for move in [
        lambda out: passed_on(comm, x, out=out),
        lambda out: passed_on(comm, {"in": x}, out={"in": out})["in"],
        lambda out: comm.bcast(x, out=out),
        lambda out: comm.scatter([x, x], out=out),
        lambda out: comm.allgather(x, out=[out, None])[0],
        lambda out: comm.alltoall([x, x], out=[out, None])[0],
        lambda out: comm.allreduce(x, lambda first, _: first, out=out),
    ]:
        array = np.zeros(2)
        result = move(Backward(a=array, b=0))
        assert type(result) is Backward and result.a is array
        assert (array.tolist(), result.b) == ([1, 1], 100)
    with pytest.raises(ucomm.MismatchError, match=r"fields \['a', 'b'\], but out has \['a', 'c'\]"):
        passed_on(comm, x, out=Other(np.zeros(2), 0))


SCRIPT = """
from collections import namedtuple
import pytest, ucomm

comm = ucomm.world()
P = namedtuple("P", ["a b", "b a"][comm.rank])
Q = namedtuple("Q", ["a b", "a c"][comm.rank])
peer = 1 - comm.rank
for out in None, P(0, 0):
    result = comm.sendrecv(P(a=1, b=100), dest=peer, source=peer, out=out)
    assert (type(result), result.a, result.b) == (P, 1, 100)
with pytest.raises(ucomm.MismatchError, match="arrived with fields"):
    comm.sendrecv(Q(1, 2), dest=peer, source=peer, out=Q(0, 0))
"""


def test_a_class_whose_fields_differ_between_ranks_arrives_by_name(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command = [sys.executable, "-m", "ucomm.run", "-n", "2", script]
    subprocess.run(command, env=clean_environment(), timeout=2 * PATIENCE, check=True)


@on_ranks(2)
def test_arrays_of_out_may_not_overlap_inside_leaves_with_their_own_arithmetic(comm):
    class Vector(dict):
        def __add__(self, other):
            return Vector({key: self[key] + other[key] for key in self})

    class Assigning(np.ndarray):
        def __add__(self, other):
            return (np.asarray(self) + np.asarray(other)).view(Assigning)

        def __setitem__(self, key, value):
            np.asarray(self)[key] = value

    x, y, z = np.ones(2), np.full(2, 5.0), np.zeros(2)
    for given, out in [
        ([x.view(Assigning), y], [z.view(Assigning), z]),
        ([Vector(a=x), y], [Vector(a=z), z]),
        (Vector(a=x, b=y), Vector(a=z, b=z)),
    ]:
        with pytest.raises(ValueError, match=r"out\[.* and out\[.* overlap in memory"):
            comm.allreduce(given, out=out)
    assert not z.any()
    comm.allreduce([Vector(a=x), y], out=[Vector(a=x), z])
    assert (x.tolist(), z.tolist()) == ([2, 2], [10, 10])
