"""Tools for the tests of collectives that stay on the GPUs."""

import contextlib

from support.device_calls import CALLS, MESSAGES, NEIGHBORS, Caller
from support.devices import counted

ROUTES = ["direct", "nccl"]
"""The paths on which they do: a GPU that the ranks share, and NCCL."""

COLLECTIVES = [name for name in CALLS if name not in MESSAGES]
PICKLED = ["bcast tree", "bcast tree in place"]
"""Their arrays are inside a pickle, which goes as a message."""
WITHOUT_A_CLUE = ["bcast", "scatter", "scatter v"]
"""Their receivers pass no device array, so only ``stream=`` tells them to take part."""
READ_BY_THE_HOST = ["allgather uneven out"]


def on_gpus(growth):
    """How many calls took a GPU route, by the growth of the counters."""
    return sum(count for key, count in growth.items() if key.endswith((".cuda_ipc", ".nccl")))


@contextlib.contextmanager
def stays_on_gpus(comm, calls=1):
    with counted(comm) as growth:
        yield
    assert on_gpus(growth) == calls and growth["cuda.staged_bytes"] == 0, growth


def teams_for(comm):
    """A communicator for each call, by name."""
    grid = comm.cart((comm.size, 1), (True, False))
    return {name: grid if name in NEIGHBORS else comm for name in COLLECTIVES}


class Deferred(Caller):
    """Makes the arguments of a call, and returns a function that calls with further options."""

    def __call__(self, name, *arguments, **options):
        def call(prefix="", **further):
            return getattr(self.comm, prefix + name)(*arguments, **options, **further)

        return call
