"""In a reduction, the keys of dicts match if and only if they are equal."""

import dataclasses
import enum
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.ranks import on_ranks

import ucomm


@dataclasses.dataclass(frozen=True, repr=False)
class Shard:
    number: int

    def __repr__(self):
        return "a shard"


@dataclasses.dataclass(frozen=True, repr=False)
class Layer:  # its repr holds an address
    number: int


class Branch(str):
    def __new__(cls, name, site=None):
        self = super().__new__(cls, name)
        self.site = site
        return self

    def __eq__(self, other):
        return (str(self), self.site) == (str(other), other.site)

    def __hash__(self):
        return hash(str(self))


@on_ranks(3, ["shm"])
def test_unequal_keys_that_print_alike_are_a_mismatch(comm):
    odd = comm.rank == 2
    for key in Shard(odd), ("w", Shard(odd)), frozenset([Shard(odd)]), Branch("main", odd):
        for tree in {key: 1}, [{"outer": {key: np.ones(2)}}]:
            with pytest.raises(ucomm.MismatchError, match="different keys"):
                comm.allreduce(tree)
    with pytest.raises(ucomm.MismatchError, match="containers differ"):
        comm.dup().allreduce({"a": {Shard(odd): 1}, "b": {Shard(not odd): 1}})


@on_ranks(3)
def test_equal_keys_match_in_any_order_however_they_print(comm):
    Local = dataclasses.make_dataclass("Local", ["number"], frozen=True)
    Color = enum.Enum("Color", "RED GREEN")
    price = Decimal("1.5" + "0" * comm.rank)
    keys = [Shard(0), Shard(1), Layer(0), Layer(1), (1, Layer(0)), Local(1), *Color, price, "text"]
    items = [(key, np.full(2, 10**n) if n % 3 else 10**n) for n, key in enumerate(keys)]
    x = dict(items[comm.rank :] + items[: comm.rank])
    out = {key: np.zeros(2, int) if np.ndim(value) else None for key, value in reversed(items)}
    assert comm.iallreduce(x, out=out).wait() is out
    on_root = comm.reduce(x, root=1)
    assert (on_root is None) == (comm.rank != 1)
    for result in comm.allreduce(x), out, on_root or out:
        assert all(np.array_equal(result[key], 3 * value) for key, value in items)


class Ratio(float):
    pass


@on_ranks(3, ["shm"])
def test_equal_numbers_are_one_key_whatever_their_type(comm):
    for keys in [
        (Fraction(1, 2), 0.5, Decimal("0.50")),
        (Decimal(1), 1, Fraction(1)),
        (Decimal("1e30"), 10**30, Fraction(10**30)),
        (Decimal("-inf"), -np.inf, np.longdouble("-inf")),
        (Ratio(0.25), np.longdouble(0.25), ml_dtypes.bfloat16(0.25)),
        (Fraction(1, 10), Decimal("0.1"), Decimal("0.10")),
        (Fraction(10**400, 3),) * 3,
        (Decimal("1e999999999"),) * 3,
    ]:
        key = keys[comm.rank]
        assert comm.allreduce({key: 1, ("in", key): 2}) == {key: 3, ("in", key): 6}
    for key, near in (Fraction(1, 3), 1 / 3), (Decimal("0.1"), 0.1), (Decimal(10**30), 1e30):
        with pytest.raises(ucomm.MismatchError):
            comm.dup().allreduce({key if comm.rank else near: 1})


@on_ranks(2, ["shm"])
def test_plain_strings_match_their_equals_in_a_dict_of_any_size(comm):
    for count in 3, 3000:  # the order of a few plain strings is memoized
        numbers = range(count)[:: -1 if comm.rank else 1]
        for kind in str, np.str_ if comm.rank else str:
            result = comm.allreduce({kind(f"k{n}"): np.full(1, n) for n in numbers})
            assert [(key, x[0]) for key, x in result.items()] == [(f"k{n}", 2 * n) for n in numbers]
