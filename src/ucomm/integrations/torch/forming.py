"""Forms a job through PyTorch's store.

Rank 0 opens a round, the others answer with their whereabouts, and rank 0 starts a ucomm store
and invites them to it. PyTorch's store may still hold the rounds of a destroyed group, or of the
processes that torchrun has restarted. So each round has a random name, and a rank accepts only an
invitation that came after its own answer. That store admits anybody, so within a host the job's
token travels in a private file.
"""

import json
import os
import time
from datetime import timedelta
from typing import Any

from ucomm._util import env_vars
from ucomm._util.format import name_ranks
from ucomm.bootstrap.store.connection import deadline_after, time_left
from ucomm.comm.communicator import Comm
from ucomm.errors import ConfigError, Error, TimeoutError
from ucomm.integrations import rendezvous
from ucomm.integrations.torch.token_file import TokenFile
from ucomm.runtime.init import init

_ROUND = "ucomm/round"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25


def form_job(store: Any, host: str | None, rank: int, size: int, seconds: float | None) -> Comm:
    """``host`` is the store's, if it has one."""
    deadline = deadline_after(seconds)
    place = rendezvous.whereabouts(host)
    secret = os.environ.get(env_vars.TOKEN)  # which is never shown to PyTorch's open store
    if rank == 0:
        return _lead(store, place, size, secret, deadline)
    name, invitation = _follow(store, place, rank, size, deadline)
    if "problem" in invitation:
        raise ConfigError(f"rank 0 could not form the group: {invitation['problem']}")
    token = TokenFile(name).read() if invitation["in_file"] else invitation["token"] or secret
    if not token:
        raise ConfigError(f"rank 0 has {env_vars.TOKEN} set, so rank {rank} needs it too")
    address = invitation["address"]
    return init(store=address, rank=rank, size=size, token=token, timeout=time_left(deadline))


def _lead(
    store: Any, place: tuple[str, str], size: int, secret: str | None, deadline: float | None
) -> Comm:
    name = f"ucomm/{os.urandom(8).hex()}"
    store.set(_ROUND, name)
    token = secret or os.urandom(16).hex()
    problem = "it has stopped waiting"
    file = None
    try:
        places = [place, *_answers(store, name, size, deadline)]
        if not secret and len({host for host, _ in places}) == 1:
            file = TokenFile(name)
            file.write(token)
        address = rendezvous.open_store(places, token)
        shown = None if secret or file else token
        store.set(name, json.dumps({"address": address, "token": shown, "in_file": bool(file)}))
        return init(store=address, rank=0, size=size, token=token, timeout=time_left(deadline))
    except Error as error:
        problem = str(error)
        raise
    finally:  # which also takes the token out of sight
        if file:
            file.remove()
        store.set(name, json.dumps({"problem": problem}))


def _answers(store: Any, name: str, size: int, deadline: float | None) -> list[tuple[str, str]]:
    keys = {rank: f"{name}/{rank}" for rank in range(1, size)}
    seconds = time_left(deadline)
    try:
        if keys:
            limit = timedelta(seconds=0 if seconds is None else max(seconds, 0.001))
            store.wait(list(keys.values()), limit)
    except RuntimeError as error:
        if missing := [rank for rank, key in keys.items() if not store.check([key])]:
            raise _late(size, missing) from error
    return [json.loads(store.get(key)) for key in keys.values()]


def _follow(
    store: Any, place: tuple[str, str], rank: int, size: int, deadline: float | None
) -> tuple[str, Any]:
    """The round's name and its invitation. The store can wait for a key, but not for a change."""
    answered = ""
    pause = _FIRST_PAUSE
    while not (answered and store.check([answered])):
        name = store.get(_ROUND).decode() if store.check([_ROUND]) else ""
        if name not in ("", answered) and not store.check([name]):
            store.set(f"{name}/{rank}", json.dumps(place))
            answered, pause = name, _FIRST_PAUSE
        if time_left(deadline) == 0:
            absent = [each for each in range(1, size) if not store.check([f"{answered}/{each}"])]
            raise _late(size, absent if answered and absent else [0])
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return answered, json.loads(store.get(answered))


def _late(size: int, ranks: list[int]) -> TimeoutError:
    return TimeoutError(f"timed out forming a group of {size}, waiting for {name_ranks(ranks)}")
