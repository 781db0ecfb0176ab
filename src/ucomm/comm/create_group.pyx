"""What the integrations need of a communicator, beyond its public methods."""

from ucomm.comm.communicator cimport Comm
from ucomm.comm.message_comm cimport team_of

from ucomm.comm.communicator import over


def job_of(Comm comm):
    """The membership that the communicator belongs to."""
    return team_of(comm).job


def among(Comm comm, list ranks, context):
    """A communicator of these ranks, made without the others.

    All of them pass the same ``context``, which one of them has from its job's ``new_context``.
    """
    return over(team_of(comm).of_ranks(ranks, context))


def team_behind(Comm comm):
    """The inverse of ``over``."""
    return team_of(comm)
