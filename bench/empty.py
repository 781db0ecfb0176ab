"""The empty job, timed from outside: `python -m bench.empty LIBRARY RANKS`."""

import sys

import numpy  # noqa: F401  (every real job pays for this import)

if sys.argv[1] == "ucomm":
    import ucomm

    size = ucomm.world().size
else:
    from mpi4py import MPI

    size = MPI.COMM_WORLD.size

if size != int(sys.argv[2]):
    sys.exit(f"{sys.argv[2]} ranks were launched but {size} joined")
