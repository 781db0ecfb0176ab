"""Reductions of numbers, objects and containers, and reductions by a function."""

import math
from collections import OrderedDict, namedtuple
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.reference import (
    REDUCTIONS,
    answer,
    assert_same,
    call,
    contributions,
    each_algorithm,
    on_jobs,
    sample,
    samples,
)

import ucomm

WHOLE = [kind for kind in REDUCTIONS if kind != "reduce_scatter"]
Pair = namedtuple("Pair", "first second")

three_ranks = on_jobs((3, "shm"), (3, "tcp"))
places = on_jobs((1, "shm"), (2, "shm"), (3, "shm"), (3, "tcp"), (4, "shm", "abaa"))

# The op, the values of three ranks, and the result.
NUMBERS = [
    ("sum", [2**63, 2**63, 2**100], 2**64 + 2**100),
    ("prod", [2**40, -(2**40), 3], -3 * 2**80),
    ("sum", [1, 2.5, 3], 6.5),
    ("sum", [1j, 2, 0.5], 2.5 + 1j),
    ("sum", [True, True, False], 2),
    ("sum", [1e16, 1.0, -1e16], 0.0),
    ("mean", [1, 2, 6], 3.0),
    ("min", [3, -1.5, 2], -1.5),
    ("max", [3, 2**70, 2.0], 2**70),
    ("land", [2, 1, 0.5], True),
    ("lor", [0, 0, 0.0], False),
    ("lxor", [2, 1, 4], True),
    ("band", [7, -2, 2**80 + 3], 2),
    ("bor", [1, 2, 2**80], 2**80 + 3),
    ("bxor", [1, 3, 7], 5),
    ("sum", [None] * 3, None),
]
NUMPY_SCALARS = [
    ("sum", [np.float32(1), np.float32(2), np.float32(4)], np.float32(7)),
    ("max", [np.int16(1), np.int16(9), np.int16(4)], np.int16(9)),
    ("sum", [np.True_, np.True_, np.False_], 2),
    ("sum", [True, np.True_, np.True_], 3),
    ("mean", [np.int8(100)] * 3, 100.0),
    ("sum", [np.float16(2048), np.float16(1), np.float16(1)], np.float16(2050)),
    ("mean", [np.float16(60_000)] * 3, np.float16(60_000)),
    ("sum", [ml_dtypes.bfloat16(value) for value in (256, 1, 1)], ml_dtypes.bfloat16(258)),
]
OBJECTS = [
    ("sum", ["a", "b", "c"], "abc"),
    ("mean", [Fraction(1, 2), Fraction(1, 3), Fraction(1, 6)], Fraction(1, 3)),
    ("bor", [{1}, {2}, {1, 3}], {1, 2, 3}),
    ("min", ["pear", "apple", "fig"], "apple"),
    ("sum", [np.array([2**70, 1], object)] * 3, np.array([3 * 2**70, 3], object)),
    ("land", [np.array([2, rank], object) for rank in range(3)], np.array([True, False])),
]


def tabled(comm, table):
    for op, values, expected in table:
        assert_same(comm.allreduce(values[comm.rank], op), expected)
        assert_same(comm.iallreduce({"leaf": values[comm.rank]}, op).wait(), {"leaf": expected})


@pytest.mark.lengthy
@three_ranks
@pytest.mark.parametrize("table", [NUMBERS, NUMPY_SCALARS, OBJECTS], ids=["python", "numpy", "any"])
def test_numbers_and_objects_follow_python(job, place, table):
    job(*place).run(tabled, table)


def numbers_of_five_ranks(comm):
    for op, values, expected, is_gathered in [
        ("sum", [1, 2, 3, 4, -5], 5, False),
        ("sum", [1e16, 1.0, 1.0, -1e16, 0.5], 0.5, False),
        ("sum", [1, 2, 0.0, 4, 5], 12.0, False),
        ("sum", [2**53 // 5] * 5, 2**53 - 2, False),
        ("mean", [1, 2, 3, 4, 7], 3.4, False),
        ("min", [3, 0, -7, 4, 5], -7, False),
        ("max", [-3.0, -1.5, -2.0, -4.0, -5.0], -1.5, False),
        ("min", [1.0, 2.0, math.nan, 0.0, 5.0], math.nan, False),
        ("sum", [2**53, 1, 0, 0, 0], 2**53 + 1, True),
        ("sum", [2**63 - 1, 2**63, -(2**63), 1, 1], 2**63 + 1, True),
        ("sum", [1, 2, 3, 4, Fraction(1, 2)], Fraction(21, 2), True),
        ("min", [2.0, 1, 1.0, 3, 4], 1, True),
        ("min", [True, 2, 3, 4, 5], True, True),
        ("max", [-1.0, -0.0, 0.0, -2.0, -3.0], -0.0, True),
        ("max", list("abcba"), "c", True),
    ]:
        before = gathers(comm)
        assert repr(comm.allreduce(values[comm.rank], op)) == repr(expected)
        assert repr(comm.iallreduce(values[comm.rank], op).wait()) == repr(expected)
        assert gathers(comm) - before == 2 * is_gathered
    with pytest.raises(ucomm.MismatchError):
        comm.dup().allreduce(1.0, "mean" if comm.rank else "sum")
    with pytest.raises(ucomm.MismatchError):
        comm.allreduce(1.0 if comm.rank else np.ones(4))


def gathers(comm):
    return sum(count for name, count in comm.counters().items() if name.startswith("allgather."))


@pytest.mark.lengthy
@on_jobs((5, "shm"), (5, "tcp"))
def test_many_ranks_gather_numbers_only_where_a_kernel_would_differ_from_python(job, place):
    job(*place).run(numbers_of_five_ranks)


def nan_wins(comm):
    for holder in range(comm.size):
        for op in "min", "max":
            assert math.isnan(comm.allreduce(math.nan if comm.rank == holder else 1.0, op))


def test_min_and_max_of_numbers_propagate_nan_from_any_rank(job):
    job(3).run(nan_wins)


def numbers_in_each_call(comm):
    for kind in WHOLE:
        parts = contributions(kind, range(1, comm.size + 1), comm.rank)
        mean = sum(parts) / len(parts) if parts else None
        assert_same(call(comm, kind, comm.rank + 1, "mean"), mean)
        assert_same(call(comm, f"i{kind}", comm.rank + 1).wait(), sum(parts) or None)


@places
def test_numbers_reach_the_ranks_that_each_call_names(job, place):
    job(*place).run(numbers_in_each_call)


def masked(comm):
    result = comm.allreduce(np.ma.array([1.0, 2.0], mask=[False, comm.rank == 1]))
    assert result.tolist() == [3.0, None]


def test_a_masked_array_keeps_its_mask(job):
    job(3).run(masked)


def in_rank_order(comm):
    matrices = samples(comm.size, (90, 90), np.int64)
    for family in "allgather", "gather":
        for _ in each_algorithm(comm, family):
            for kind in ["reduce"] if family == "gather" else ["allreduce", "scan", "exscan"]:
                nested = None
                for rank in contributions(kind, range(comm.size), comm.rank):
                    nested = [rank] if nested is None else [nested, [rank]]
                assert call(comm, kind, [comm.rank], lambda a, b: [a, b]) == nested
    product = matrices[0]
    for matrix in matrices[1:]:
        product = product @ matrix
    x = matrices[comm.rank].copy()
    rows = np.array_split(product, comm.size)[comm.rank]
    assert_same(comm.reduce_scatter(x, np.matmul), rows)
    own = np.array_split(x, comm.size)[comm.rank]
    assert comm.ireduce_scatter(x, np.matmul, out=own).wait() is own
    assert_same(own, rows)
    x = matrices[comm.rank].copy()
    assert comm.allreduce(x, np.matmul, out=x) is x
    assert_same(x, product)


@places
def test_a_function_gets_whole_payloads_in_rank_order(job, place):
    job(*place).run(in_rank_order)


def mutating_function(comm):
    def add_into_first(first, second):
        first["total"] += second["total"]
        return first

    x = {"total": np.ones(50_000)}
    assert_same(comm.allreduce(x, add_into_first), {"total": np.full(50_000, float(comm.size))})
    assert_same(x, {"total": np.ones(50_000)})


@three_ranks
def test_a_function_may_change_its_arguments_without_touching_x(job, place):
    job(*place).run(mutating_function)


def model(leaf, backwards=False):
    """A nested container, whose leaves come from ``leaf(shape, dtype)``."""
    items = [
        ("weights", [leaf((300, 70), "i8"), leaf((), "i8"), leaf((0, 2), "i8"), leaf((9,), "i8")]),
        ("halves", (leaf((33,), "f2"), leaf((5, 5), ml_dtypes.bfloat16))),
        (7, OrderedDict(b=leaf((3,), "u1"), a=Pair(leaf((70_001,), "u1"), None))),
        (("empty", 1), [[], {}, (), leaf((0,), "i2")]),
    ]
    return dict(reversed(items) if backwards else items)


def containers(comm):
    backwards = comm.rank % 2 == 1

    def own_model(arrange=np.asarray):
        return model(lambda shape, dtype: arrange(sample(comm.rank, shape, dtype)), backwards)

    for kind in WHOLE:
        expected = None
        if contributions(kind, range(comm.size), comm.rank):
            expected = model(
                lambda *form, kind=kind: answer(kind, "sum", samples(comm.size, *form), comm.rank),
                backwards,
            )
        for _ in each_algorithm(comm, kind):
            x = own_model(lambda leaf: np.array(leaf, order="F"))
            assert_same(call(comm, kind, x), expected)
            out = model(np.zeros, backwards)
            assert call(comm, f"i{kind}", x, out=out).wait() is (expected and out)
            assert_same(out, expected or model(np.zeros, backwards))
            assert_same(x, own_model())
            weights, halves = x["weights"][0], x["halves"]
            assert call(comm, kind, x, out=x) is (expected and x)
            assert_same(x, expected or own_model())
            assert x["weights"][0] is weights and x["halves"] is halves


@pytest.mark.lengthy
@places
def test_containers_are_reduced_leaf_by_leaf_whatever_the_order_of_keys(job, place):
    job(*place).run(containers)


def fused(comm):
    memory = np.ones((500, 7), np.float32)
    leaves = [row[::2] for row in memory]
    comm.allreduce(leaves, out=leaves)
    assert (memory[:, ::2] == comm.size).all() and (memory[:, 1::2] == 1).all()
    return sum(count for key, count in comm.counters().items() if key.startswith("allreduce."))


@three_ranks
def test_arrays_of_one_dtype_travel_as_one(job, place):
    assert job(*place).run(fused) == [1, 1, 1]


def mixed_leaves(comm):
    for empty in [], {}, (), [None, {"a": None}]:
        assert_same(comm.allreduce(empty), empty)
    x = {"sizes": [1, 2], "pair": (np.ones(2), 0.5), "swapped": np.ones(2, ">f4")}
    expected = {"sizes": [3, 6], "pair": (np.full(2, 3.0), 1.5), "swapped": np.full(2, 3, ">f4")}
    result = comm.allreduce(x)
    assert_same(result, expected)
    assert x["sizes"] == [1, 2] and not np.shares_memory(result["pair"][0], x["pair"][0])
    assert comm.allreduce(x, out=x) is x
    assert_same(x, expected)

    loss = np.zeros((), np.float32)
    assert comm.allreduce([np.float32(2)], out=[loss])[0] is loss
    assert loss == 6


@three_ranks
def test_leaves_may_be_numbers_and_lists_never_concatenate(job, place):
    job(*place).run(mixed_leaves)


def equal_keys(comm):
    number, word = [(1, "a"), (np.int64(1), np.str_("a")), (1.0, "a")][comm.rank]
    members = frozenset([0, 8] if comm.rank else [8, 0])  # these print in the order given
    result = comm.allreduce({number: 1, word: 2, (number, word): 3, members: 4})
    assert result == {1: 3, "a": 6, (1, "a"): 9, members: 12}


def test_keys_that_are_equal_match_whatever_their_type(job):
    job(3).run(equal_keys)


def reused_container(comm):
    first, second, fresh = np.ones(3), np.ones(3), np.zeros(5)
    bucket, in_place = {"first": [first]}, [second]
    if comm.rank:
        comm.recv(0)  # so that rank 0's requests are pending while it reuses its containers
    requests = [comm.iallreduce(bucket), comm.iallreduce(in_place, out=in_place)]
    bucket["first"].clear()
    bucket.clear()
    in_place[0] = fresh
    for rank in range(1, comm.size) if comm.rank == 0 else ():
        comm.send(None, rank)
    assert_same(requests[0].wait(), {"first": [np.full(3, 3.0)]})
    requests[1].wait()
    assert_same(second, np.full(3, 3.0))
    assert in_place[0] is fresh


@three_ranks
def test_a_container_may_be_reused_while_its_request_is_pending(job, place):
    job(*place).run(reused_container)
