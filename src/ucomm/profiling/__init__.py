"""Times the public calls of a rank, when a profile is asked for; see docs/profiling.md."""
