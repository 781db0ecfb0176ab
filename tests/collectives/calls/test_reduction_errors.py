"""Bad input to a reduction raises a clear error, writes nothing, and spoils nothing."""

import threading

import numpy as np
import pytest
from support.ranks import on_ranks
from support.reference import REDUCTIONS, UFUNCS, assert_same, call, noting, on_jobs, suits

import ucomm

places = on_jobs((3, "shm"), (3, "tcp"))


def read_only(array):
    return np.lib.stride_tricks.as_strided(array, writeable=False)


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


class Nameless:
    def __repr__(self):
        return "nameless"


def bad_calls(comm, memory):
    """``(error, part of its message, call)``. All the arrays lie in ``memory``."""
    x, out = memory[:6], memory[6:12]
    ints = x.view(np.int64)
    for kind in [*REDUCTIONS, *[f"i{kind}" for kind in REDUCTIONS]]:
        for error, text, payload, op in [
            (ValueError, "no op 'total'.*sum, prod", x, "total"),
            (TypeError, "a name or a function, not 0", x, 0),
            (TypeError, "function sum does not combine two", x, sum),
            (TypeError, "function max does not combine two", x, np.max),
            (TypeError, "'mean' does not suit an array of int64", ints, "mean"),
            (TypeError, "does not suit an array of <U2", x.view("U2"), "sum"),
            (TypeError, "does not suit an array of datetime64", x.view("M8[s]"), "max"),
        ]:
            yield error, text, lambda args=(kind, payload, op): call(comm, *args)

    for dtype in map(np.dtype, "?bLefdgFG"):
        for op in UFUNCS:
            if not suits(op, dtype):
                arguments = np.zeros(3, dtype), op
                yield TypeError, f"{op!r} does not suit", lambda a=arguments: comm.allreduce(*a)

    for error, text, payload, op, target in [
        (TypeError, "dtype float64, but out has int64", x, "sum", out.view(np.int64)),
        (ValueError, r"shape \(6,\), but out has \(5,\)", x, "sum", out[:5]),
        (ValueError, r"shape \(5,\), but out has \(6,\)", x[:5], "sum", out),
        (ValueError, r"but out has \(2, 3\)", x, "sum", out.reshape(2, 3)),
        (ValueError, "read-only", x, "sum", read_only(out)),
        (ValueError, "read-only", x, np.add, read_only(out)),
        (ValueError, "share memory", x, "sum", np.lib.stride_tricks.as_strided(out, (6,), (0,))),
        (ValueError, "overlap", x, "sum", memory[1:7]),
        (ValueError, "overlap", x, "sum", x[::-1]),
        (ValueError, "overlap", x, np.add, memory[1:7]),
        (TypeError, "writable array", x, "sum", [out]),
        (TypeError, "cannot fill out", 1.0, "sum", out[:1]),
        (TypeError, "'band' does not suit a float", 1.0, "band", None),
        (TypeError, "'min' does not suit a complex", 1j, "min", None),
        (TypeError, "'mean' does not suit an array of int64", np.ma.array(ints), "mean", None),
        (TypeError, "pickle", threading.Lock(), "sum", None),
        (TypeError, "pickle", [x, threading.Lock()], "sum", [out, None]),
        (TypeError, r"float64.*\['b'\]\[0\]", {"a": ints, "b": [x]}, "band", None),
        (ValueError, "same keys and lengths", [x], "sum", [out, out]),
        (ValueError, "same keys and lengths", {"a": x}, "sum", {"b": out}),
        (ValueError, "same keys and lengths", {0: x}, "sum", [out]),
        (ValueError, "same keys and lengths", [x], "sum", out),
        (TypeError, "out has None where x has an array", [x], "sum", [None]),
        (TypeError, "x is None.*cannot fill out", [None], "sum", [out]),
        (ValueError, r"read-only.*\[1\]", [x[:3], x[3:]], "sum", [out[:3], read_only(out[3:])]),
        (ValueError, r"out\[0\] and out\[1\] overlap", [x[:3], x[3:]], "sum", [out[:3], out[2:5]]),
        (ValueError, "overlap", [x[:3], x[3:]], "sum", [x[3:], x[:3]]),
        (ValueError, "contain itself", containing_itself(), "sum", None),
        (TypeError, "key nameless does not equal a copy", {Nameless(): x}, "sum", None),
        (TypeError, "keys of a dict must pickle", {threading.Lock(): x}, "sum", None),
        (ValueError, "several keys that are NaN", {float("nan"): x, float("nan"): x}, "sum", None),
    ]:
        for method in comm.allreduce, comm.iscan:
            yield error, text, lambda m=method, a=(payload, op), t=target: m(*a, out=t)

    for error, text, root in [
        (ValueError, "root is 3, but the ranks are 0 to 2", 3),
        (ValueError, "root is -1", -1),
        (TypeError, "root must be an integer", 1.0),
    ]:
        yield error, text, lambda root=root: comm.reduce(x, root=root, out=out)

    for error, text, payload, options in [
        (ValueError, "add up to 5, but x has 6 rows", x, {"counts": [1, 2, 2]}),
        (ValueError, "must have 3 entries, but has 2", x, {"counts": [3, 3]}),
        (ValueError, r"counts\[1\] is -1", x, {"counts": [4, -1, 3]}),
        (ValueError, "counts", x, {"counts": [2**63 - 1, 2**63 - 1, 8]}),
        (TypeError, "must be an integer", x, {"counts": [2.0, 2.0, 2.0]}),
        (ValueError, "no axes", x[0, ...], {}),
        (TypeError, "got a list", [x, x, x], {}),
        (ValueError, r"part has shape \(2,\), but out has \(6,\)", x, {"out": out}),
        (ValueError, r"part has shape \(2,\), but out has \(6,\)", x, {"out": out, "op": np.add}),
        (ValueError, r"but out has \(\)", x, {"out": out[0, ...]}),
        (TypeError, "but out has int64", x, {"out": out[:2].view(np.int64)}),
        (ValueError, "without being this rank's part", x, {"out": x[1:3]}),
    ]:
        yield error, text, lambda x=payload, options=options: comm.reduce_scatter(x, **options)

    yield ValueError, "timeout", lambda: comm.allreduce(x, out=out, timeout=-1)
    yield TypeError, "timeout", lambda: comm.barrier(timeout="soon")


def refusals(comm):
    memory = np.arange(12.0)
    for turn in range(comm.size):  # alone, so that a call which had started could not finish
        if comm.rank == turn:
            for error, text, bad_call in bad_calls(comm, memory):
                with noting(text), pytest.raises(error, match=text):
                    bad_call()
                assert_same(memory, np.arange(12.0))
        comm.sendrecv(None, dest=(comm.rank + 1) % 3, source=(comm.rank - 1) % 3)
    assert_same(comm.allreduce(memory), 3 * np.arange(12.0))


@places
def test_misuse_is_refused_before_anything_is_sent_or_written(job, place):
    job(*place).run(refusals)


def late_errors(comm):
    out = np.zeros(6, np.float32)
    for error, text, bad_call in [
        (ZeroDivisionError, "by zero", lambda: comm.allreduce(0, lambda a, b: a / b)),
        (TypeError, "'prod' does not suit the values", lambda: comm.allreduce("a", "prod")),
        (TypeError, r"x\['name'\]: op 'prod'", lambda: comm.allreduce({"name": "a"}, "prod")),
        (TypeError, "float64, but out has float32", lambda: comm.allreduce(out, widen, out=out)),
        (ValueError, "6 rows, but op returned", lambda: comm.reduce_scatter(out, np.append)),
    ]:
        with pytest.raises(error, match=text):
            bad_call()
        assert not out.any()
        assert comm.allreduce(1) == comm.size


def widen(first, second):
    return first + second + np.ones(len(first))


@places
def test_an_op_that_fails_leaves_the_communicator_working(job, place):
    job(*place).run(late_errors)


def unwanted_out(comm):
    out = np.zeros(2)
    if comm.reduce(np.ones(2), root=1, out=out if comm.rank == 1 else "unused") is None:
        assert comm.rank != 1
    assert out.tolist() == [3 * (comm.rank == 1)] * 2


def test_out_is_ignored_on_ranks_without_a_result(job):
    job(3).run(unwanted_out)


def freed(comm):
    comm.free()
    for kind in REDUCTIONS:
        with pytest.raises(ucomm.ClosedError, match="freed"):
            call(comm, kind, np.ones(3))


def test_a_freed_communicator_refuses_reductions(job):
    job(3).run(freed)


@on_ranks(1, ["shm"])
def test_one_overlap_is_found_among_many_arrays_in_any_order(comm):
    memory = np.zeros(402)
    for count in 2, 5, 17, 200:
        starts = 2 * np.random.default_rng(count).permutation(count)
        for start in starts[starts < 2 * (count - 1)]:
            arrays = [memory[first : first + 2 + (first == start)] for first in starts]
            with pytest.raises(ValueError, match="overlap"):
                comm.allreduce(arrays, out=arrays)
