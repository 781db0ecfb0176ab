"""ucomm's ``mpiexec``: runs a command line that was written for Open MPI's or MPICH's launcher.

Each option is obeyed as one of those two obeys it, or refused by name. Only those that tune an MPI
library are ignored.
"""
