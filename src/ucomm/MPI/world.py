"""COMM_WORLD and COMM_SELF."""

from ucomm.comm import job
from ucomm.MPI import dynamic
from ucomm.MPI.comms import predefined_attributes
from ucomm.MPI.intracomms import Intracomm
from ucomm.MPI.state import CommState

COMM_WORLD = Intracomm._constant("COMM_WORLD", CommState())
COMM_SELF = Intracomm._constant("COMM_SELF", CommState())
COMM_WORLD._state.name, COMM_SELF._state.name = "MPI_COMM_WORLD", "MPI_COMM_SELF"


def join() -> None:
    """Join the job, which makes the two communicators usable."""
    world = COMM_WORLD._state
    if not world.usable:
        world.adopt(job.world())
        COMM_SELF._state.adopt(world.derive([world.rank], world.team.job.new_context()))
        predefined_attributes.update(dynamic.job_attributes())
        dynamic.meet_parents()
