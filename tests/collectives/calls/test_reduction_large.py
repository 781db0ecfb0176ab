"""Reductions of arrays that fill much of the memory."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.reference import on_jobs

MIB = 2**20
PERIOD = 251  # a prime, so that a misplaced chunk shows


def memory_status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_blocks(x):
    """Views of ``x`` that all start at a multiple of the period."""
    return [x[start : start + 1024 * PERIOD] for start in range(0, len(x), 1024 * PERIOD)]


def reduce_in_place(comm, x):
    """Returns how many more bytes were resident at the peak of the call than before it."""
    dtype = x.dtype.type
    pattern = np.tile(np.arange(PERIOD).astype(dtype), 1024)
    own, total = pattern * dtype(comm.rank + 1), pattern * dtype(3)
    for block in in_blocks(x):
        block[:] = own[: len(block)]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = memory_status("VmRSS")
    assert comm.allreduce(x, out=x) is x
    peak = memory_status("VmHWM")
    assert all(np.array_equal(block, total[: len(block)]) for block in in_blocks(x))
    return peak - before


def huge(comm):
    memory = np.empty(2**31 + 1001, np.int8)
    return [reduce_in_place(comm, x) for x in (memory[: 1024 * MIB].view(np.float32), memory)]


@pytest.mark.slow
@on_jobs((2, "shm"), (2, "tcp"))
def test_1_gib_and_over_2_to_the_31_items_in_place_need_little_more_memory(job, place):
    assert np.max(job(*place).run(huge)) < 64 * MIB
