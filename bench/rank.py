"""The program that each rank runs: `python -m bench.rank FOLDER`.

Each rank reads cases from its own pipe in the folder, and sleeps in between. For each case, rank 0
writes a line of measurements to the pipe `results`. A first, empty one says that the job is up.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from bench.cases import Case
from bench.library import Library
from bench.measure import Settings, measure
from bench.results import Measurement


def _join(name: str) -> Library:
    # The peers' environments lack ucomm.
    if name == "ucomm":
        from bench.library_ucomm import UcommLibrary

        return UcommLibrary()
    from bench.library_mpi4py import Mpi4pyLibrary

    return Mpi4pyLibrary()


def main(folder: Path) -> None:
    """Measure the cases that arrive, until the pipe is closed."""
    plan = json.loads((folder / "plan.json").read_text())
    library, settings = _join(plan["library"]), Settings(**plan["settings"])
    if library.size != plan["ranks"]:
        raise RuntimeError(f"{plan['ranks']} ranks were launched but {library.size} joined")
    with (folder / str(library.rank)).open() as cases, (folder / "results").open("w") as results:

        def answer(measurements: list[Measurement]) -> None:
            library.barrier()  # the next contender gets the cores only when all have finished
            if library.rank == 0:
                print(json.dumps(list(map(asdict, measurements))), file=results, flush=True)

        answer([])
        for line in cases:
            answer(list(measure(library, Case(**json.loads(line)), plan["broken"], settings)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
