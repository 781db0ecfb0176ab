"""The all-to-all calls: every rank gets its block from each of the others."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import (
    DTYPES,
    KIB,
    LAYOUTS,
    MIB,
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


def routes(comm, part):
    """The parts that this rank sends and those it receives, given ``part(source, dest)``."""
    ranks = range(comm.size)
    return [part(comm.rank, dest) for dest in ranks], [part(source, comm.rank) for source in ranks]


def counted(comm, counts, row=(), dtype=np.int64):
    """The same as arrays with ``counts[source][dest]`` rows."""
    return routes(comm, lambda a, b: values((counts[a][b], *row), 7 * a + b, dtype))


def joined(parts):
    return np.concatenate(parts), [len(part) for part in parts]


UNEVEN = [[[0, 1, 5][(source + 2 * dest) % 3] for dest in range(7)] for source in range(7)]
EVEN = [[2] * 7] * 7


@pytest.mark.lengthy
@everywhere
def test_lists_arrays_and_rows_reach_their_ranks(job, where):
    def check(world):
        kinds = [None, values((2, 3), 1), "text", {"a": values((900,), 2)}, values((0,), 0)]
        for comm in variants(world, "alltoall"):
            sent, due = routes(comm, lambda source, dest: kinds[(source + 2 * dest) % 5])
            same(comm.alltoall(sent), due)
            same(
                comm.alltoall([(comm.rank, dest) for dest in range(comm.size)]),
                [(source, comm.rank) for source in range(comm.size)],
            )
            sent, due = counted(comm, EVEN, (3,))
            same(comm.alltoall(np.concatenate(sent)), np.concatenate(due))
            same(comm.alltoall(np.stack(sent)), np.stack(due))
            same(comm.alltoall(values((0, 2), 0)), values((0, 2), 0))
            sent, due = counted(comm, UNEVEN, (3,))
            same(comm.alltoallv(*joined(sent)), joined(due))
            outs = [np.zeros_like(part) for part in due]
            same(comm.alltoall(sent, out=outs), due)
            same(outs, due)

    job(*where).run(check)


@pytest.mark.lengthy
@everywhere
def test_sizes_around_every_boundary_in_very_uneven_parts(job, where):
    def check(world):
        for comm in algorithms(world, "alltoall"):
            for turn in range(0, len(SIZES), (comm.size**2 + 3) // 4):

                def part(source, dest, turn=turn):
                    nbytes = SIZES[(turn + 11 * source + 3 * dest) % len(SIZES)]
                    return noise(nbytes, 7 * source + dest)

                sent, due = routes(comm, part)
                rows, counts = joined(due)
                options = [{}, {"recv_counts": counts}, {"out": np.zeros_like(rows)}]
                same(comm.alltoallv(*joined(sent), **options[(comm.rank + turn) % 3]), joined(due))

    job(*where).run(check)


@pytest.mark.parametrize(
    ("hosts", "small"), [(None, "bruck"), ("aabcaba", "two_level")], ids=["flat", "nested"]
)
def test_the_size_of_equal_parts_picks_the_algorithm(job, hosts, small):
    def check(comm):
        for nbytes in (2 * KIB, 2 * KIB + 1):
            sent, due = routes(comm, lambda a, b, nbytes=nbytes: noise(nbytes, 7 * a + b))
            same(comm.alltoall(np.concatenate(sent)), np.concatenate(due))
        return {key: calls for key, calls in comm.counters().items() if "alltoall" in key}

    results = job(7, "shm" if hosts else "tcp", hosts).run(check)
    assert results == [{f"alltoall.{small}": 1, "alltoall.pairwise": 1}] * 7


def exchange_in_layouts(comm, counts, dtype, row, source, target):
    sent, due = counted(comm, counts, row, dtype)
    (x, send_counts), (rows, recv_counts) = joined(sent), joined(due)
    x = laid_out(x, source)
    for given_counts in (None, recv_counts):
        out = Fenced(values((len(rows) + 2, *row), 0, dtype), target)
        tail = out.view[-2:].copy()
        result = comm.alltoallv(x, send_counts, recv_counts=given_counts, out=out.view)
        same(result, (rows, recv_counts))
        out.holds(np.concatenate([rows, tail]))
    out = Fenced(rows, target)
    comm.alltoallw(
        np.split(x, np.cumsum(send_counts)[:-1]), np.split(out.view, np.cumsum(recv_counts)[:-1])
    )
    out.holds(rows)


@pytest.mark.lengthy
@on_a_few
def test_layouts_and_dtypes_never_change_values(job, where):
    def check(world):
        for comm in algorithms(world, "alltoall"):
            for dtype, row, source, target in forms(comm.rank):
                exchange_in_layouts(comm, UNEVEN, dtype, row, source, target)
                x, due = map(np.concatenate, counted(comm, EVEN, row, dtype))
                same(comm.alltoall(laid_out(x, source)), due)
                out = Fenced(due, target)
                assert comm.alltoall(laid_out(x, source), out=out.view) is out.view
                out.holds(due)

    job(*where).run(check)


@on_a_few
@seeded
@given(data=st.data())
def test_drawn_shapes_strides_and_counts(job, where, data):
    def check(world, form, counts):
        dtype, row, sources, targets = form
        for comm in algorithms(world, "alltoall"):
            exchange_in_layouts(comm, counts, dtype, row, sources[comm.rank], targets[comm.rank])

    size = where[0]
    job(*where).run(
        check, data.draw(drawn_forms(size)), [data.draw(drawn_counts(size)) for _ in range(size)]
    )


@everywhere
def test_views_each_have_their_own_dtype_strides_and_memory(job, where):
    def check(world):
        def part(source, dest):
            turn = source + 3 * dest
            return None if turn % 5 == 4 else values((turn % 4, 90), turn, DTYPES[turn % 7])

        sent, due = routes(world, part)
        views = [x if x is None else laid_out(x, LAYOUTS[at % 6]) for at, x in enumerate(sent)]
        for comm in variants(world, "alltoall"):
            outs = [x if x is None else Fenced(x, LAYOUTS[-at % 6]) for at, x in enumerate(due)]
            same(comm.alltoallw(views, [out and out.view for out in outs]), due)
            for out, expected in zip(outs, due, strict=True):
                if out is not None:
                    out.holds(expected)

    job(*where).run(check)


@on_a_few
def test_interleaved_views_of_one_array_do_not_count_as_overlapping(job, where):
    def check(world):
        size = world.size
        sent, due = counted(world, [[600] * size] * size)
        for comm in variants(world, "alltoall"):
            table = np.zeros((600, 2 * size), np.int64)
            table[:, ::2] = np.transpose(sent)
            comm.alltoallw(list(table.T[::2]), list(table.T[1::2]))
            same(list(table.T[::2]), sent)
            same(list(table.T[1::2]), due)

    job(*where).run(check)


def test_none_stands_for_any_empty_view(job):
    def check(comm):
        empty = values((0, 3), 0)
        same(comm.alltoallw([None, empty], [empty.T, None]), [empty.T, None])

    job(2).run(check)


@on_a_few
def test_every_form_works_in_place(job, where):
    def check(world):
        size = world.size
        symmetric = [[[9000, 0, 3][(a + b) % 3] for b in range(size)] for a in range(size)]
        for comm in algorithms(world, "alltoall"):
            for layout in LAYOUTS:
                x, due = map(np.concatenate, counted(comm, [[5000] * size] * size, (2,)))
                x = laid_out(x, layout)
                assert comm.alltoall(x, out=x) is x
                same(x, due)
                sent, due = counted(comm, symmetric, (2,))
                rows, counts = joined(sent)
                for recv_counts in (None, counts):
                    x = laid_out(rows, layout)
                    comm.alltoallv(x, counts, recv_counts=recv_counts, out=x)
                    same(x, np.concatenate(due))
                views = np.split(laid_out(rows, layout), np.cumsum(counts)[:-1])
                comm.alltoallw(views, views)
                same(views, due)
                comm.alltoall(views, out=views)
                same(views, sent)

    job(*where).run(check)


@on((2, "shm", None), (2, "tcp", None))
def test_an_array_inside_an_object_is_sent_before_out_overwrites_it(job, where):
    def check(comm):
        before = values((MIB,), 0)
        if comm.rank == 1:
            same(comm.alltoall([before + 1, None])[0], {"x": before})
            same(comm.allgather(before + 1)[0], {"x": before})
            return
        x = before.copy()
        comm.alltoall([None, {"x": x}], out=[None, x])
        same(x, before + 1)
        x = before.copy()
        comm.allgather({"x": x}, out=[None, x])
        same(x, before + 1)

    job(*where).run(check)


@pytest.mark.lengthy
def test_a_repeated_call_uses_its_own_arrays_and_is_checked_again(job):
    def check(comm):
        for rows in (1, 500, 90_000):
            outs = []
            for turn in range(4):
                x, due = map(np.concatenate, counted(comm, [[rows] * 3] * 3))
                outs.append((comm.alltoall(x + turn, out=np.zeros_like(x)), due + turn))
            same(*zip(*outs, strict=True))
        x = x[:3] if comm.rank == 2 else x
        with refused(ucomm.MismatchError, "rank 2 called alltoall"):
            comm.alltoall(x, out=np.zeros_like(x), timeout=30)

    job(3).run(check)


def test_a_repeated_call_that_times_out_can_be_waited_for(job):
    def check(world):
        comm = world.dup()
        x, due = map(np.concatenate, counted(comm, EVEN))
        for _ in range(3):
            comm.alltoall(x, out=np.zeros_like(x))
        out = np.zeros_like(x)
        if comm.rank == 0:
            with refused(ucomm.TimeoutError, "alltoall") as caught:
                comm.alltoall(x + 1, out=out, timeout=0.01)
            world.barrier()
            assert caught.value.request.wait() is out
        else:
            world.barrier()
            comm.alltoall(x + 1, out=out)
        same(comm.alltoall(x, out=np.zeros_like(x)), due)
        same(out, due + 1)

    job(2).run(check)


def test_an_empty_view_at_the_same_address_does_not_hide_an_exchange_in_place(job):
    def check(comm):
        x = values((4,), comm.rank)
        views = [x, x[:0]] if comm.rank else [x[:0], x]
        comm.alltoallw(views, views)
        same(x, values((4,), 1 - comm.rank))

    job(2).run(check)


@on((1, "shm", None), (3, "shm", None))
def test_results_share_no_memory_with_the_input(job, where):
    def check(comm):
        for x in (values((3,), 0), values((9000,), 0), values((300,), 0, "U7"), objects(3, 0)):
            rows, _ = comm.alltoallv(x, [len(x) // comm.size] * comm.size)
            for result in (rows, comm.alltoall(x), *comm.alltoall([x] * comm.size)):
                assert not np.shares_memory(result, x)

    job(*where).run(check)


@on_a_few
def test_arrays_of_objects_are_cut_like_any_other(job, where):
    def check(world):
        for comm in variants(world, "alltoall"):
            sent, due = routes(comm, lambda a, b: objects(2, 7 * a + b))
            same(comm.alltoall(np.concatenate(sent)), np.concatenate(due))
            sent, due = routes(comm, lambda a, b: objects(UNEVEN[a][b], 7 * a + b))
            same(comm.alltoallv(*joined(sent)), joined(due))

    job(*where).run(check)


@pytest.mark.lengthy
def test_counts_cost_no_message(job):
    def check(comm):
        x, counts = values((comm.size,), 0), [1] * comm.size
        comm.alltoallv(x, counts)
        before = messages_sent(comm)
        comm.alltoallv(x, counts, recv_counts=counts)
        between = messages_sent(comm)
        comm.alltoallv(x, counts)
        return between - before, messages_sent(comm) - between

    assert job(7, "tcp").run(check) == [(6, 6)] * 7


@on_a_few
def test_parts_that_do_not_fit_raise_and_write_nothing_outside_out(job, where):
    def check(world):
        size = world.size
        for comm in variants(world, "alltoall"):
            for rows in (2, 9000):
                x, counts = values((rows * size,), 0), [rows] * size
                for wrong in (0, rows - 1, rows + 1):
                    recv_counts = [rows, wrong, *counts[2:]]
                    out = Fenced(values((sum(recv_counts),), 0))
                    with refused(ValueError, f"rank 1: {rows} rows arrived, but recv_counts"):
                        comm.alltoallv(x, counts, recv_counts=recv_counts, out=out.view)
                    out.holds(out.view.copy())
                out = Fenced(x[1:])
                with refused(ValueError, f"{len(x)} rows arrived, but out has only") as caught:
                    comm.alltoallv(x, counts, out=out.view)
                same(caught.value.payload, np.tile(np.split(x, size)[comm.rank], size))
                out.holds(out.view.copy())

    job(*where).run(check)


@on((2, "shm", None), (2, "tcp", None))
def test_a_view_that_does_not_fit_names_both_sides(job, where):
    def check(comm):
        x = values((2, 3), 0)
        for sent, view, kind, pattern in [
            (x, np.zeros((2, 3)), TypeError, "int64.*float64"),
            (x, x.T.copy(), ValueError, r"\(2, 3\).*\(3, 2\)"),
            (x, None, ValueError, "view for it is None"),
            (None, x.copy(), ValueError, r"nothing was sent.*\(2, 3\)"),
            (x.astype("M8[s]"), x.astype("M8[ms]"), ucomm.MismatchError, "from rank 0"),
        ]:
            with refused(kind, pattern):
                comm.alltoallw([sent] * 2 if comm.rank == 0 else [None] * 2, [view, None])

    job(*where).run(check)


def test_misuse_is_refused_and_leaves_the_communicator_working(job):
    def check(comm):
        x, out = values((6,), 0), values((8,), 0)
        parts, frozen = np.split(x, 3), np.broadcast_to(x, (6,))
        for kind, pattern, call, *arguments in [
            (ValueError, "must have 3 items, but has 2", comm.alltoall, [1, 2]),
            (ValueError, "5 rows cannot be cut into 3", comm.alltoall, x[:5]),
            (ValueError, "4 rows cannot be cut into 3", comm.alltoall, objects(4, 0)),
            (TypeError, "got a dict", comm.alltoall, {}),
            (ValueError, "add up to 5, but x has 6", comm.alltoallv, x, [2, 2, 1]),
            (ValueError, "add up to 7, but x has 6", comm.alltoallv, objects(6, 0), [2, 2, 3]),
            (ValueError, "must have 3 entries", comm.alltoallv, x, [3, 3]),
            (ValueError, r"counts\[2\] is -1", comm.alltoallv, x, [3, 4, -1]),
            (ValueError, "beyond 64 bits", comm.alltoallv, x, [2**64, 3, 3]),
            (TypeError, "sequence of integers", comm.alltoallv, x, None),
            (ValueError, "send_views must have 3", comm.alltoallw, parts[:2], [None] * 3),
            (ValueError, "recv_views must have 3", comm.alltoallw, parts, [None] * 4),
            (TypeError, "recv_views must be a list", comm.alltoallw, parts, None),
            (TypeError, "array or None, not a int", comm.alltoallw, [1, 2, 3], [None] * 3),
            (ValueError, "read-only", comm.alltoallw, [None] * 3, np.split(frozen, 3)),
        ]:
            with refused(kind, pattern):
                call(*arguments)
        with refused(ValueError, r"recv_views\[0\] and recv_views\[2\] overlap"):
            comm.alltoallw(parts, [out[0:4:3], out[1:3], out[3:5]])
        with refused(ValueError, r"send_views\[.\].*overlap"):
            comm.alltoallw(parts, [x[1:3], out[:2], out[2:4]])
        with refused(ValueError, "x has 6 rows, but out has 8"):
            comm.alltoall(x, out=out)
        for shifted in (out[1:7], out[5::-1]):
            with refused(ValueError, "overlap"):
                comm.alltoall(out[:6], out=shifted)
            with refused(ValueError, "overlap"):
                comm.alltoallv(out[:6], [2, 2, 2], out=shifted)
        same(out, values((8,), 0))
        return comm.alltoall([comm.rank] * 3)

    assert job(3).run(check) == [[0, 1, 2]] * 3


@on((2, "shm", None), (2, "tcp", None))
def test_arrays_of_different_lengths_are_a_mismatch(job, where):
    def check(comm):
        with refused(ucomm.MismatchError, r"(?s)shape \(2,\).*shape \(4,\)"):
            comm.alltoall(values((2 + 2 * comm.rank,), 0), timeout=30)

    job(*where).run(check)


def peak_memory():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


@pytest.mark.slow
@pytest.mark.unsanitized
@on((2, "shm", None), (2, "tcp", None))
def test_a_strided_exchange_of_1_gib_needs_under_64_mib_of_scratch(job, where):
    def check(comm):
        rows, width = 2**14, 2**12
        column, row = np.arange(rows)[:, None] * 2**20, np.arange(2 * width)
        x = column + (row + 2**40 * comm.rank)
        out = np.full_like(x, -1)
        assert x.nbytes == 1024 * MIB
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = peak_memory()
        comm.alltoallw(np.hsplit(x, 2), np.hsplit(out, 2))
        growth = peak_memory() - before
        due = np.concatenate([np.split(row, 2)[comm.rank] + 2**40 * rank for rank in range(2)])
        for start in range(0, rows, 64):
            same(out[start : start + 64], column[start : start + 64] + due)
        return growth

    assert max(job(*where).run(check)) < 64 * MIB
