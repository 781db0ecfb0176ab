"""Merges the ranks' call records into the ``--stats`` table and the ``--trace`` timeline.

Each rank puts batches of records in the job's store, and a collector takes them out. The collector
is a thread of the launcher if that was asked for the profile, and otherwise a process that rank 0
starts. See docs/profiling.md.
"""
