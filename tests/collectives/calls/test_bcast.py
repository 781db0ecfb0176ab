"""Broadcast, from every root and of every kind of payload."""

import mmap
import time

import numpy as np
import pytest
from support.movement import (
    KIB,
    MIB,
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

import ucomm


@everywhere
def test_every_root_reaches_every_rank_with_any_payload(job, where):
    def check(world):
        nested = {"a": values((700,), 1), "b": [values((2, 3), 2).T, "text"]}
        payloads = [None, 7, "word", b"", b"bytes", values((), 3), values((0, 2), 0), nested]
        for comm in variants(world, "bcast"):
            for root in range(comm.size):
                for x in [*payloads, values((5, 2), root), objects(3, root)]:
                    same(comm.bcast(x if comm.rank == root else "ignored", root), x)

    job(*where).run(check)


@everywhere
def test_sizes_around_every_boundary_with_out_on_some_ranks(job, where):
    def check(world):
        for comm in algorithms(world, "bcast"):
            for turn, nbytes in enumerate(SIZES):
                root, x = turn % comm.size, noise(nbytes, turn)
                out = np.zeros_like(x) if (comm.rank + turn // 2) % 2 else None
                result = comm.bcast(x if comm.rank == root else None, root, out=out)
                same(result, x)
                assert out is None or result is out

    job(*where).run(check)


@on((3, "shm", None), (7, "tcp", None))
def test_scatter_allgather_crosses_its_windows(job, where):
    def check(comm):
        comm.set_algorithm("bcast", "scatter_allgather")
        for turn, nbytes in enumerate([4 * MIB - 1, 4 * MIB, 4 * MIB + 1, 8 * MIB + 3]):
            x = noise(nbytes, turn)
            spaced = np.zeros((nbytes, 2), np.uint8)
            spaced[:, 0] = x if comm.rank == 1 else 0
            view = spaced[:, 0] if (comm.rank + turn) % 2 else spaced[:, 0].copy()
            same(comm.bcast(view, 1, out=view), x)
            assert not spaced[:, 1].any()
        same(comm.ibcast([x, "tail"] if comm.rank == 2 else None, 2).wait(), [x, "tail"])
        return comm.counters()["bcast.scatter_allgather"]

    assert set(job(*where).run(check)) == {5}


def test_the_roots_size_picks_the_algorithm_for_all(job):
    def check(comm):
        seen = []
        for nbytes in (512 * KIB, 512 * KIB + 1):
            same(comm.bcast(noise(nbytes, 1) if comm.rank == 3 else None, 3), noise(nbytes, 1))
            seen.append(comm.counters().get("bcast.scatter_allgather", 0))
        return seen

    assert job(7, "tcp").run(check) == [[0, 1]] * 7


@on_a_few
def test_layouts_and_dtypes_never_change_values(job, where):
    def check(world):
        for comm in algorithms(world, "bcast"):
            for dtype, row, source, target in forms(comm.rank):
                x = values((5, *row), 1, dtype)
                same(comm.bcast(laid_out(x, source), 1), x)
                out = Fenced(x, target)
                assert comm.bcast(laid_out(x, source), 2, out=out.view) is out.view
                out.holds(x)
                in_place = Fenced(x, target)
                if comm.rank == 0:
                    in_place.view[...] = x
                assert comm.bcast(in_place.view, out=in_place.view) is in_place.view
                in_place.holds(x)

    job(*where).run(check)


@on((1, "shm", None), (3, "shm", None))
def test_the_result_is_new_even_on_the_root(job, where):
    def check(world):
        for comm in variants(world, "bcast"):
            for x in (values((3,), 0), values((9000,), 0), values((300,), 0, "U7")):
                assert not np.shares_memory(comm.bcast(x), x)
                assert not np.shares_memory(comm.bcast({"x": x})["x"], x)

    job(*where).run(check)


@on_a_few
def test_a_container_is_filled_in_place(job, where):
    def check(world):
        for comm in variants(world, "bcast"):
            weights = {"w": values((4, 2), comm.rank), "b": [values((900,), comm.rank)]}
            leaf = weights["w"]
            assert comm.bcast(weights, 1, out=weights) is weights
            same(weights, {"w": values((4, 2), 1), "b": [values((900,), 1)]})
            assert weights["w"] is leaf

    job(*where).run(check)


@on_a_few
@pytest.mark.parametrize("sizes", [[8], [8, 2000, 8, 70 * KIB]], ids=["cells", "slots"])
def test_a_root_far_ahead_of_a_slow_rank_overwrites_nothing(job, where, sizes):
    def check(comm):
        comm.barrier()
        for turn in range(400):
            if comm.rank == comm.size - 1 and turn % 150 == 0:
                time.sleep(0.05)
            x = noise(sizes[turn % len(sizes)], turn)
            same(comm.bcast(x if comm.rank == 0 else None), x)

    job(*where).run(check)


@on((1, "shm", None), (3, "shm", None))
def test_a_repeated_call_uses_its_own_arrays_and_is_checked_again(job, where):
    def check(comm):
        for rows in (1, 500, 90_000):
            outs = []
            for turn in range(8):
                x, root = values((rows,), 10 * turn + comm.rank), turn // 6 % comm.size
                out = x if turn in (3, 4, 5) else np.zeros_like(x)
                assert comm.bcast(x, root, out=out) is out
                outs.append((out, values((rows,), 10 * turn + root)))
            same(*zip(*outs, strict=True))
        for rows in (2, 2, 3, 2):
            x = values((2 if comm.rank else rows,), comm.rank)
            with refused(ValueError, r"\(3,\).*\(2,\)", comm.rank and rows == 3):
                same(comm.bcast(x, out=x), values((rows,), 0))

    job(*where).run(check)


@on_a_few
def test_outstanding_broadcasts_are_waited_for_in_any_order(job, where):
    def check(world):
        for comm in algorithms(world.dup(), "bcast"):
            payloads = [noise(nbytes, nbytes) for nbytes in SIZES[::3]]
            requests = [comm.ibcast(x, turn % comm.size) for turn, x in enumerate(payloads)]
            step = -1 if comm.rank % 2 else 1
            same([request.wait() for request in requests[::step]], payloads[::step])

    job(*where).run(check)


@on_a_few
def test_an_out_that_does_not_fit_is_that_ranks_error_alone(job, where):
    def check(world):
        x = values((4, 3), 0)
        misfits = [
            (values((3, 3), 0), ValueError, r"\(4, 3\).*\(3, 3\)"),
            (values((5, 3), 0), ValueError, r"\(4, 3\).*\(5, 3\)"),
            (values((4, 3), 0, float), TypeError, "int64.*float64"),
        ]
        for comm in variants(world, "bcast"):
            for culprit in (0, 1):
                for like, kind, pattern in misfits:
                    out = Fenced(like)
                    before = out.view.copy()
                    with refused(kind, pattern, comm.rank == culprit):
                        same(comm.bcast(x, out=out.view if comm.rank == culprit else None), x)
                    out.holds(before)
            with refused(TypeError, "int64.*float64"):
                comm.bcast(x[:0], out=np.empty((0, 3)))

    job(*where).run(check)


def test_misuse_is_refused_on_every_rank_and_leaves_the_communicator_working(job):
    def check(comm):
        frozen = values((3,), 0)
        frozen.flags.writeable = False
        for root in (-1, comm.size):
            with refused(ValueError, f"root is {root}, but the ranks are 0 to 2"):
                comm.bcast(1, root)
        with refused(TypeError, "root must be an integer"):
            comm.bcast(1, 1.0)
        with refused(ValueError, "read-only"):
            comm.bcast(frozen, out=frozen)
        for x in (5, objects(2, 0)):
            with refused(TypeError, "out must be a writable array"):
                comm.bcast(x, out=x)
        x = values((4,), 0)
        with refused(ValueError, "overlaps"):
            comm.bcast(x[1:], comm.rank, out=x[:-1])
        return comm.bcast(comm.rank, 2)

    assert job(3).run(check) == [2, 2, 2]


@on((2, "shm", None), (2, "tcp", None))
def test_ranks_that_both_wait_for_the_other_as_root_are_told(job, where):
    def check(comm):
        with refused(ucomm.MismatchError, r"(?s)root=1.*root=0"):
            comm.bcast(None, 1 - comm.rank, timeout=30)

    job(*where).run(check)


@pytest.mark.slow
def test_an_object_over_2_gib_arrives_whole(job):
    def check(comm):
        nbytes, step = 2**31 + 5, 1_000_003
        marks = noise(len(range(0, nbytes, step)), 1)
        x = None
        if comm.rank == 0:
            sparse = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)  # only the marked pages take memory
            x = {"data": np.frombuffer(sparse, np.uint8), "after": values((200,), 2)}
            x["data"][::step], x["data"][-5:] = marks, [1, 2, 3, 4, 5]
        result = comm.bcast(x, out=x)
        assert result["data"].shape == (nbytes,)
        same(result["data"][::step], marks)
        same(result["data"][-5:].tolist(), [1, 2, 3, 4, 5])
        same(result["after"], values((200,), 2))

    job(2).run(check)
