"""MPI-style communication for Python, built directly on UCX."""
