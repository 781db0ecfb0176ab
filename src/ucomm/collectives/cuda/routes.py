"""Chooses a communicator's GPU route from where its ranks' GPUs are."""

import enum
import os
from collections.abc import Sequence
from typing import NamedTuple

from ucomm._util.format import warn
from ucomm.core.cuda.nccl import nccl

MOST_SHARING = 128
"""Ranks of one GPU: a kernel folds no more inputs."""


class Route(enum.IntEnum):
    """How a collective on device arrays runs."""

    MESSAGES = 0
    """As on the host, over UCX."""
    CUDA_IPC = 1
    NCCL = 2


class Place(NamedTuple):
    """Which GPU a rank uses, and what it can do with it."""

    gpu: str
    """NCCL takes ranks with different ``NCCL_HOSTID`` to be on different hosts, and so do we."""
    ordinal: int
    process: int
    has_flags: bool


def place_of(uuid: bytes, host: int, ordinal: int, process: int, has_flags: bool) -> Place:
    """This rank's."""
    gpu = f"{uuid.hex()} {host} {os.environ.get('NCCL_HOSTID', '')}"
    return Place(gpu, ordinal, process, has_flags)


def warn_of_accidental_sharing(places: Sequence[Place]) -> None:
    """Ranks that chose different numbers meant different GPUs, but ``--gpus`` rotates them."""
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
    """The route for ranks in these places. NCCL refuses ranks that share a GPU."""
    gpus = len({place.gpu for place in places})
    if not all(place.has_flags for place in places):
        return Route.MESSAGES
    if gpus == 1 and len(places) <= MOST_SHARING:
        return Route.CUDA_IPC
    return Route.NCCL if gpus == len(places) and nccl.load() else Route.MESSAGES
