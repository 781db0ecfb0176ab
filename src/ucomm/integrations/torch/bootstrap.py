"""Forms a ucomm job among ranks that share only PyTorch's store.

Each rank sends its location to rank 0, which starts a ucomm store and sends back its address.
"""

import time
from typing import Any

from ucomm._util.timeouts import deadline_after, time_left
from ucomm.bootstrap.wireup.torch_rounds import Follower, Leader, innermost
from ucomm.comm.communicator import Comm
from ucomm.comm.join import init
from ucomm.errors import Error
from ucomm.integrations import rendezvous

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.25


def form_job(store: Any, rank: int, size: int, seconds: float | None) -> Comm:
    """Join a new job with the other users of a PyTorch store."""
    deadline = deadline_after(seconds)
    location = rendezvous.locate(getattr(innermost(store), "host", None))
    if rank == 0:
        return _lead(Leader(store, size), location, size, deadline)
    follower = Follower(store, rank, size, note=",".join(location))
    address = _await_invitation(follower, deadline)
    return init(
        store=address, rank=rank, size=size, token=follower.token, timeout=time_left(deadline)
    )


def _lead(leader: Leader, location: tuple[str, str], size: int, deadline: float | None) -> Comm:
    problem, token = "it has stopped waiting", leader.token
    try:
        others = [note.rpartition(",")[::2] for note in leader.gather(deadline)]
        address = rendezvous.open_store([location, *others], token)
        leader.invite(address)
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
        if follower.round != answered:
            pause, answered = _FIRST_PAUSE, follower.round
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return text
