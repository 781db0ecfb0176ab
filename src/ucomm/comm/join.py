"""``ucomm.world`` and ``ucomm.init``: joining a job, and getting the Comm of all its ranks."""

import os
import threading

from ucomm.comm.communicator import Comm, comm_of
from ucomm.runtime.init import join_at, release_world, world_team

_JOIN_SECONDS = 300

_world: Comm | None = None
_world_lock = threading.Lock()


def world() -> Comm:
    """Return the communicator of all ranks, joining the job on the first call.

    Without a launcher, that is a job of one rank.
    """
    global _world
    with _world_lock:
        if _world is None:
            _world = comm_of(world_team())
            release_world()
        return _world


def init(
    *,
    store: str,
    rank: int,
    size: int,
    token: str | None = None,
    timeout: float | None = _JOIN_SECONDS,
) -> Comm:
    """Join a job that is started by hand, and return the communicator of all its ranks.

    Rank 0 starts the store at ``store`` (``"host:port"``), unless one with this token is there.
    ``token`` is the job's secret. It defaults to ``UCOMM_TOKEN``, or else to one that only this
    process's threads know. Raises TimeoutError if some rank has not come in ``timeout`` seconds.
    """
    return comm_of(join_at(store, rank, size, token, timeout))


def _forget_world() -> None:
    global _world, _world_lock
    _world, _world_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_world)
