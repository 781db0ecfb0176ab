"""``Group``: its operations, and the checks of its arguments."""

import numpy as np
import pytest

from ucomm.runtime.group import Group


def group(members, me="c"):
    return Group(members, me)


def test_size_and_rank():
    assert (group("abcd").size, len(group("abcd")), group("abcd").rank) == (4, 4, 2)
    assert group("ab").rank is None
    assert (group("").size, group("").rank) == (0, None)


def test_set_operations_keep_the_order_of_the_first_group():
    first, second = group("dbca"), group("eabf")
    assert first.union(second) == group("dbcaef")
    assert second.union(first) == group("eabfdc")
    assert first.intersection(second) == group("ba")
    assert second.intersection(first) == group("ab")
    assert first.difference(second) == group("dc")
    assert first.difference(first) == group("")


def test_the_caller_can_drop_out_and_come_back():
    without = group("abc").exclude([2])
    assert without.rank is None
    assert without.union(group("dc")).rank == 3


def test_include_reorders_and_exclude_does_not():
    assert group("abcd").include([3, 0, 2]) == group("dac")
    assert group("abcd").include([3, 0, 2]).rank == 2
    assert group("abcd").exclude([3, 0]) == group("bc")
    assert group("abcd").include([]) == group("")
    assert group("abcd").exclude([]) == group("abcd")


@pytest.mark.parametrize("ranks", [range(1, 3), np.array([1, 2]), iter((1, 2))])
def test_ranks_may_be_any_iterable_of_integers(ranks):
    assert group("abcd").include(ranks) == group("bc")


def test_translate_allows_repeats_and_gives_none_for_strangers():
    assert group("abcd").translate([0, 1, 3, 3], group("dxa")) == [2, None, 0, 0]


@pytest.mark.parametrize(
    ("other", "verdict"),
    [("abc", "identical"), ("cab", "similar"), ("ab", "unequal"), ("abd", "unequal")],
)
def test_compare(other, verdict):
    assert group("abc").compare(group(other)) == verdict
    assert (group("abc") == group(other)) == (verdict == "identical")


def test_groups_are_values():
    members = [(0, 1), (0, 2)]
    first = Group(members, (0, 2))
    assert len({first, Group(members, (0, 1)), Group(members[::-1], (0, 2))}) == 2
    members.pop()
    assert repr(first) == "<ucomm.Group size=2 rank=1>"
    assert first != ((0, 1), (0, 2))
    with pytest.raises(AttributeError):
        first.rank = 0


@pytest.mark.parametrize("call", ["include", "exclude", "translate"])
@pytest.mark.parametrize(
    ("ranks", "error", "message"),
    [
        ([-1], ValueError, "rank -1 is negative"),
        ([0, 3], ValueError, "rank 3 is out of range for a group of 3"),
        ([0, 1.0], TypeError, r"ranks\[1\] must be an integer, not 1.0"),
        ([True, False], TypeError, "must be an integer, not True"),
        (np.array([True]), TypeError, "must be an integer"),
        (np.array([[0, 1]]), TypeError, "must be an integer"),
        ("01", TypeError, "must be an integer, not '0'"),
        (1, TypeError, "must be a sequence of integers, not 1"),
        (np.array(1), TypeError, "must be a sequence of integers"),
    ],
)
def test_bad_ranks_are_named(call, ranks, error, message):
    arguments = (ranks, group("ab")) if call == "translate" else (ranks,)
    with pytest.raises(error, match=f"{call}: .*{message}"):
        getattr(group("abc"), call)(*arguments)


@pytest.mark.parametrize("call", ["include", "exclude"])
def test_repeated_ranks_are_refused(call):
    with pytest.raises(ValueError, match=f"{call}: rank 1 is listed more than once"):
        getattr(group("abc"), call)([1, 0, 1])


def test_repeated_members_are_refused():
    with pytest.raises(ValueError, match="same member twice"):
        group("aba")


@pytest.mark.parametrize("call", ["union", "intersection", "difference", "compare", "translate"])
def test_the_other_operand_must_be_a_group(call):
    arguments = ([0], [0]) if call == "translate" else ([0],)
    with pytest.raises(TypeError, match=f"{call}: expected a Group, not list"):
        getattr(group("abc"), call)(*arguments)
