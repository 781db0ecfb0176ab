"""Chooses a communicator's GPU route from where its ranks' GPUs are."""

import enum
import os
from collections.abc import Sequence
from typing import NamedTuple

from ucomm._util.format import warn
from ucomm.core.cuda.nccl import nccl

MAX_RANKS_PER_GPU = 128
"""The most ranks on one GPU that can use CUDA IPC: a reduction kernel takes no more inputs."""


class Route(enum.IntEnum):
    """How a collective on device arrays runs."""

    MESSAGES = 0
    """The host's algorithms, over UCX."""
    CUDA_IPC = 1
    """All ranks share one GPU, and rank 0's kernels work on their arrays."""
    NCCL = 2
    """Each rank has a GPU of its own."""


class GpuLocation(NamedTuple):
    """Which GPU a rank uses, and what it can do with it."""

    gpu: str
    """Its UUID and host. As in NCCL, a different ``NCCL_HOSTID`` counts as a different host."""
    ordinal: int
    process: int
    has_flags: bool
    """Whether its streams can wait for flags in host memory, which both GPU routes need."""


def locate_gpu(uuid: bytes, host: int, ordinal: int, process: int, has_flags: bool) -> GpuLocation:
    """Describe this rank's GPU."""
    gpu = f"{uuid.hex()} {host} {os.environ.get('NCCL_HOSTID', '')}"
    return GpuLocation(gpu, ordinal, process, has_flags)


def warn_of_accidental_sharing(locations: Sequence[GpuLocation]) -> None:
    """Warn if two ranks reach one GPU by different ordinals.

    They probably meant different GPUs, but ``--gpus`` has rotated each rank's numbering.
    """
    first: dict[str, int] = {}
    for rank, location in enumerate(locations):
        other = first.setdefault(location.gpu, rank)
        if locations[other].ordinal != location.ordinal:
            warn(
                f"ranks {other} and {rank} share one GPU, as their devices "
                f"{locations[other].ordinal} and {location.ordinal}. With --gpus each rank's own "
                "GPU is its device 0, so select that or none; set_device(comm.local_rank) is for "
                "jobs without --gpus."
            )
            return


def choose(locations: Sequence[GpuLocation]) -> Route:
    """Return the route for ranks on these GPUs. NCCL refuses ranks that share one."""
    gpus = len({location.gpu for location in locations})
    if not all(location.has_flags for location in locations):
        return Route.MESSAGES
    if gpus == 1 and len(locations) <= MAX_RANKS_PER_GPU:
        return Route.CUDA_IPC
    return Route.NCCL if gpus == len(locations) and nccl.load() else Route.MESSAGES
