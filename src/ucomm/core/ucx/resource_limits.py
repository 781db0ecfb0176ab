"""Checks at start-up that there are enough file descriptors and shared memory.

If UCX ran out of them later, it could only abort or stall.
"""

import ctypes
import os
import resource
import struct
from typing import NamedTuple

from ucomm.core.ucx import config
from ucomm.errors import ConfigError

_OWN_DESCRIPTORS = 40
_DESCRIPTORS_PER_PEER = 3
_CERTAIN_PEERS = 64  # in a larger job, a rank may never talk to most others

# UCX's queue and receive buffers, and the segments of a few communicators.
BYTES_PER_RANK = 6 << 20
_SEGMENTS_PER_RANK = 6
_LEAST_DEV_SHM = 16 << 20  # UCX leaves a smaller one alone
_IPC_INFO, _SHM_INFO = 3, 14
_PLENTY = 1 << 30


class ShmCapacity(NamedTuple):
    """How many ranks fit in each kind of shared memory that UCX can use."""

    sysv: int
    posix: int


def measure_shared_memory() -> ShmCapacity:
    """Measure the shared memory that this process could allocate now."""
    return ShmCapacity(min(_ranks_in_system_v(), _PLENTY), min(_ranks_in_dev_shm(), _PLENTY))


def lacking_kinds(measures: list[ShmCapacity]) -> list[str]:
    """Return the kinds of shared memory too small for a host's ranks, given each one's measure."""
    capacities = zip(ShmCapacity._fields, zip(*measures, strict=True), strict=True)
    return [kind for kind, capacity in capacities if min(capacity) < len(measures)]


def _ranks_in_system_v() -> int:
    shmctl = ctypes.CDLL(None).shmctl
    limits, usage = ctypes.create_string_buffer(128), ctypes.create_string_buffer(128)
    if shmctl(0, _IPC_INFO, limits) < 0 or shmctl(0, _SHM_INFO, usage) < 0:
        return 0
    largest, _, most_segments, _, most_pages = struct.unpack_from("5L", limits.raw)
    segments, pages = struct.unpack_from("iL", usage.raw)
    if largest < BYTES_PER_RANK:
        return 0
    free_bytes = (most_pages - pages) * resource.getpagesize()
    return int(min(free_bytes // BYTES_PER_RANK, (most_segments - segments) // _SEGMENTS_PER_RANK))


def _ranks_in_dev_shm() -> int:
    folder = config.given("POSIX_DIR") or "/dev/shm"
    try:
        space = os.statvfs(folder)
    except OSError:
        return 0
    if space.f_blocks * space.f_frsize < _LEAST_DEV_SHM or not os.access(folder, os.W_OK):
        return 0
    return space.f_bavail * space.f_frsize // BYTES_PER_RANK


def shared_memory_remedy(ranks: int) -> str:
    """Return the advice that ends an error message about a lack of shared memory."""
    megabytes = max(ranks * BYTES_PER_RANK, _LEAST_DEV_SHM) >> 20
    return (
        f"Make room for {megabytes} MiB in System V shared memory (see `ipcs -m`, and raise "
        "kernel.shmmni, shmall and shmmax) or in /dev/shm (in Docker, --shm-size)."
    )


def descriptors_for(peers: int) -> int:
    """Return how many file descriptors a rank needs to talk to this many peers."""
    return _OWN_DESCRIPTORS + _DESCRIPTORS_PER_PEER * peers


def secure_descriptors(job_size: int) -> str:
    """Raise the soft limit on file descriptors if it is too low for a job of this size.

    Returns a warning if the job could not have run under the old limit, and otherwise "".
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(os.listdir("/proc/self/fd"))
    except FileNotFoundError:
        in_use = 0
    except OSError:  # not even one is left
        in_use = soft
    needed = in_use + descriptors_for(min(job_size, _CERTAIN_PEERS))
    wanted = in_use + descriptors_for(job_size)
    if hard < needed:
        raise ConfigError(
            f"a rank in a job of {job_size} needs {needed} file descriptors, but this process may "
            f"have only {hard}; raise `ulimit -n`"
        )
    if soft >= wanted:
        return ""
    raised = min(hard, wanted + soft)  # which leaves the program as many as it had
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    if soft >= needed:
        return ""
    return f"raised the limit on file descriptors from {soft} to {raised}; see `ulimit -n`"
