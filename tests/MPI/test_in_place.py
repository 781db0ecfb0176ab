"""Reduce_scatter in place writes each rank's share over input that other ranks still need."""

import tracemalloc

import numpy as np
import pytest
from support.ranks import front
from support.reference import assert_same, each_algorithm, noting, on_jobs


def shares_over_the_input(native):
    MPI, comm = front(native)
    every_other = MPI.INT64_T.Create_resized(0, 16).Commit()
    for name in each_algorithm(native, "reduce_scatter"):
        for unit in 3, 700, 200_001:  # inline, in one slot, and in several chunks
            for counts in [unit] * 3, [1, 3 * unit, unit], [0, unit, 2 * unit]:
                counts += [unit] * (comm.size - 3)
                start, own = sum(counts[: comm.rank]), counts[comm.rank]
                items = np.arange(sum(counts))
                expected = items + comm.rank
                expected[:own] = comm.size * items[start : start + own] + sum(range(comm.size))
                for step, datatype in (1, MPI.INT64_T), (2, every_other):
                    x = np.repeat(items + comm.rank, step)
                    comm.Reduce_scatter(MPI.IN_PLACE, [x, len(items), datatype], counts)
                    with noting(name, counts, step):
                        assert_same(x[::step], expected)


@pytest.mark.lengthy
@on_jobs((3, "shm"), (4, "shm", "abaa"))
def test_each_algorithm_gives_the_share_and_leaves_the_rest(job, place):
    job(*place).run(shares_over_the_input)


def memory_taken(native):
    MPI, comm = front(native)
    x = np.ones(3 << 18)
    comm.Barrier()
    tracemalloc.start()
    try:
        comm.Reduce_scatter_block(MPI.IN_PLACE, x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes // 8
    finally:
        tracemalloc.stop()
    assert (x[: 1 << 18] == 3).all()


def test_the_input_is_not_copied(job):
    job(3, "shm").run(memory_taken)
