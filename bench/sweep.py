"""The cases of `--sweep`: a fixed selection from every operation, size, rank count and dtype.

The selection is a Latin square. Each operation meets each size once, and a step to the next
operation or size moves on to the next rank count and dtype.
"""

from bench.cases import FRONT_CASES, KIB, MIB, Case, gradient_cases

RANKS = (2, 3, 4)
DTYPES = ("float32", "float64", "float16", "int64")
SIZES = (8, 56, 400, 4 * KIB, 24_000, 200_000, MIB, 6_000_000, 64 * MIB)
LARGEST_PART = 16 * MIB  # where a buffer has a part for each peer: 64 MiB on 4 ranks
SMALLEST_FRESH = 24_000  # smaller calls are too short to be timed one by one

_WHOLE = ("oneway", "sendrecv", "bcast", "reduce", "allreduce", "scan", "exscan")
_IN_PARTS = (
    *("reduce_scatter", "reduce_scatterv", "gather", "gatherv", "scatter", "scatterv"),
    *("allgather", "allgatherv", "alltoall", "alltoallv", "alltoallw"),
    *("neighbor_allgather", "neighbor_allgatherv"),
    *("neighbor_alltoall", "neighbor_alltoallv", "neighbor_alltoallw"),
)
COPIES = ("copy", "copy_on_each")  # no communication: one rank copies an array, or all do at once
SMALL_ALLREDUCES = [size for size in SIZES if size <= 4 * KIB]
LARGE_ALLREDUCES = [4 * MIB, 64 * MIB]


def balanced(ranks: int) -> list[Case]:
    """The cases over which the geometric means are taken."""
    cases = [Case("barrier", 0, ranks)]
    for row, operation in enumerate((*_WHOLE, *_IN_PARTS)):
        for column, size in enumerate(SIZES):
            step = row + column
            if ranks == (2 if operation == "oneway" else RANKS[step % len(RANKS)]):
                nbytes = size if operation in _WHOLE else min(size, LARGEST_PART)
                fresh = size >= SMALLEST_FRESH and (row // len(DTYPES) + column) % 2 == 1
                dtype = DTYPES[step % len(DTYPES)]
                cases.append(Case(operation, nbytes, ranks, dtype=dtype, fresh=fresh))
    return cases


def sweep_cases(ranks: int, transport: str) -> list[Case]:
    """The balanced cases, and in shared memory those that have measures of their own."""
    cases = balanced(ranks)
    if transport == "shm":
        cases += [Case("allreduce", size, ranks) for size in SMALL_ALLREDUCES + LARGE_ALLREDUCES]
        if ranks == 2:
            cases += [Case(name, size, 2) for size in reversed(SIZES) for name in COPIES]
            cases += FRONT_CASES
        cases += [Case("allreduce", 4 * MIB, ranks, fresh=True), *gradient_cases(ranks)]
    return list(dict.fromkeys(cases))
