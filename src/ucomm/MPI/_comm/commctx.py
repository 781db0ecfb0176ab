"""Private functions of ``mpi4py.MPI`` that mpi4py's pure-Python modules call, such as futures."""

import threading
from collections.abc import Hashable
from typing import Any

from ucomm.MPI._base.constants import _LARGEST_TAG
from ucomm.MPI._comm import create
from ucomm.MPI._comm.classes import Comm


def _comm_lock_table(comm: Comm) -> dict[Hashable, threading.Lock]:
    """Return a communicator's locks, by key."""
    table: dict[Hashable, threading.Lock] = vars(comm._usable("lock")).setdefault("locks", {})
    return table


def _comm_lock(comm: Comm, key: Hashable | None = None) -> threading.Lock:
    """Return a communicator's lock for a key."""
    return _comm_lock_table(comm).setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Any, int]:
    """Return a duplicate that is made once, and a tag that differs from call to call."""
    with _comm_lock(comm, "@commctx"):
        state = comm._unrevoked("commctx")
        duplicate, tag = vars(state).get("commctx") or (create.dup(state), -1)
        tag = (tag + 1) % _LARGEST_TAG
        state.commctx = duplicate, tag
    return comm._child(duplicate), tag


def _commctx_inter(comm: Comm) -> tuple[Any, int, Any, bool]:
    """Return the same, a communicator of the local group, and whether that group comes first."""
    duplicate, tag = _commctx_intra(comm)
    state = duplicate._state
    is_low = 0 in state.local_ranks
    with _comm_lock(comm, "@commctx"):
        if "local" not in vars(state):
            state.local = create.split_team(state.team, is_low, state.rank)
    return duplicate, tag, comm._child(state.local), is_low
