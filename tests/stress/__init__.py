"""Seeded random programs with kills and pauses. `scripts/stress --help` lists the options."""
