"""One rank of one contender: ``FOLDER CONTENDER MEMORY RANKS BYTES...``.

Rank 0 appends a line of JSON to FOLDER/results for each size, so a crash loses only the rest.
"""

import json
import math
import sys
from pathlib import Path
from timeit import timeit

import numpy as np

from bench.gpu.libraries import LIBRARIES, Absent, Library
from bench.gpu.machine import is_simulated
from bench.gpu.memory import Cuda, Floats, Host

SAMPLES = 7
SAMPLE_SECONDS = 0.05
WARM_UP_CALLS = 3


def _values(count: int, rank: int, seed: int) -> Floats:
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, rank]).integers(1, 1000, count, np.int16).astype(np.float32)


def is_right(library: Library, count: int, seed: int) -> bool:
    """Make one call with new values, and compare every item on every rank."""
    library.write_input(_values(count, library.rank, seed))
    library.call()
    expected = sum(_values(count, rank, seed) for rank in range(library.size))
    return library.maximum(float(not np.array_equal(library.read_result(), expected))) == 0


def _seconds_per_call(library: Library, calls: int) -> float:
    library.maximum(0.0)
    return library.maximum(timeit(library.call, number=calls)) / calls


def _samples(library: Library) -> list[float]:
    calls = math.ceil(SAMPLE_SECONDS / _seconds_per_call(library, WARM_UP_CALLS))
    return [_seconds_per_call(library, calls) for _ in range(SAMPLES)]


def main(folder: str, contender: str, memory: str, ranks: str, *sizes: str) -> None:
    def record(**fields: object) -> None:
        with open(Path(folder, "results"), "a") as file:
            file.write(json.dumps(fields) + "\n")

    try:
        library = LIBRARIES[contender](Cuda() if memory == "cuda" else Host(), Path(folder))
    except Absent as reason:
        record(absent=str(reason))
        return
    if library.size != int(ranks):
        sys.exit(f"the job has {library.size} of {ranks} ranks; is mpiexec of another MPI library?")
    # The simulated driver's speed means nothing, so it gets no samples.
    simulated = library.memory.on_device and is_simulated()
    for nbytes in map(int, sizes):
        count = nbytes // 4
        library.allocate(count)
        right = is_right(library, count, seed=0)
        samples = [] if simulated else _samples(library)
        right &= is_right(library, count, seed=1)
        if library.rank == 0:
            record(nbytes=nbytes, samples=samples, right=right, version=library.version)
    library.leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
