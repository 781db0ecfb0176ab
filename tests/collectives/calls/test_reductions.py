"""Reductions of plain arrays, on every algorithm, against NumPy."""

import random
import time

import ml_dtypes
import numpy as np
import pytest
from support.reference import (
    ORDERED,
    REDUCTIONS,
    UFUNCS,
    algorithms,
    answer,
    assert_same,
    call,
    each_algorithm,
    each_path,
    noting,
    on_jobs,
    rounding,
    samples,
    suits,
)

import ucomm

KIB = 1024
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
DTYPES = [*map(np.dtype, "?bhilBHILfdgFDG"), *HALVES]

SHM, TCP, HOSTS = (3, "shm"), (3, "tcp"), (4, "shm", "abaa")
few_places = on_jobs(SHM, TCP, HOSTS)
all_places = on_jobs((1, "shm"), (2, "shm"), (2, "tcp"), SHM, TCP, HOSTS)


def check(comm, kind, op, inputs, epsilons=0, **options):
    expected = answer(kind, op, inputs, comm.rank, options.get("counts"))
    with noting(kind, op, inputs[0].dtype, inputs[0].shape, options):
        assert_same(call(comm, kind, inputs[comm.rank], op, **options), expected, epsilons)


def check_every_path(comm, cases):
    """Each case is ``(op, inputs, epsilons)``."""
    for kind in REDUCTIONS:
        answers = [answer(kind, op, inputs, comm.rank) for op, inputs, _ in cases]
        for name in each_algorithm(comm, kind):
            for (op, inputs, epsilons), expected in zip(cases, answers, strict=True):
                with noting(kind, name, op, inputs[0].dtype, inputs[0].shape):
                    assert_same(call(comm, kind, inputs[comm.rank], op), expected, epsilons)


def every_op_and_dtype(comm):
    cases = []
    for dtype in DTYPES:
        inputs = samples(comm.size, (67,), dtype)
        for op in UFUNCS:
            if suits(op, dtype):
                cases.append((op, inputs, 0 if op in ("min", "max") else rounding(comm.size)))
    check_every_path(comm, cases)


@pytest.mark.slow
@all_places
def test_every_op_on_every_dtype_that_it_suits(job, place):
    job(*place).run(every_op_and_dtype)


def special_values(comm):
    """Every rank meets every special value of every other rank, in some item."""
    specials = np.array([np.nan, np.inf, -np.inf, 0.0, 2.0])
    grids = np.meshgrid(*[specials] * comm.size)
    cases = [
        (op, [grid.ravel().astype(dtype) for grid in grids], 0)
        for dtype in [*HALVES, np.float32, np.float64, np.longdouble]
        for op in ("min", "max", "sum", "prod")
    ]
    check_every_path(comm, cases)


@pytest.mark.lengthy
@few_places
def test_nan_and_infinity_propagate_as_in_numpy(job, place):
    job(*place).run(special_values)


def halves_round_once(comm):
    # The float32 case shows that the algorithm is in force; those that cannot round once give way.
    cases = [("sum", samples(comm.size, (5,), np.float32), rounding(comm.size))]
    for dtype in HALVES:
        step = float(ml_dtypes.finfo(dtype).eps)
        # Rounding after each addition would drop every half step, and overflow the mean.
        lossy = [np.full(20_000, step / 2 if rank else 1, dtype) for rank in range(comm.size)]
        cases += [
            ("sum", lossy, 0),
            ("mean", [np.full(9, 60_000, dtype)] * comm.size, 0),
            ("mean", samples(comm.size, (999,), dtype), 0),
        ]
    check_every_path(comm, cases)


@pytest.mark.lengthy
@on_jobs((2, "tcp"), SHM, TCP, HOSTS, (7, "shm"))
def test_16_bit_floats_are_rounded_once_whichever_algorithm_is_asked_for(job, place):
    job(*place).run(halves_round_once)


def around(*boundaries):
    return [boundary + offset for boundary in boundaries for offset in (-1, 0, 1)]


def sizes(comm, lengths, dtype):
    for length in lengths:
        inputs = samples(comm.size, (length,), dtype)
        check(comm, "allreduce", "sum", inputs)  # by the table's algorithm
        check_every_path(comm, [("sum", inputs, 0)])


@on_jobs((2, "shm"), SHM, TCP, HOSTS)
def test_sizes_around_cells_chunks_slots_and_thresholds(job, place):
    size = place[0]
    small = [0, 1, 2, 3, size + 1, *around(64 * size, 512, 984, 2 * KIB)]
    chunks = around(16 * KIB, 16 * KIB * size, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB)
    job(*place).run(sizes, small + chunks, np.uint8)


@pytest.mark.lengthy
@on_jobs(SHM, TCP, HOSTS)
def test_sizes_around_the_window(job, place):
    job(*place).run(sizes, around(4096 * KIB // 8), np.int64)


@on_jobs((2, "shm"))
def test_sizes_that_bypass_the_cache(job, place):
    job(*place).run(sizes, [16384 * KIB // 8 + 3], np.int64)


def shapes(comm):
    forms = (0,), (0, 3), (3, 0), (1, 1), (2, 1, 3), (2,) * 9
    check_every_path(comm, [("sum", samples(comm.size, shape, np.int32), 0) for shape in forms])
    for kind in "allreduce", "reduce", "scan", "exscan":
        for _ in each_algorithm(comm, kind):
            check(comm, kind, "sum", samples(comm.size, (), np.int32))


@on_jobs((1, "shm"), SHM, TCP, HOSTS, (7, "shm"), (7, "tcp"))
def test_empty_and_0_d_arrays_and_fewer_items_than_ranks(job, place):
    job(*place).run(shapes)


def uneven_counts(comm):
    others = comm.size - 1
    for counts in (
        [0] * comm.size,
        [5] + [0] * others,
        [0] * others + [70_000],
        [rank % 2 * 4001 + rank for rank in range(comm.size)],
        [1] + [300_000 // rank for rank in range(1, comm.size)],  # some run out of windows early
    ):
        inputs = samples(comm.size, (sum(counts), 2), np.int32)
        for _ in each_algorithm(comm, "reduce_scatter"):
            check(comm, "reduce_scatter", "sum", inputs, counts=np.array(counts))


@all_places
def test_reduce_scatter_takes_uneven_and_zero_counts(job, place):
    job(*place).run(uneven_counts)


def cancelling(size, length):
    """Floats whose sum depends on the order of its terms in most items."""
    generator = np.random.default_rng(5)
    numbers = generator.normal(size=(size, length)) * 10.0 ** generator.integers(-3, 4, (size, 1))
    return list(numbers.astype(np.float32))


def bits_under_delays(comm):
    delays = random.Random()
    results = {}
    for length in 100, 50_000:
        x = cancelling(comm.size, length)[comm.rank]
        for kind, name in each_path(comm):
            runs = set()
            for _ in range(3):
                time.sleep(delays.random() / 500)
                runs.add(b"" if (result := call(comm, kind, x)) is None else result.tobytes())
            assert len(runs) == 1, f"{kind} by {name} varies"
            if kind == "allreduce":
                results[name, length] = runs.pop()
    return results


@pytest.mark.lengthy
@on_jobs((4, "shm"), (4, "tcp"), (7, "shm", "aababbb"))
def test_all_ranks_and_runs_get_the_same_bits_whoever_comes_late(job, place):
    first, *others = job(*place).run(bits_under_delays)
    assert all(results == first for results in others)


def reproducible(comm):
    whole = cancelling(comm.size, 150_000)
    assert not np.array_equal(sum(whole), sum(reversed(whole)))
    for kind in REDUCTIONS:
        for name in [None, *algorithms(comm, kind)]:
            comm.set_algorithm(kind, name)
            for length in 7, 3000, 150_000:
                with noting(name):
                    check(comm, kind, "mean", [x[:length] for x in whole], reproducible=True)
            fused = call(comm, "allreduce", [whole[comm.rank][:99]], reproducible=True)
            assert_same(fused, [sum(whole)[:99]])
    return {key.partition(".")[2] for key in comm.counters() if key.startswith(REDUCTIONS)}


@on_jobs((4, "shm"), (4, "tcp"), HOSTS, (7, "shm", "aababbb"))
def test_reproducible_gives_the_rank_ordered_bits_at_any_size_anywhere(job, place):
    assert job(*place).run(reproducible)[0] <= set(ORDERED)


def outstanding_together(comm):
    comms = [comm, comm.dup()]
    pending = []
    for index in range(150):  # more than there are cells
        kind, dtype = REDUCTIONS[index % 5], [np.int32, HALVES[0], np.uint8][index % 3]
        inputs = samples(comm.size, (40_000 if index % 7 == 0 else index,), dtype)
        request = call(comms[index % 4 == 0], f"i{kind}", inputs[comm.rank])
        pending.append((request, answer(kind, "sum", inputs, comm.rank)))
        pending.append((comms[index % 2].ibarrier(), None))
    random.Random(comm.rank).shuffle(pending)
    for request, expected in pending:
        assert_same(request.wait(), expected)


@pytest.mark.lengthy
@all_places
def test_nonblocking_reductions_may_be_waited_for_in_any_order(job, place):
    job(*place).run(outstanding_together)


def barrier_holds(comm):
    for _ in each_algorithm(comm, "barrier"):
        for late in range(comm.size):
            if comm.rank == late:
                for _ in range(comm.size - 1):
                    comm.recv(ucomm.ANY, "still waiting")
                comm.barrier()
            else:
                request = comm.ibarrier()
                with pytest.raises(ucomm.TimeoutError):
                    request.wait(timeout=0.01)
                comm.send(None, late, "still waiting")
                assert request.wait() is None


@pytest.mark.lengthy
@on_jobs((2, "shm"), SHM, TCP, HOSTS, (7, "shm", "aababbb"))
def test_a_barrier_holds_every_rank_until_the_last_one_comes(job, place):
    job(*place).run(barrier_holds)
