"""The program that each rank runs: `python -m bench.rank FOLDER`.

It reads the folder's `plan.json`. Rank 0 adds measurements to `results.jsonl` as they are made,
so those before a crash or a time-out survive.
"""

import json
import sys
from pathlib import Path

from bench.cases import Case
from bench.library import Library
from bench.measure import measure


def _join(name: str) -> Library:
    # Each environment holds only one of the two.
    if name == "ucomm":
        from bench.library_ucomm import UcommLibrary

        return UcommLibrary()
    from bench.library_mpi4py import Mpi4pyLibrary

    return Mpi4pyLibrary()


def main(folder: Path) -> None:
    """Carry out the plan."""
    plan = json.loads((folder / "plan.json").read_text())
    library = _join(plan["library"])
    for case in (Case(**fields) for fields in plan["cases"]):
        if library.size != case.ranks:
            raise RuntimeError(f"{case.ranks} ranks were launched but {library.size} joined")
        for measurement in measure(library, case, plan["broken"], plan["each_algorithm"]):
            if library.rank == 0:
                with (folder / "results.jsonl").open("a") as results:
                    print(measurement.to_json(), file=results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
