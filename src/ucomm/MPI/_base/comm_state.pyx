"""The state that an MPI communicator's handles share.

An intercommunicator is one team of both groups, in which only edges between the groups are used.
"""

cimport cython
from libc.stdlib cimport calloc, free

from ucomm.collectives.base.signature cimport GATHER
from ucomm.collectives.calls.peers cimport Neighbors, family_of, has_root
from ucomm.collectives.tasks.team cimport Team
from ucomm.MPI._base.handles cimport Handle

import weakref
from collections import deque

from ucomm.collectives.tasks.team import counting_refusals, snapshot
from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure
from ucomm.runtime import ulfm
from ucomm.runtime.team_calls import internal_team


@cython.final
cdef class CommState:
    """What the handles on one communicator share. Made without a team, it can ``adopt`` one."""

    def __init__(self, team=None, local_ranks=None, remote_ranks=None, topology=None):
        self.attributes = {}
        self.errhandler = None
        self.name = ""
        self.hints = {}
        self.topology = topology
        self.acknowledged = []
        self._internal = None
        self.private_states = weakref.WeakSet()  # of its persistent collectives
        self.spare_teams = deque(maxlen=4)  # that those had
        if team is not None:
            self.adopt(team, local_ranks, remote_ranks)

    def __dealloc__(self):
        free(self.group_ranks)
        free(self.excused)

    def adopt(self, Team team not None, local_ranks=None, remote_ranks=None):
        """Take a team. For an intercommunicator, also list each group's ranks in it."""
        self.team = team
        self.neighbors = None if self.topology is None else self.topology.neighbors
        self.group_ranks = <int*>calloc(self.team.queue.size, sizeof(int))
        self.excused = <char*>calloc(self.team.queue.size, 1)
        if self.group_ranks == NULL or self.excused == NULL:
            raise MemoryError()
        groups = [range(self.team.queue.size)]
        if remote_ranks is not None:
            groups = self.local_ranks, self.remote_ranks = tuple(local_ranks), tuple(remote_ranks)
            self.neighbors = Neighbors(remote_ranks, remote_ranks, max(map(len, groups)))
            for member in local_ranks:
                self.excused[<int>member] = True
        for group in groups:
            for rank, member in enumerate(group):
                self.group_ranks[<int>member] = rank
        self.rank = self.group_ranks[self.team.queue.rank]
        self.size, self.remote_size = len(groups[0]), len(groups[len(groups) - 1])
        self.usable = True

    @property
    def internal(self):
        """A team of the same ranks, for messages that the program must not see."""
        if self._internal is None:
            self._internal = internal_team(self.team)
        return self._internal

    def revoke(self):
        """Revoke the communicator on every rank, with its persistent collectives."""
        if not self.revoked:
            self.revoked = True
            states = [self, *snapshot(self.private_states)]
            ulfm.revoke(self.internal, [state.team for state in states])

    def is_revoked(self):
        """Say whether any rank is known to have revoked the communicator."""
        if not self.revoked and ulfm.is_revoked(self.internal):
            self.revoke()  # for the ranks that the first one could not tell before it died
        return self.revoked

    def acknowledge(self, int rank):
        """Let receives from any source go on despite the failure of a rank of the team."""
        self.acknowledged.append(rank)
        self.excused[rank] = True


def _team_of(comm):
    state = (<Handle>comm)._state if isinstance(comm, Handle) else None
    return (<CommState>state).team if type(state) is CommState else None


collective = counting_refusals(_team_of)


cdef CommState checked_state(Handle comm, str call):
    return comm._unrevoked(call)


cpdef int refuse_rank(CommState state, rank, str call, str name) except -1:
    group = "communicator" if state.remote_ranks is None else "remote group"
    raise failure(
        constants.ERR_ROOT if name == "root" else constants.ERR_RANK,
        f"{call}: {name} is {rank}, but the {group} has the ranks 0 to {state.remote_size - 1}")


cdef int require_root(CommState state, int root, str call) except -1:
    if state.remote_ranks is None or (root != ROOT and root != PROC_NULL):
        team_rank(state, root, call, "root")
    return 0


cdef Neighbors edges_across(CommState state, int kind, int root):
    """The edges between the two groups of an intercommunicator that a collective uses."""
    if not has_root(kind):
        return state.neighbors
    many = state.remote_ranks if root == ROOT else ()
    one = (state.remote_ranks[root],) if root >= 0 else ()
    most = max(state.size, state.remote_size)
    return Neighbors(one, many, most) if family_of(kind) == GATHER else Neighbors(many, one, most)
