"""One rank of one contender: ``FOLDER CONTENDER MEMORY RANKS BYTES...``.

Rank 0 appends a line of JSON to FOLDER/results for each cell, so a crash loses only the rest.
"""

import json
import math
import sys
from pathlib import Path

from bench.gpu.contenders import CONTENDERS
from bench.gpu.libraries import Absent, Library
from bench.gpu.memory import Cuda, Host

SAMPLES = 7
SAMPLE_SECONDS = 0.05
WARM_UP_CALLS = 3


def _is_right_everywhere(library: Library, count: int, seed: int) -> bool:
    return library.maximum(float(not library.is_right(count, seed))) == 0


def _seconds_per_call(library: Library, calls: int) -> float:
    library.maximum(0.0)
    return library.maximum(library.seconds(calls)) / calls


def _samples(library: Library) -> list[float]:
    first = _seconds_per_call(library, WARM_UP_CALLS)
    if library.memory.is_simulated:  # whose speed means nothing
        return []
    calls = library.own_calls or math.ceil(SAMPLE_SECONDS / first)
    return [_seconds_per_call(library, calls) for _ in range(SAMPLES)]


def main(folder: str, contender: str, place: str, ranks: str, *sizes: str) -> None:
    def record(**fields: object) -> None:
        with open(Path(folder, "results"), "a") as file:
            file.write(json.dumps(fields) + "\n")

    memory = Cuda() if place == "cuda" else Host()
    for row, kind in CONTENDERS[contender].items():
        try:
            library = kind(memory, Path(folder))
        except Absent as reason:
            record(row=row, absent=str(reason))
            continue
        if library.size != int(ranks):
            sys.exit(f"the job has {library.size} of {ranks} ranks; is mpiexec of another MPI?")
        chosen = list(map(int, sizes))
        if library.own_bytes:  # no more than twice the largest, so that a quick run stays quick
            chosen = [min(library.own_bytes, 2 * max(chosen))]
        for nbytes in chosen:
            count = library.allocate(nbytes // 4)
            right = _is_right_everywhere(library, count, seed=0)
            samples = _samples(library)
            right &= _is_right_everywhere(library, count, seed=1)
            if library.rank == 0:
                cell = {"nbytes": nbytes, "samples": samples, "right": right}
                record(row=row, **cell, version=library.version, alone=bool(library.own_bytes))
        library.leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
