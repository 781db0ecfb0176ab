"""The scatter calls: each rank gets its item or its rows from the root."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.movement import (
    LAYOUTS,
    SIZES,
    Fenced,
    algorithms,
    everywhere,
    forms,
    laid_out,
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
from support.ranks import on_ranks


def cut(x, counts):
    return np.split(x, np.cumsum(counts)[:-1])


@pytest.mark.lengthy
@everywhere
def test_each_rank_gets_its_item_or_its_rows_from_every_root(job, where):
    def check(world):
        kinds = [None, values((2, 3), 1), "text", {"a": values((900,), 2)}, values((0,), 0), 2.5]
        size, rank = world.size, world.rank
        for comm in variants(world, "scatter"):
            for root in range(size):
                items = [kinds[(other + root) % len(kinds)] for other in range(size)]
                same(comm.scatter(items if rank == root else None, root), items[rank])
                x = values((size, 2), root)
                same(comm.scatter(x if rank == root else None, root), x[rank : rank + 1])
            for rows in (0, size - 1, 3 * size + 2):
                x = values((rows, 2), 0)
                same(comm.scatterv(x if rank == 0 else None), np.array_split(x, size)[rank])

    job(*where).run(check)


@everywhere
def test_sizes_around_every_boundary_in_very_uneven_parts(job, where):
    def check(world):
        for comm in algorithms(world, "scatter"):
            for turn in range(0, len(SIZES), (comm.size + 1) // 2):
                root = turn % comm.size
                counts = [SIZES[(turn + 11 * rank) % len(SIZES)] for rank in range(comm.size)]
                parts = [noise(count, turn + rank) for rank, count in enumerate(counts)]
                out = np.zeros_like(parts[comm.rank]) if (comm.rank + turn // 4) % 2 else None
                arguments = (np.concatenate(parts), counts) if comm.rank == root else ()
                same(comm.scatterv(*arguments, root=root, out=out), parts[comm.rank])

    job(*where).run(check)


@on_a_few
def test_layouts_and_dtypes_never_change_values(job, where):
    def check(world):
        counts = [5, 1, 0, 6][: world.size]
        for comm in algorithms(world, "scatter"):
            for dtype, row, source, target in forms(comm.rank):
                x = values((sum(counts), *row), 1, dtype)
                share, rows = np.split(x, comm.size)[comm.rank], cut(x, counts)[comm.rank]
                x = laid_out(x, source)
                same(comm.scatter(x, 1), share)
                same(comm.scatterv(x, counts, 2), rows)
                out = Fenced(share, target)
                assert comm.scatter(np.split(x, comm.size), 1, out=out.view) is out.view
                out.holds(share)
                out = Fenced(rows, target)
                assert comm.scatterv(x, counts, out=out.view) is out.view
                out.holds(rows)

    job(*where).run(check)


@on_a_few
@seeded
@given(data=st.data())
def test_drawn_shapes_strides_and_counts(job, where, data):
    def check(world, form, counts, root):
        dtype, row, sources, targets = form
        x = values((sum(counts), *row), 1, dtype)
        rows = cut(x, counts)[world.rank]
        for comm in algorithms(world, "scatter"):
            out = Fenced(rows, targets[comm.rank])
            comm.scatterv(laid_out(x, sources[comm.rank]), counts, root, out=out.view)
            out.holds(rows)

    size = where[0]
    drawn = data.draw(st.tuples(drawn_forms(size), drawn_counts(size), st.integers(0, size - 1)))
    job(*where).run(check, *drawn)


@on_a_few
def test_the_roots_out_may_be_its_own_part(job, where):
    def check(world):
        counts = [2, 3000, 0, 1][: world.size]
        x = values((sum(counts), 2), 1)
        for comm in variants(world, "scatter"):
            for layout in LAYOUTS:
                whole = Fenced(x, layout)
                whole.view[...] = x if comm.rank == 1 else 0
                parts = cut(whole.view, counts)
                own, expected = parts[comm.rank], cut(x, counts)[comm.rank]
                same(comm.scatterv(whole.view, counts, 1, out=own), expected)
                same(comm.scatter(parts, 1, out=own), expected)
                if comm.rank == 1:
                    whole.holds(x)

    job(*where).run(check)


@on((1, "shm", None), (3, "shm", None))
def test_the_result_is_new_even_on_the_root(job, where):
    def check(comm):
        for x in (values((3,), 0), values((9000,), 0), values((300,), 0, "U7"), objects(3, 0)):
            for result in (comm.scatter(x), comm.scatterv(x), comm.scatter([x] * comm.size)):
                assert not np.shares_memory(result, x)

    job(*where).run(check)


@on_a_few
def test_arrays_of_objects_are_cut_like_any_other(job, where):
    def check(world):
        x = objects(12, 0)
        for comm in variants(world, "scatter"):
            same(comm.scatter(x), np.split(x, comm.size)[comm.rank])
            counts = [0, 11, 1, 0][: comm.size]
            same(comm.scatterv(x, counts, 2), cut(x, counts)[comm.rank])

    job(*where).run(check)


@on_a_few
def test_an_out_that_does_not_fit_raises_wherever_it_is_passed(job, where):
    def check(world):
        x = values((2 * world.size,), 0)
        for comm in variants(world, "scatter"):
            for rows in (1, 3):
                out = Fenced(values((rows,), 0))
                before = out.view.copy()
                with refused(ValueError, rf"from rank 0.*\(2,\).*\({rows},\)"):
                    comm.scatter(x, out=out.view)
                out.holds(before)

    job(*where).run(check)


@on_a_few
def test_misuse_is_refused_on_the_root(job, where):
    def check(comm):
        size = comm.size
        x = values((2 * size,), 0)
        mistakes = [
            (ValueError, f"must have {size} items, but has 2", lambda: comm.scatter([1, 2])),
            (ValueError, "5 rows cannot be cut.*scatterv", lambda: comm.scatter(x[:5])),
            (TypeError, "got a NoneType", lambda: comm.scatter()),
            (TypeError, "got a list", lambda: comm.scatterv([1] * size)),
            (ValueError, f"add up to {size}, but x has", lambda: comm.scatterv(x, [1] * size)),
            (ValueError, f"add up to {3 * size}, but", lambda: comm.scatterv(x, [3] * size)),
            (ValueError, f"must have {size} entries", lambda: comm.scatterv(x, [len(x)])),
            (ValueError, r"counts\[0\] is -1", lambda: comm.scatterv(x, [-1] * size)),
            (ValueError, "overlaps", lambda: comm.scatter(x, out=x[1:3])),
            (ValueError, "part for rank 1", lambda: comm.scatter(np.split(x, size), out=x[2:4])),
        ]
        for kind, pattern, call in mistakes:
            if comm.rank == 0:
                with refused(kind, pattern):
                    call()
            else:  # which must refuse as many calls, for the next to match
                with refused(ValueError, "root"):
                    comm.scatter(root=size)
        same(comm.scatter(x), x[2 * comm.rank :][:2])

    job(*where).run(check)


@on_ranks(2, ["shm"])
def test_the_data_can_be_passed_by_its_documented_keyword(comm):
    ring, items = comm.graph([1 - comm.rank], [1 - comm.rank]), ["a", "b"]
    assert comm.scatter(parts=items) == comm.iscatter(parts=items).wait() == items[comm.rank]
    own = [items[comm.rank]] * 2
    assert comm.alltoall(parts=items) == comm.ialltoall(parts=items).wait() == own
    assert ring.neighbor_alltoall(parts=[7]) == ring.ineighbor_alltoall(parts=[7]).wait() == [7]
