"""Forms a ucomm job among ranks that share only PyTorch's store.

Each rank sends its location to rank 0, which starts a ucomm store and sends back its address.
"""

import os
import time
from typing import Any

from ucomm._util import env_vars
from ucomm._util.timeouts import deadline_after, time_left
from ucomm.bootstrap.wireup.launcher_env import TORCHRUN
from ucomm.bootstrap.wireup.store_exchange import OWN_TOKEN, token_to_use
from ucomm.bootstrap.wireup.torch_rounds import Follower, Leader
from ucomm.comm.communicator import Comm
from ucomm.comm.join import init
from ucomm.errors import Error
from ucomm.integrations import rendezvous

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25


def form_job(store: Any, server: Any, rank: int, size: int, seconds: float | None) -> Comm:
    """Join a new job. ``server`` is the innermost store, which may have a host and a port."""
    deadline = deadline_after(seconds)
    location = rendezvous.locate(getattr(server, "host", None))
    is_one_host = _serves_one_host(server)
    if rank == 0:
        return _lead(Leader(store, size, is_one_host), location, size, deadline)
    follower = Follower(store, rank, size, is_one_host, note=",".join(location))
    address, _, posted = _await_invitation(follower, deadline).partition(",")
    token = token_to_use(posted, may_be_forged=True)
    return init(store=address, rank=rank, size=size, token=token, timeout=time_left(deadline))


def _serves_one_host(server: Any) -> bool:
    """Return whether this is the store of a launcher whose ranks are all on this host."""
    given = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", TORCHRUN.local_size)]
    host, port = getattr(server, "host", ""), getattr(server, "port", "")
    return given == [host, str(port), os.environ.get(TORCHRUN.size, "")]


def _lead(leader: Leader, location: tuple[str, str], size: int, deadline: float | None) -> Comm:
    given = os.environ.get(env_vars.TOKEN)
    token = given or os.urandom(16).hex()
    problem = "it has stopped waiting"
    try:
        others = [note.rpartition(",")[::2] for note in leader.gather(deadline)]
        address = rendezvous.open_store([location, *others], token)
        leader.invite(f"{address},{OWN_TOKEN if given else token}")
        return init(store=address, rank=0, size=size, token=token, timeout=time_left(deadline))
    except Error as error:
        problem = str(error)
        raise
    finally:
        leader.close(problem)


def _await_invitation(follower: Follower, deadline: float | None) -> str:
    pause, answered = _FIRST_PAUSE, ""
    while (text := follower.poll()) is None:
        if time_left(deadline) == 0:
            raise follower.timeout()
        if follower.answered != answered:
            pause, answered = _FIRST_PAUSE, follower.answered
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return text
