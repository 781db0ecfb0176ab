cimport cython

from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.calls.repeats cimport Repeats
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
    cdef char* excused  # the same: whose absence does not end a receive from anyone
    cdef Repeats repeats
    cdef Neighbors neighbors  # of a topology, or all of the remote group
    cdef dict __dict__
    cdef object __weakref__


cdef CommState checked_state(Handle comm, str call)
cdef int refuse_rank(CommState state, int rank, str call, str name) except -1
cdef int require_root(CommState state, int root, str call) except -1
cdef int open_exchange(Exchange request, CommState state, int kind, int root) except -1
cdef int open_edges(Exchange request, Team team, int kind, Neighbors edges) except -1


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
