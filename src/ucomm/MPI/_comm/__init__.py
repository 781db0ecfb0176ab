"""MPI's communicators, groups and topologies."""
