"""Reductions on two levels, with enough ranks for 16-bit floats to travel as float32."""

import ml_dtypes
import numpy as np
import pytest
from support.reference import (
    REDUCTIONS,
    answer,
    assert_same,
    call,
    each_algorithm,
    noting,
    on_jobs,
    samples,
)

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
EQUAL, UNEQUAL = (8, "shm", "aaaabbbb"), (8, "shm", "abcaabac")
CHUNK = 2**20  # items


def lossy(size, length, dtype):
    """Inputs whose sum loses every term but the first, if each addition is rounded."""
    step = float(ml_dtypes.finfo(dtype).eps)
    return [np.full(length, step / 2 if rank else 1, dtype) for rank in range(size)]


def rounded_once(comm):
    """The sums of these inputs are exact in float32, so their order cannot matter."""
    for dtype in HALVES:
        every_value = np.arange(2**16, dtype=np.uint16).view(dtype)
        cases = [
            ("sum", lossy(comm.size, 67, dtype)),
            ("sum", [every_value] + [np.zeros_like(every_value)] * (comm.size - 1)),
            ("mean", [np.full(9, 60_000, dtype)] * comm.size),
            ("mean", samples(comm.size, (999,), dtype)),
            ("max", samples(comm.size, (31,), dtype)),
            ("sum", samples(comm.size, (0,), dtype)),
        ]
        for kind in REDUCTIONS:
            answers = [answer(kind, op, inputs, comm.rank) for op, inputs in cases]
            for name in each_algorithm(comm, kind):
                for (op, inputs), expected in zip(cases, answers, strict=True):
                    with noting(kind, name, op, dtype, inputs[0].shape), np.errstate(all="ignore"):
                        assert_same(call(comm, kind, inputs[comm.rank], op), expected)


@pytest.mark.lengthy
@on_jobs(EQUAL, UNEQUAL)
def test_16_bit_floats_are_rounded_once_by_every_algorithm(job, place):
    job(*place).run(rounded_once)


def algorithms_used(comm):
    x = np.ones(100, np.float16)
    comm.allreduce(x)
    comm.allreduce(x, reproducible=True)
    comm.scan(x, "mean")
    return {name for name in comm.counters() if name.startswith(("allreduce.", "scan."))}


@pytest.mark.lengthy
@on_jobs(EQUAL)
def test_16_bit_floats_take_two_levels_unless_they_must_keep_order(job, place):
    used = {"allreduce.two_level", "allreduce.gather_fold", "scan.pairwise"}
    assert job(*place).run(algorithms_used) == [used] * 8


def several_chunks(comm):
    length = 2 * CHUNK + 1237
    pattern = (np.arange(length) % 251).astype(np.float32)
    for dtype in np.float16, np.int32:
        x, total = (pattern + comm.rank).astype(dtype), (8 * pattern + 28).astype(dtype)
        strided = np.zeros((length, 2), dtype)[:, 0]
        strided[:] = x
        assert_same(comm.reduce_scatter(strided), np.array_split(total, 8)[comm.rank])
        assert_same(comm.allreduce(x), total)
        assert_same(comm.allreduce(strided, out=strided), total)
        assert_same(comm.allreduce([x[:5], x[5:]]), [total[:5], total[5:]])
        assert_same(comm.allreduce(x, out=x), total)
    assert comm.counters()["allreduce.two_level_ring"] == 8


@pytest.mark.lengthy
@on_jobs(EQUAL, UNEQUAL)
def test_data_of_several_chunks_in_any_layout(job, place):
    job(*place).run(several_chunks)
