"""The states of COMM_WORLD and COMM_SELF, for modules below the communicator classes."""

from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.constants import ERR_COMM
from ucomm.MPI._base.errors import failure

WORLD, SELF = CommState(), CommState()  # MPI.Init gives them their teams
WORLD.name, SELF.name = "MPI_COMM_WORLD", "MPI_COMM_SELF"


def require_usable(state: CommState, call: str) -> CommState:
    """Return a communicator's state, or raise ERR_COMM if it has no team yet or has been freed."""
    if not state.usable:
        text = "the communicator has been freed, or still waits for MPI.Init or its request"
        raise failure(ERR_COMM, f"{call}: {text}")
    return state


def self_state(call: str) -> CommState:
    """Return the state of COMM_SELF, which stands in where a call has no communicator."""
    return require_usable(SELF, call)
