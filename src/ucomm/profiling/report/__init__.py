"""Gathers the ranks' records of their calls into a table and a timeline; see docs/profiling.md.

Ranks leave batches in the job's store. A collector takes them out, beside the store if a launcher
was asked for the profile, and otherwise in a process that rank 0 starts.
"""
