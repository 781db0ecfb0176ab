"""Chooses a communicator's GPU route from where its ranks' GPUs are."""

import enum
import os
from collections.abc import Sequence
from typing import NamedTuple

from ucomm._util.format import warn
from ucomm.core.cuda.nccl import nccl

MOST_SHARING = 128
"""The most ranks on one GPU that can use CUDA IPC: a reduction kernel takes no more inputs."""


class Route(enum.IntEnum):
    """How a collective on device arrays runs."""

    MESSAGES = 0
    """The host's algorithms, over UCX."""
    CUDA_IPC = 1
    """All ranks share one GPU, and rank 0's kernels work on their arrays."""
    NCCL = 2
    """Each rank has a GPU of its own."""


class Place(NamedTuple):
    """Which GPU a rank uses, and what it can do with it."""

    gpu: str
    """Its UUID and host. As in NCCL, a different ``NCCL_HOSTID`` counts as a different host."""
    ordinal: int
    process: int
    has_flags: bool
    """Whether its streams can wait for flags in host memory, which both GPU routes need."""


def place_of(uuid: bytes, host: int, ordinal: int, process: int, has_flags: bool) -> Place:
    """Describe this rank's GPU."""
    gpu = f"{uuid.hex()} {host} {os.environ.get('NCCL_HOSTID', '')}"
    return Place(gpu, ordinal, process, has_flags)


def warn_of_accidental_sharing(places: Sequence[Place]) -> None:
    """Warn if two ranks reach one GPU by different ordinals.

    They probably meant different GPUs, but ``--gpus`` has rotated each rank's numbering.
    """
    first: dict[str, int] = {}
    for rank, place in enumerate(places):
        other = first.setdefault(place.gpu, rank)
        if places[other].ordinal != place.ordinal:
            warn(
                f"ranks {other} and {rank} share one GPU, as their devices {places[other].ordinal} "
                f"and {place.ordinal}. With --gpus each rank's own GPU is its device 0, so select "
                "that or none; set_device(comm.local_rank) is for jobs without --gpus."
            )
            return


def choose(places: Sequence[Place]) -> Route:
    """Return the route for ranks on these GPUs. NCCL refuses ranks that share one."""
    gpus = len({place.gpu for place in places})
    if not all(place.has_flags for place in places):
        return Route.MESSAGES
    if gpus == 1 and len(places) <= MOST_SHARING:
        return Route.CUDA_IPC
    return Route.NCCL if gpus == len(places) and nccl.load() else Route.MESSAGES
