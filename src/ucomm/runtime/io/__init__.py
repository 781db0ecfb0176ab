"""Parallel files: the layer below ``MPI.File``, ``comm.save`` and ``comm.load``."""
