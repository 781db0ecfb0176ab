"""Collective operations: their arguments, tasks and algorithms, on shared memory, UCX or GPUs."""

from ucomm.core.ucx import loader

loader.load()  # the compiled modules from here up cannot be imported without it
