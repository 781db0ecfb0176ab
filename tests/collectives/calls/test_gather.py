"""The gather and allgather calls, on objects and arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import (
    LAYOUTS,
    RECORD,
    SIZES,
    Fenced,
    algorithms,
    everywhere,
    forms,
    laid_out,
    messages_sent,
    noise,
    objects,
    on,
    on_a_few,
    refused,
    same,
    values,
    variants,
)
from support.movement_strategies import drawn_counts, drawn_forms, seeded

import ucomm

both = pytest.mark.parametrize("family", ["allgather", "gather"])


class Gathers:
    """Makes the same calls as allgathers, or as gathers to a root."""

    def __init__(self, comm, family, root=-1):
        self.root = {"root": root % comm.size} if family == "gather" else {}
        self.receives = self.root.get("root", comm.rank) == comm.rank
        self.plain, self.rows = getattr(comm, family), getattr(comm, f"{family}v")

    def expect(self, expected, x, *, rows=False, **options):
        result = (self.rows if rows else self.plain)(x, **self.root, **options)
        same(result, expected if self.receives else None)
        return result

    def fill(self, expected, x, out):
        result = self.expect(expected, x, out=out.view)
        if self.receives:
            assert result is out.view
            out.holds(expected)

    def fill_rows(self, parts, x, out, recv_counts=None):
        """``out`` may be longer than the parts."""
        joined, counts = np.concatenate(parts), [len(part) for part in parts]
        tail = out.view[len(joined) :].copy()
        result = self.expect((joined, counts), x, rows=True, out=out.view, recv_counts=recv_counts)
        if self.receives:
            assert np.shares_memory(result[0], out.view) or not joined.size
            out.holds(np.concatenate([joined, tail]))


def uneven(size, row=(2,), dtype=np.int64):
    return [values(([5, 0, 1][rank % 3], *row), rank, dtype) for rank in range(size)]


@pytest.mark.lengthy
@everywhere
@both
def test_payloads_of_any_kind_arrive_as_a_list_by_rank(job, where, family):
    def check(world):
        kinds = [None, values((2, 3), 1), "text", {"a": values((900,), 2)}, values((0,), 0), 2.5]
        for comm in variants(world, family):
            for root in range(comm.size):
                parts = [kinds[(rank + root) % len(kinds)] for rank in range(comm.size)]
                Gathers(comm, family, root).expect(parts, parts[comm.rank])

    job(*where).run(check)


@pytest.mark.lengthy
@everywhere
@both
def test_sizes_around_every_boundary_in_very_uneven_parts(job, where, family):
    def check(world):
        for comm in algorithms(world, family):
            for turn in range(0, len(SIZES), (comm.size + 1) // 2):
                counts = [SIZES[(turn + 11 * rank) % len(SIZES)] for rank in range(comm.size)]
                parts = [noise(count, turn + rank) for rank, count in enumerate(counts)]
                given_here = counts if (comm.rank + turn // 4) % 2 else None
                Gathers(comm, family, turn).expect(
                    (np.concatenate(parts), counts),
                    parts[comm.rank],
                    rows=True,
                    recv_counts=given_here,
                )

    job(*where).run(check)


@everywhere
@both
def test_out_takes_parts_stacked_concatenated_or_as_a_list(job, where, family):
    def check(world):
        even = [values((3, 2), rank) for rank in range(world.size)]
        ragged = uneven(world.size)
        for comm in variants(world, family):
            calls, rank = Gathers(comm, family), comm.rank
            for parts, join in [(even, np.stack), (even, np.concatenate), (ragged, np.concatenate)]:
                calls.fill(join(parts), parts[rank], Fenced(join(parts)))
            numbers = np.arange(comm.size, dtype=np.uint8)
            for number in (rank, numbers[rank], np.array(rank, np.uint8)):
                calls.fill(numbers, number, Fenced(numbers))
            outs = [np.zeros_like(part) for part in ragged]
            calls.expect(ragged, ragged[rank], out=outs if rank % 2 == 0 else None)
            if calls.receives and rank % 2 == 0:
                same(outs, ragged)
            for counts in (None, np.array([len(part) for part in ragged])):
                calls.fill_rows(ragged, ragged[rank], Fenced(values((30, 2), 0)), counts)

    job(*where).run(check)


@pytest.mark.lengthy
@on_a_few
@both
def test_layouts_and_dtypes_never_change_values(job, where, family):
    def check(world):
        for comm in algorithms(world, family):
            calls, rank = Gathers(comm, family), comm.rank
            for dtype, row, source, target in forms(rank):
                even = [values(row, sender, dtype) for sender in range(comm.size)]
                x = laid_out(even[rank], source)
                calls.expect(even, x)
                calls.fill(np.stack(even), x, Fenced(np.stack(even), target))
                ragged = uneven(comm.size, row, dtype)
                x, joined = laid_out(ragged[rank], source), np.concatenate(ragged)
                counts = [len(part) for part in ragged]
                calls.fill(joined, x, Fenced(joined, target))
                calls.expect((joined, counts), x, rows=True)
                for recv_counts in (None, counts):
                    longer = Fenced(values((13, *row), 0, dtype), target)
                    calls.fill_rows(ragged, x, longer, recv_counts)

    job(*where).run(check)


@on_a_few
@both
@seeded
@given(data=st.data())
def test_drawn_shapes_strides_and_counts(job, where, family, data):
    def check(world, form, counts, root):
        dtype, row, sources, targets = form
        parts = [values((count, *row), rank, dtype) for rank, count in enumerate(counts)]
        x, joined = laid_out(parts[world.rank], sources[world.rank]), np.concatenate(parts)
        for comm in algorithms(world, family):
            calls = Gathers(comm, family, root)
            calls.fill(joined, x, Fenced(joined, targets[comm.rank]))
            calls.fill_rows(parts, x, Fenced(joined, targets[comm.rank]), counts)

    size = where[0]
    drawn = data.draw(st.tuples(drawn_forms(size), drawn_counts(size), st.integers(0, size - 1)))
    job(*where).run(check, *drawn)


@on_a_few
@both
def test_x_may_be_this_ranks_part_of_out(job, where, family):
    def check(world):
        rank = world.rank
        # With 1, 2 and 3 rows, rank 1 has an even share of the rows, but not in the even place.
        for counts in ([2, 2, 2, 2], [1, 2, 3, 2], [700, 0, 9000, 1]):
            counts = counts[: world.size]
            parts = [values((count, 2), sender) for sender, count in enumerate(counts)]
            joined, start = np.concatenate(parts), sum(counts[:rank])
            for comm in algorithms(world, family):
                calls = Gathers(comm, family, 1)
                for layout in LAYOUTS:
                    outs = [Fenced(joined, layout) for _ in range(4)]
                    own = [out.view[start : start + counts[rank]] for out in outs]
                    for x in own:
                        x[...] = parts[rank]
                    calls.fill(joined, own[0], outs[0])
                    calls.fill_rows(parts, own[1], outs[1])
                    calls.fill_rows(parts, own[2], outs[2], counts)
                    views = np.split(outs[3].view, np.cumsum(counts)[:-1])
                    calls.expect(parts, own[3], out=views)
                    stack = values((comm.size, 3), 0)
                    out = Fenced(stack, layout)
                    out.view[rank] = stack[rank]
                    calls.fill(stack, out.view[rank], out)

    job(*where).run(check)


@on((1, "shm", None), (3, "shm", None))
@both
def test_results_share_no_memory_with_x(job, where, family):
    def check(comm):
        calls = Gathers(comm, family)
        for x in (values((3,), 0), values((9000,), 0), values((300,), 0, "U7")):
            listed, rows = calls.plain(x, **calls.root), calls.rows(x, **calls.root)
            if calls.receives:
                assert not any(np.shares_memory(result, x) for result in [*listed, rows[0]])

    job(*where).run(check)


@on_a_few
@both
def test_rows_of_objects_are_concatenated(job, where, family):
    def check(world):
        counts = [5, 0, 1, 2][: world.size]
        parts = [objects(count, rank) for rank, count in enumerate(counts)]
        expected, x = (np.concatenate(parts), counts), parts[world.rank]
        for comm in variants(world, family):
            calls = Gathers(comm, family)
            calls.expect(expected, x, rows=True)
            calls.expect(expected, x, rows=True, recv_counts=counts)
            with refused(ValueError, r"recv_counts is \[1, 1, 1", calls.receives):
                calls.rows(x, recv_counts=[1] * comm.size, **calls.root)

    job(*where).run(check)


def test_fields_that_out_leaves_out_are_untouched(job):
    def check(comm):
        theirs = values((3,), 1, RECORD)
        x = theirs[["id", "name"]][comm.rank :][:1]
        for call in (comm.allgather, comm.allgatherv):
            table = values((3,), 2, RECORD)
            call(x, out=table[["id", "name"]])
            same([table["id"], table["name"]], [theirs["id"], theirs["name"]])
            same(table["position"], values((3,), 2, RECORD)["position"])

    job(3).run(check)


def test_a_repeated_call_follows_the_other_ranks_lengths(job):
    def check(comm):
        for turn, counts in enumerate([[2, 2, 2]] * 3 + [[1, 2, 3], [4, 2, 0]] + [[2, 2, 2]] * 2):
            parts = [values((count,), 10 * turn + rank) for rank, count in enumerate(counts)]
            joined = np.concatenate(parts)
            Gathers(comm, "allgather").fill(joined, parts[comm.rank], Fenced(joined))

    job(3).run(check)


@pytest.mark.lengthy
@both
def test_counts_cost_no_message(job, family):
    def check(world):
        x, counts = values((2,), 0), [2] * world.size
        for comm in algorithms(world, family):
            calls, sent = Gathers(comm, family), [messages_sent(comm)]
            calls.plain(x, **calls.root)
            sent.append(messages_sent(comm))
            for recv_counts in (counts, None):
                calls.rows(x, recv_counts=recv_counts, **calls.root)
                sent.append(messages_sent(comm))
            assert len(set(np.diff(sent))) == 1
        return sent[-1] - sent[0]

    assert any(job(7, "tcp").run(check))


@on_a_few
@both
def test_parts_that_do_not_fit_raise_and_write_nothing_outside_out(job, where, family):
    def check(world):
        x, size = values((2,), world.rank), world.size
        for comm in variants(world, family):
            calls = Gathers(comm, family)
            cases = [
                (calls.plain, 2 * size - 1, {}, f"{2 * size} rows arrived, but out has"),
                (calls.plain, 2 * size + 1, {}, f"{2 * size} rows arrived, but out has"),
                (calls.plain, 3 * size, {}, f"{2 * size} rows arrived, but out has"),
                (calls.rows, 2 * size - 1, {}, f"{2 * size} rows arrived, but out has only"),
            ]
            for wrong in (0, 1, 3):
                options = {"recv_counts": [2] * (size - 1) + [wrong]}
                pattern = rf"rank {size - 1}: 2 rows arrived, but recv_counts\[.\] is {wrong}"
                cases.append((calls.rows, 2 * size - 2 + wrong, options, pattern))
            for call, rows, options, pattern in cases:
                out = Fenced(values((rows,), 0), "column")
                with refused(ucomm.MismatchError, pattern, calls.receives):
                    call(x, out=out.view, **options, **calls.root)
                out.holds(out.view.copy())

    job(*where).run(check)


@pytest.mark.parametrize(
    ("number", "dtype"), [(0.5, "i8"), (300, "i1"), (np.int64(300), "i1"), (-1, "u4"), (1j, "f8")]
)
def test_a_number_that_out_cannot_hold_is_refused(job, number, dtype):
    def check(comm):
        with refused(TypeError, "cannot hold"):
            comm.allgather(number if comm.rank else 1, out=np.zeros(2, dtype))

    job(2).run(check)


def test_any_other_overlap_of_x_and_out_is_refused(job):
    def check(comm):
        out = values((6,), 0)
        wrong = np.split(out, 3)[comm.rank - 1]
        for call in (
            lambda: comm.allgather(wrong, out=out),
            lambda: comm.allgather(out[2 * comm.rank :][1::-1], out=out),
            lambda: comm.allgather(wrong, out=out.reshape(3, 2)),
            lambda: comm.allgather(wrong, out=np.split(out, 3)),
            lambda: comm.allgather(wrong.copy(), out=[out[:2], out[1:3], out[4:]]),
            lambda: comm.allgatherv(wrong, out=out),
            lambda: comm.allgatherv(wrong, out=out, recv_counts=[2, 2, 2]),
        ):
            with refused(ValueError, "overlap"):
                call()
            same(out, values((6,), 0))

    job(3).run(check)


def test_misuse_is_refused_and_leaves_the_communicator_working(job):
    def check(comm):
        x = values((2, 3), 0)
        for kind, pattern, options in [
            (TypeError, "int64, but out has float64", {"out": np.zeros((3, 2, 3))}),
            (ValueError, "neither 3 stacked nor", {"out": values((4, 2, 3), 0)}),
            (ValueError, "neither 3 stacked nor", {"out": values((6, 4), 0)}),
            (ValueError, "must have 3 items, but has 2", {"out": [x.copy(), x.copy()]}),
        ]:
            with refused(kind, pattern):
                comm.allgather(x, **options)
        for kind, pattern, options in [
            (ValueError, "must have 3 entries, but has 2", {"recv_counts": [2, 2]}),
            (ValueError, r"recv_counts\[1\] is -2", {"recv_counts": [2, -2, 2]}),
            (ValueError, "no number of rows", {"recv_counts": [2**62] * 3}),
            (TypeError, "must be an integer", {"recv_counts": np.full(3, 2.0)}),
            (TypeError, "sequence of integers", {"recv_counts": 2}),
            (ValueError, "add up to 6, but out has only 2", {"recv_counts": [2] * 3, "out": x + 1}),
            (ValueError, "agree after axis 0", {"out": values((6, 2), 0)}),
        ]:
            with refused(kind, pattern):
                comm.allgatherv(x, **options)
        with refused(TypeError, "got a list"):
            comm.gatherv([1, 2])
        with refused(ValueError, "no axes"):
            comm.allgatherv(np.array(1))
        with refused(TypeError, "takes no out"):
            comm.allgatherv(objects(1, 0), out=objects(3, 0))
        return comm.allgather(comm.rank)

    assert job(3).run(check) == [[0, 1, 2]] * 3


@on_a_few
@pytest.mark.parametrize(
    "odd", [values((1, 3), 0), values((1, 2), 0, float), np.zeros((1, 2), object)]
)
def test_rows_of_different_kinds_are_a_mismatch(job, where, odd):
    def check(comm):
        with refused(ucomm.MismatchError, "rank 1 called allgatherv"):
            comm.allgatherv(odd if comm.rank == 1 else values((1, 2), 0), timeout=30)

    job(*where).run(check)


def test_a_part_lands_beyond_offset_2_to_the_31(job):
    def check(comm):
        counts = [2**31 + 3, 1000]
        out = np.zeros(sum(counts) + 4, np.uint8) if comm.rank == 0 else None
        x = noise(1000, 1) if comm.rank else out[: counts[0]]
        result = comm.gatherv(x, recv_counts=counts, out=out)
        if comm.rank == 0:
            assert (len(result[0]), result[1]) == (sum(counts), counts)
            same(out[2**31 :], np.pad(noise(1000, 1), (3, 4)))
            assert not out[:2000].any()

    job(2).run(check)
