"""The benchmark of parallel files."""
