"""Collective operations: schedules, their executor, and the shared-memory engine."""
