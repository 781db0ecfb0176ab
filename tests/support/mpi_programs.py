"""Runs the programs that suit both mpi4py and ucomm.MPI. Each returns a list of plain data."""

import pickle
import sys
from pathlib import Path

from support import mpi_traffic  # noqa: F401  which adds its cases
from support.mpi_objects import CASES


def compare(comm, folder, name):
    from ucomm import MPI

    recorded = pickle.loads(Path(folder, str(comm.rank)).read_bytes())[name]
    assert recorded, "the program found nothing"
    for ours, theirs in zip(CASES[name](MPI), recorded, strict=True):
        assert ours == theirs, f"ucomm.MPI gave {ours!r:.2000}\nbut mpi4py {theirs!r:.2000}"


if __name__ == "__main__":
    from mpi4py import MPI

    results = {name: program(MPI) for name, program in CASES.items()}
    Path(sys.argv[1], str(MPI.COMM_WORLD.rank)).write_bytes(pickle.dumps(results))
