"""Checks in advance that UCX has enough file descriptors, and for asyncio enough shared memory.

If it ran out of them later, it could only abort or stall.
"""

import ctypes
import os
import resource
import struct

from ucomm.core.ucx import config
from ucomm.errors import ConfigError

_OWN_DESCRIPTORS = 40
_DESCRIPTORS_PER_PEER = 3
_CERTAIN_PEERS = 64  # in a larger job, a rank may never talk to most others

SHARED_MEMORY_REMEDY = (
    "Make room in System V shared memory (see `ipcs -m`, and raise kernel.shmmni, shmall and "
    "shmmax), or allow a memfd in its place: that needs /proc, and is bound by `ulimit -f`."
)

# For the queues and receive buffers of two workers that talk through UCX's shared memory.
_QUEUE_BYTES = 12 << 20
_QUEUE_SEGMENTS = 12
_LEAST_DEV_SHM = 16 << 20  # UCX leaves a smaller one alone
_IPC_INFO, _SHM_INFO = 3, 14


def lacking_queue_memory() -> list[str]:
    """Return the kinds of shared memory that have no room for UCX's queues."""
    return ["sysv"] * (not _system_v_has_room()) + ["posix"] * (not _dev_shm_has_room())


def _system_v_has_room() -> bool:
    shmctl = ctypes.CDLL(None).shmctl
    limits, usage = ctypes.create_string_buffer(128), ctypes.create_string_buffer(128)
    if shmctl(0, _IPC_INFO, limits) < 0 or shmctl(0, _SHM_INFO, usage) < 0:
        return False
    largest, _, most_segments, _, most_pages = struct.unpack_from("5L", limits.raw)
    segments, pages = struct.unpack_from("iL", usage.raw)
    free_bytes = min(2 * largest, (most_pages - pages) * resource.getpagesize())
    return bool(free_bytes >= _QUEUE_BYTES and most_segments - segments >= _QUEUE_SEGMENTS)


def _dev_shm_has_room() -> bool:
    folder = config.given("POSIX_DIR") or "/dev/shm"
    try:
        space = os.statvfs(folder)
    except OSError:
        return False
    return (
        space.f_blocks * space.f_frsize >= _LEAST_DEV_SHM
        and space.f_bavail * space.f_frsize >= _QUEUE_BYTES
        and os.access(folder, os.W_OK)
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
