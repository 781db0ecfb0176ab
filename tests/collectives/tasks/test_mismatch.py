"""Ranks that disagree about a collective get an error that says who passed what."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from support.ranks import line_here
from support.reference import REDUCTIONS, algorithms, assert_same, call, noting, on_jobs

import ucomm

LIMIT = 60

places = on_jobs((2, "shm"), (3, "shm"), (3, "tcp"), (4, "shm", "abaa"))


class Side(NamedTuple):
    """What one side of a disagreement calls, and what the error must say of that."""

    shown: str
    x: object = None
    kind: str = "allreduce"
    options: dict = {}  # noqa: RUF012


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def disagreements(size):
    """``(the odd rank's side, the others' side, the hint if both read alike)`` by subject."""
    x = ones(6)
    counts = [6] + [0] * (size - 1)

    def scattering(op, counts):
        return Side("reduce_scatter", x, "reduce_scatter", {"op": op, "counts": counts})

    def structures(odd, usual):
        return Side("container", odd), Side("container", usual), "containers differ"

    return {
        "kind": [
            (Side("barrier", kind="barrier"), Side("allreduce", x), ""),
            (Side("reduce_scatter", x, "reduce_scatter"), Side("allreduce", x), ""),
            (Side("allgather", x, "allgather"), Side("allreduce", x), ""),
            (Side("exscan", x, "exscan"), Side("called scan", x, "scan"), ""),
        ],
        "op": [
            (Side("op='max'", x, options={"op": "max"}), Side("op='sum'", x), ""),
            (Side("op='mean'", 1, options={"op": "mean"}), Side("op='sum'", 1), ""),
            (Side("a function", x, options={"op": np.add}), Side("op='sum'", x), ""),
            (Side("op='min'", [x], options={"op": "min"}), Side("op='sum'", [x]), ""),
        ],
        "dtype": [
            (Side("int32", ones(6, dtype="i4")), Side("float32", x), ""),
            (Side("float64", ones(3, dtype="f8")), Side("float32", x), ""),
            (Side("a number", 1.0), Side(r"float32 array of shape \(\)", ones()), ""),
        ],
        "shape": [
            (Side(r"\(7,\)", ones(7)), Side(r"\(6,\)", x), ""),
            (Side(r"\(0,\)", ones(0)), Side(r"\(6,\)", x), ""),
            (Side(r"\(2, 3\)", ones(2, 3)), Side(r"\(3, 2\)", ones(3, 2)), ""),
            (Side(r"\(6, 1\)", ones(6, 1)), Side(r"\(6,\)", x), ""),
            (Side(r"\(500000,\)", ones(500_000)), Side(r"\(6,\)", x), ""),
            (Side(r"\(500000,\)", ones(500_000)), Side(r"\(500001,\)", ones(500_001)), ""),
            (Side("", ones(1, 1, 1, 2, 3)), Side("", ones(1, 1, 1, 3, 2)), "shapes differ"),
        ],
        "root": [
            (
                Side("root=0", x, "reduce", {"root": 0}),
                Side("root=1", x, "reduce", {"root": 1}),
                "",
            ),
        ],
        "counts": [
            (scattering(op, counts), scattering(op, counts[::-1]), "counts")
            for op in ("sum", np.add)
        ],
        "structure": [
            structures({"a": x, "b": x}, {"a": x, "c": x}),
            structures([x, x], [x, x, x]),
            structures([[x], x], [x, [x]]),
            structures([ones(2), ones(4)], [ones(4), ones(2)]),
            structures([x, ones(2, dtype="i4")], [x, ones(2, dtype="u4")]),
            structures([x, None], [None, x]),
            structures({0: 1}, [1]),
            structures([], [1]),
            (Side("container", [x]), Side(r"shape \(6,\)", x), ""),
        ],
    }


def disagree(world, odd_rank, odd, usual, also=""):
    """A rank that needs nothing from the other side may finish; its next collective tells it."""
    comm = world.dup()
    side = odd if comm.rank == odd_rank else usual
    arguments = () if side.kind == "barrier" else (side.x,)
    results = []
    with pytest.raises(ucomm.MismatchError) as caught:
        results.append(getattr(comm, side.kind)(*arguments, **side.options, timeout=LIMIT))
        comm.barrier(timeout=LIMIT)
    message = str(caught.value)
    if not (results and "disagreed in an earlier collective" in message):
        lines = dict(re.findall(r"rank (\d+) (called .*\))", message))
        assert len(lines) >= 2 and str(odd_rank) in lines, message
        for rank, line in lines.items():
            assert re.search((odd if int(rank) == odd_rank else usual).shown, line), message
        assert len(set(lines.values())) == 2 or (also and also in message), message
    for result in results:
        assert side.kind in ("reduce", "scan", "exscan"), f"{side.kind} has returned"
        if result is not None:
            assert side.kind != "reduce"
            count = comm.rank + (side.kind == "scan")
            assert count == 1 or odd_rank >= count, "the result has an input that does not match"
            assert_same(result, count * side.x)


def disagree_about(comm, subject):
    for odd, usual, also in disagreements(comm.size)[subject]:
        for odd_rank in 0, comm.size - 1:
            with noting("rank", odd_rank, "calling", odd):
                disagree(comm, odd_rank, odd, usual, also)


@places
@pytest.mark.parametrize("subject", disagreements(2))
def test_every_rank_learns_who_passed_what(job, place, subject):
    job(*place).run(disagree_about, subject)


def on_every_algorithm(comm):
    for kind in REDUCTIONS:
        for name in algorithms(comm, kind):
            comm.set_algorithm(kind, name)
            for length in 6, 100_000:
                odd = Side("int32", ones(length, dtype="i4"), kind)
                with noting(kind, name, length):
                    disagree(comm, 1, odd, Side("float32", ones(length), kind))


@places
def test_every_algorithm_notices(job, place):
    job(*place).run(on_every_algorithm)


def every_source_line(world):
    for blocking, x in (True, ones(6)), (False, ones(6)), (True, [ones(6), 1]):
        comm = world.dup()
        comm.barrier()
        lines = {"max": line_here(3 if blocking else 7), "sum": line_here(5 if blocking else 9)}
        with pytest.raises(ucomm.MismatchError) as caught:
            if blocking and comm.rank == 1:
                comm.allreduce(x, "max")
            elif blocking:
                comm.allreduce(x)
            elif comm.rank == 1:
                request = comm.iallreduce(x, "max")
            else:
                request = comm.iallreduce(x)
            request.wait()
        shown = re.findall(r"rank (\d) called .*op='(\w+)'\) at (.*)", str(caught.value))
        assert str(comm.rank) in [rank for rank, _, _ in shown], caught.value
        assert {op for _, op, _ in shown} == {"max", "sum"}, caught.value
        for rank, op, line in shown:
            assert (op, line) == ("max" if rank == "1" else "sum", lines[op]), caught.value


@places
def test_the_error_shows_the_ranks_source_lines(job, place):
    job(*place).run(every_source_line)


def all_waiting(comm):
    comm.barrier()
    with pytest.raises(ucomm.MismatchError, match=r"(?s)root=\d\) at .*root=\d\) at "):
        comm.bcast(None, root=(comm.rank + 1) % comm.size)


@places
def test_ranks_that_all_wait_for_a_different_root_learn_of_it(job, place):
    job(*place).run(all_waiting)


def aftermath(world):
    comm = world.dup()
    before = comm.iallreduce(ones(50_000))
    disagreeing = comm.iallreduce(ones(3 + comm.rank % 2))
    with pytest.raises(ucomm.MismatchError):
        disagreeing.wait(LIMIT)
    assert_same(before.wait(LIMIT), comm.size * ones(50_000))
    for kind in REDUCTIONS:
        with pytest.raises(ucomm.MismatchError, match="fail from here on"):
            call(comm, kind, ones(6), timeout=LIMIT)
    after, previous = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    assert comm.sendrecv(comm.rank, dest=after, source=previous) == previous
    assert world.allreduce(1) == world.size


@places
def test_only_the_later_collectives_of_that_communicator_fail(job, place):
    job(*place).run(aftermath)


def unlike_values(comm):
    for odd, usual, text in [
        (None, 1, "rank 0 passed a value, but rank 1 passed None"),
        (
            {"loss": None},
            {"loss": 1},
            r"x\['loss'\]: rank 0 passed a value, but rank 1 passed None",
        ),
        (np.ma.ones(1), np.ma.ones(3), r"shape \(3,\), but rank 1 passed .* shape \(1,\)"),
    ]:
        with pytest.raises(ucomm.MismatchError, match=text):
            comm.allreduce(odd if comm.rank == 1 else usual)


@places
def test_values_that_cannot_be_combined_name_their_ranks(job, place):
    job(*place).run(unlike_values)
