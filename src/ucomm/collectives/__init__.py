"""Collective operations: schedules, their executor, and the shared-memory engine."""

from ucomm.core.ucx import loader

loader.load()  # the compiled modules from here up cannot be imported without it
