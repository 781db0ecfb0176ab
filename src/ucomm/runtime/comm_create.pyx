"""Makes new teams from an existing one, for both APIs.

The members of a new team must agree on its context id. Each ``init_`` function returns a
collective that does so, not yet started. Its result is ``wrap(new_team)``, by which an API makes
its own kind of communicator, or None on a rank that is left out.
"""

cimport cython

from ucomm._util.arguments cimport integer
from ucomm.collectives.base.signature cimport ALLGATHER, CART, CREATE, DUP, GRAPH, SPLIT
from ucomm.collectives.calls.gather cimport gather_payloads
from ucomm.collectives.calls.results cimport ListResult
from ucomm.collectives.tasks.composite cimport Composite, open_composite
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.transport.context_ids cimport INTERNAL_BIT, team_id_of

from hashlib import blake2b

import numpy as np

from ucomm.errors import MismatchError
from ucomm.runtime.group import Group


@cython.final
@cython.internal
cdef class GraphCreation(Composite):
    """Converts the offers as it is finalized, which unlike a step can be repeated."""

    cdef object convert

    cdef object finalize(self):
        return self.convert(Composite.finalize(self))


def _gather_graph(Team team, ListResult offering, topo):
    """Gather the offers, and then all edges only if one is unmatched and has to be named."""
    offers = yield offering
    if sum([checksum for _, (_, checksum) in offers]):
        topo.all_edges = yield gather_payloads(
            team, GRAPH, ALLGATHER, (topo.sources, topo.destinations), -1)
    return offers


cdef Collective init_subteam(Team team, int kind, argument, choose_ranks, wrap, graph=None):
    """Gather every rank's ``argument``, from which ``choose_ranks`` lists the new team's members.

    Each rank offers a context id that no other can, and a new team takes its first member's.
    ``graph`` is the ``DistGraphTopo``, if the team is for one.
    """
    made = []  # so that finalizing again after an interrupt does not use the id twice

    def convert(offers):
        ranks = choose_ranks([argument for _, argument in offers])
        if team.rank not in ranks:
            return None
        if not made:
            made.append(team.of_ranks(ranks, offers[ranks[0]][0]))
        return wrap(made[0])

    cdef ListResult request = gather_payloads(
        team, kind, ALLGATHER, (team.job.contexts.new(), argument), -1)
    if graph is None:
        request.convert = convert
        return request
    cdef GraphCreation creation = GraphCreation.__new__(GraphCreation)
    open_composite(creation, team, kind, -1, _gather_graph(team, request, graph))
    creation.convert = convert
    return creation


def init_dup(Team team, wrap):
    """Return the collective that makes a team of the same ranks."""
    return init_subteam(team, DUP, None, lambda _: range(team.size), wrap)


def init_split(Team team, color, key, wrap):
    """Return the collective that makes a team of each color but None, in order of ``key``."""
    if color is not None and not isinstance(color, (str, bool, np.bool_)):
        color = integer(color, "split", "color")

    def choose_ranks(passed):
        members = [(each[1], rank) for rank, each in enumerate(passed) if each[0] == color]
        return () if color is None else [rank for _, rank in sorted(members)]

    return init_subteam(team, SPLIT, (color, integer(key, "split", "key")), choose_ranks, wrap)


def init_create(Team team, group, wrap):
    """Return the collective that makes a team of a group. Ranks may pass disjoint groups."""
    if not isinstance(group, Group):
        raise TypeError(f"create: group must be a ucomm.Group, not {group!r}")
    ranks = group.translate(range(group.size), group_of(team))
    if None in ranks:
        raise ValueError(
            f"create: rank {ranks.index(None)} of the group is not in the communicator")
    # A hash stands for the members, or every rank would gather every rank's list.
    summary = len(ranks), blake2b(np.array(ranks, "<i4").tobytes(), digest_size=16).digest()

    def choose_ranks(passed):
        for rank in ranks:
            if passed[rank] != summary:
                raise MismatchError(
                    f"create: rank {team.rank} passed the group of ranks {ranks}, but its member "
                    f"{rank} passed another, of size {passed[rank][0]}")
        return ranks

    return init_subteam(team, CREATE, summary, choose_ranks, wrap)


def init_topology(Team team, str call, topo, wrap):
    """Return the collective that makes the team of a ``Topo``. ``wrap`` gets both."""

    def choose_ranks(passed):
        topo.connect(call, team.rank, passed)
        return topo.ranks

    kind = GRAPH if topo.grid is None else CART
    return init_subteam(team, kind, topo.argument, choose_ranks, lambda made: wrap(made, topo),
                        topo if topo.is_distributed else None)


def create_group(Team team not None, ranks, str key, timeout=None, Team via=None):
    """Return the team of ``ranks``, which alone call this, as in MPI_Comm_create_group.

    The first sends the others a context id under ``key``, on ``via`` if that is given.
    """
    from ucomm.runtime import team_calls  # which most programs never need

    if team.rank == ranks[0]:
        context = team.job.contexts.new()
        for rank in ranks[1:]:
            team_calls.send(via or team, context, rank, key, timeout)
    else:
        context = team_calls.recv(via or team, ranks[0], key, timeout)
    return team.of_ranks(ranks, context)


def subteam(Team team not None, ranks, context):
    """Return the team of some of a team's ranks, under a context id that they have agreed on."""
    return team.of_ranks(ranks, context)


def internal_team(Team team not None):
    """Return a team of the same ranks, for messages that the program must not see."""
    return team.of_ranks(range(team.size), team_id_of(team.queue.context | INTERNAL_BIT))


cpdef object group_of(Team team):
    """Return the Group of a team's ranks."""
    identities = team.worker.identities
    return Group([identities[peer] for peer in team.peer_indexes],
                 identities[team.peer_indexes[team.rank]])
