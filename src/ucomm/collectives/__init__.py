"""Collective operations: schedules, their executor, and the shared-memory engine."""

from ucomm.core import ucx_library

ucx_library.load()  # the compiled modules from here up cannot be imported without it
