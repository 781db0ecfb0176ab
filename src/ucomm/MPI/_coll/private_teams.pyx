"""Gives each persistent collective a team of its own.

A team's collectives match in the order in which they start. Persistent ones match in the order in
which they were made, and ranks may start them in any order, so they cannot share a team.
"""

from ucomm.collectives.base.signature cimport ALLGATHER, DUP, SETUP
from ucomm.collectives.calls.gather cimport gather_payloads
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport init_barrier
from ucomm.collectives.tasks.team cimport SET_UP, Team
from ucomm.core.sys.list cimport is_empty
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport NEVER
from ucomm.MPI._base.comm_state cimport CommState

import weakref
from contextlib import suppress

from ucomm.errors import MismatchError

cdef enum:
    MOST_SEGMENTS = 24  # of a rank's, since each takes megabytes and programs may make thousands

cdef object with_segments = weakref.WeakSet()


cdef dict idle_teams(CommState state):
    """Return the teams of freed requests, by context and progress. Their segments are mapped."""
    cdef Team team
    cdef dict idle = {}
    for team in list(state.spare_teams):
        if is_empty(&team.queue.tasks) and team.queue.revocation.outcome == PENDING and (
                team.forced == state.team.forced):
            idle[team.queue.context, team.queue.sequence] = team
    return idle


cdef Team agree_on_team(CommState state, str call):
    cdef Team parent = state.team
    cdef Team team
    cdef dict idle = idle_teams(state)
    offer = parent.job.contexts.new(), call, len(with_segments) < MOST_SEGMENTS, tuple(idle)
    contexts, calls, have_space, spares = zip(
        *start(gather_payloads(parent, DUP, ALLGATHER, offer, -1)).run(NEVER))
    for rank, theirs in enumerate(calls):
        if theirs != calls[0]:
            raise MismatchError(
                f"{call}: rank 0 called {calls[0]}, but rank {rank} called {theirs}. Every rank "
                "must make its persistent collectives in the same order.")
    idle_everywhere = set(idle).intersection(*spares)
    if idle_everywhere:
        team = idle[min(idle_everywhere)]
        with suppress(ValueError):  # newer ones have displaced it meanwhile
            state.spare_teams.remove(team)
        return team
    team = parent.of_ranks(range(parent.queue.size), contexts[0])
    if team.segment_state != SET_UP and all(have_space):
        with_segments.add(team)
        start(init_barrier(team, SETUP)).run(NEVER)  # so that no Start has to map the segments
    else:
        team.segment_state = SET_UP  # so it uses messages
    return team


def private_state(CommState state, str call):
    """Return the state of another team of the same ranks and neighbours. This is collective."""
    cdef Team team = agree_on_team(state, call)
    cdef CommState private = CommState(team, state.local_ranks, state.remote_ranks)
    private.neighbors = state.neighbors
    state.private_states.add(private)
    if team in with_segments:
        weakref.finalize(private, state.spare_teams.append, team).atexit = False
    return private
