"""The GPU benchmark, and the check that `scripts/gpu-check` runs."""
