"""MPI's collectives and reduction operations."""
