"""Converts between ``ucomm.Comm`` and ``MPI.Comm``, which then share a team and a topology.

This is the one module that knows both APIs. ``MPI.Comm.to_ucomm`` and ``from_ucomm`` load it.
"""

from ucomm.comm.communicator import Comm, Topology, comm_of, topology_of
from ucomm.MPI._base.comm_state import CommState


def to_native(state: CommState) -> Comm:
    """Return a new ucomm.Comm for an intracommunicator's state. A flawed graph is left out."""
    if state.topology is None or state.topology.flaw:
        return comm_of(state.team)
    return topology_of(state.team, state.topology)


def from_native(comm: object) -> CommState:
    """Return a new state for an MPI communicator."""
    if not isinstance(comm, Comm):
        raise TypeError(f"from_ucomm: expected a ucomm.Comm, not {type(comm).__name__}")
    return CommState(comm._team, topology=comm._topo if isinstance(comm, Topology) else None)
