"""Runs mpi4py's own test suite, unedited, on ucomm.MPI."""
