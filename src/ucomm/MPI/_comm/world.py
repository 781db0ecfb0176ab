"""COMM_WORLD and COMM_SELF."""

from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._comm import dpm
from ucomm.MPI._comm.comm import predefined_attributes
from ucomm.MPI._comm.intracomm import Intracomm
from ucomm.runtime import init

COMM_WORLD = Intracomm._constant("COMM_WORLD", CommState())
COMM_SELF = Intracomm._constant("COMM_SELF", CommState())
COMM_WORLD._state.name, COMM_SELF._state.name = "MPI_COMM_WORLD", "MPI_COMM_SELF"


def join() -> None:
    """Join the job, which makes the two communicators usable."""
    world = COMM_WORLD._state
    if not world.usable:
        world.adopt(init.world())
        COMM_SELF._state.adopt(world.derive([world.rank], world.team.job.new_context()))
        predefined_attributes.update(dpm.job_attributes())
        dpm.meet_parents()
