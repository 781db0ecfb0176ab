cimport cython

from ucomm.collectives.base.signature cimport ALONG_EDGES, NEIGHBOR_ALLTOALL
from ucomm.collectives.calls.peers cimport Neighbors, family_of, has_root, open_exchange
from ucomm.collectives.tasks.request cimport Exchange
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.transport.engine cimport PENDING
from ucomm.MPI._base.handles cimport Handle


cdef enum:  # as in constants.py
    ANY_SOURCE = -2
    ANY_TAG = -1
    PROC_NULL = -1
    ROOT = -3


@cython.final
cdef class CommState:
    cdef readonly Team team
    cdef readonly int rank
    cdef readonly int size
    cdef readonly int remote_size  # of the group that messages go to
    cdef readonly tuple local_ranks  # in the team; None for an intracommunicator
    cdef readonly tuple remote_ranks
    cdef public bint usable
    cdef public bint revoked
    cdef int* group_ranks  # by the team's rank
    cdef char* excused  # the same: whose failure does not end a wildcard receive
    cdef Neighbors neighbors  # of a topology, or all of the remote group
    cdef dict __dict__
    cdef object __weakref__


cdef CommState checked_state(Handle comm, str call)
cpdef int refuse_rank(CommState state, rank, str call, str name) except -1
cdef int require_root(CommState state, int root, str call) except -1
cdef Neighbors edges_across(CommState state, int kind, int root)


cdef inline CommState state_of(Handle comm, str call):
    cdef CommState state = <CommState>comm._state
    if (state is None or not state.usable or state.revoked
            or state.team.queue.revocation.outcome != PENDING):
        return checked_state(comm, call)
    return state


cdef inline int team_rank(CommState state, int rank, str call, str name) except -1:
    if not 0 <= rank < state.remote_size:
        refuse_rank(state, rank, call, name)
    return rank if state.remote_ranks is None else state.remote_ranks[rank]


cdef inline int open_blocks(Exchange request, CommState state, int kind, int root) except -1:
    """As ``open_exchange``, for any kind of communicator and with MPI's values of ``root``."""
    if state.remote_ranks is not None:
        return open_exchange(
            request, state.team, kind, ALONG_EDGES, edges_across(state, kind, root))
    return open_exchange(
        request, state.team, kind, root if has_root(kind) else -1,
        state.neighbors if family_of(kind) == NEIGHBOR_ALLTOALL else None)
