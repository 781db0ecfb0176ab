"""Finds the communicator for a new process group."""

import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ucomm.bootstrap import variables
from ucomm.bootstrap.connection import deadline_after
from ucomm.comm.communicator import Comm
from ucomm.comm.insides import among, job_of
from ucomm.comm.job import init, world
from ucomm.comm.rendezvous import time_left
from ucomm.core.errors import ConfigError, Error, TimeoutError
from ucomm.core.wording import look_past, name_ranks
from ucomm.integrations import meeting
from ucomm.integrations.torch.group import ProcessGroupUcomm
from ucomm.integrations.torch.job_store import JobStore
from ucomm.integrations.torch.work import backend_error

look_past(dist.__file__)


def create_group(description: Any) -> ProcessGroupUcomm:
    """Only the group's members call this, so no collective of a wider one will do."""
    store, rank, size = description.store, description.group_rank, description.group_size
    members = list(description.global_ranks_in_group)  # empty for the default group
    seconds = description.timeout.total_seconds() or None
    default = dist.group.WORLD
    try:
        if members and isinstance(default, ProcessGroupUcomm):
            comm = _derive(default.comm, members, description.group_id, seconds)
        elif not isinstance(_innermost(store), JobStore):
            comm = _form_job(store, rank, size, seconds)
        else:
            comm = _derive(world(), members or list(range(size)), description.group_id, seconds)
    except Error as error:
        raise backend_error(error) from error
    return ProcessGroupUcomm(store, comm, seconds)


def _derive(parent: Comm, members: list[int], name: str, seconds: float | None) -> Comm:
    key = f"ucomm/torch/{name}"  # PyTorch's own tags are integers
    if parent.rank != members[0]:
        return among(parent, members, parent.recv(members[0], key, timeout=seconds))
    context = job_of(parent).new_context()
    for member in members[1:]:
        parent.send(context, member, key, timeout=seconds)
    return among(parent, members, context)


def _innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _form_job(store: Any, rank: int, size: int, seconds: float | None) -> Comm:
    """Rank 0 learns where the others are, starts a ucomm store, and invites them to it."""
    deadline = deadline_after(seconds)
    # The keys of a destroyed group stay behind, and its successor gets the same prefix.
    turn = (store.add(f"ucomm/{size}/arrivals", 1) - 1) // size
    prefix = f"ucomm/{size}/{turn}"
    store_host = getattr(_innermost(store), "host", None)
    store.set(f"{prefix}/{rank}", json.dumps(meeting.whereabouts(store_host)))
    keys = [f"{prefix}/{each}" for each in range(size)]
    secret = os.environ.get(variables.TOKEN)  # which is never shown to PyTorch's open store
    if rank == 0:
        try:
            _await(store, keys, keys, deadline)
            token = secret or os.urandom(16).hex()
            address = meeting.open_store([json.loads(store.get(key)) for key in keys], token)
            invitation = {"address": address, "token": None if secret else token}
        except Error as error:
            store.set(f"{prefix}/invitation", json.dumps({"problem": str(error)}))
            raise
        store.set(f"{prefix}/invitation", json.dumps(invitation))
    else:
        _await(store, [f"{prefix}/invitation"], keys, deadline)
        invitation = json.loads(store.get(f"{prefix}/invitation"))
        if "problem" in invitation:
            raise ConfigError(f"rank 0 could not form the group: {invitation['problem']}")
        if not (invitation["token"] or secret):
            raise ConfigError(f"rank 0 has {variables.TOKEN} set, so rank {rank} needs it too")
        address, token = str(invitation["address"]), str(invitation["token"] or secret)
    comm = init(store=address, rank=rank, size=size, token=token, timeout=time_left(deadline))
    if rank == 0:
        store.set(f"{prefix}/invitation", json.dumps({"problem": f"it has its {size} ranks"}))
    return comm


def _await(store: Any, wanted: list[str], arrivals: list[str], deadline: float | None) -> None:
    seconds = time_left(deadline)
    try:
        store.wait(wanted, timedelta(seconds=0 if seconds is None else max(seconds, 0.001)))
    except RuntimeError as error:
        missing = [rank for rank, key in enumerate(arrivals) if not store.check([key])]
        late = name_ranks(missing or [0])
        raise TimeoutError(
            f"timed out forming a group of {len(arrivals)}, waiting for {late}"
        ) from error
