"""The benchmark: ucomm beside mpi4py on several MPI libraries. See README.md."""
