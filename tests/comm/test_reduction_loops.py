"""A call that is repeated in a loop behaves like the first, although it may take a shortcut."""

import weakref

import numpy as np
import pytest
from support.reference import REDUCTIONS, answer, assert_same, call, noting, on_jobs, samples

import ucomm

places = on_jobs((2, "shm"), (3, "shm"), (3, "tcp"))


def repeated(comm):
    for length in 0, 5, 3000:
        inputs = samples(comm.size, (length,), np.int64)
        for kind in REDUCTIONS:
            for op, mode in ("sum", "new"), ("sum", "out"), ("max", "in place"), (np.add, "out"):
                kept = []
                for turn in range(4):
                    parts = [part + turn for part in inputs]
                    expected = answer(kind, "sum" if callable(op) else op, parts, comm.rank)
                    x = parts[comm.rank]
                    if turn == 2 and comm.rank == 1:  # one rank alone leaves the shortcut
                        x = np.repeat(x, 2)[::2]
                    out = None if mode == "new" or expected is None else np.zeros_like(expected)
                    if mode == "in place" and kind != "reduce_scatter":
                        out = x
                    kept.append((call(comm, kind, x, op, out=out), expected))
                with noting(kind, op, mode, length):
                    assert_same(*zip(*kept, strict=True))


@places
def test_each_turn_reduces_its_own_arrays(job, place):
    job(*place).run(repeated)


def lookalikes(comm):
    for _ in range(3):
        for shape, dtype in ((6,), "i4"), ((6,), "u4"), ((2, 3), "i4"), ((3,), "i8"), ((6,), "f4"):
            inputs = samples(comm.size, shape, dtype)
            for op in "min", "max":
                expected = answer("allreduce", op, inputs, comm.rank)
                assert_same(comm.allreduce(inputs[comm.rank], op), expected)
                for root in range(comm.size):
                    result = comm.reduce(inputs[comm.rank], op, root)
                    assert_same(result, expected if comm.rank == root else None)


@places
def test_calls_of_equal_size_are_not_taken_for_each_other(job, place):
    job(*place).run(lookalikes)


def going_wrong(comm):
    memory = np.ones(12)
    x, out = memory[:6], memory[6:]
    for _ in range(3):
        comm.allreduce(x, out=out)
    with pytest.raises(ValueError, match="overlap"):
        comm.allreduce(x, out=memory[3:9])
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        comm.allreduce(x, out=out)

    out = np.zeros(6)
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError) as caught:
            comm.allreduce(2 * x, out=out, timeout=0.01)
        comm.send(None, 1)
        assert caught.value.request.wait() is out
    else:
        if comm.rank == 1:
            comm.recv(0)
        comm.allreduce(2 * x, out=out)
    assert_same(out, np.full(6, 2.0 * comm.size))
    assert_same(comm.allreduce(x, out=out), np.full(6, float(comm.size)))

    with pytest.raises(ucomm.MismatchError, match=r"rank 1 called .*op='max'"):
        comm.allreduce(x, "max" if comm.rank == 1 else "sum", out=out)


@places
def test_a_later_turn_still_notices_misuse_timeouts_and_mismatches(job, place):
    job(*place).run(going_wrong)


def letting_go(comm):
    for _ in range(3):
        x = np.ones(4)
        arrays = [weakref.ref(x), weakref.ref(comm.allreduce(x))]
        del x
        comm.barrier()
        assert [array() for array in arrays] == [None, None]


@places
def test_no_array_is_kept_between_turns(job, place):
    job(*place).run(letting_go)


def alternating(comm):
    comm.set_algorithm("allreduce", "ring")
    comm.barrier()
    for turn in range(6):
        comm.allreduce(np.ones(4), reproducible=turn % 2 == 0)
    return comm.counters().get("allreduce.ring")


@on_jobs((3, "shm"), (3, "tcp"))
def test_reproducible_counts_for_its_own_turn_alone(job, place):
    assert job(*place).run(alternating) == [3, 3, 3]
