"""MPI's windows."""
