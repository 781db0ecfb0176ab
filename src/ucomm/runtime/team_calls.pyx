"""What the APIs do on a bare team: exchange Python objects, and make new teams from it."""

cimport cython

from ucomm._util.arguments cimport integer
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLTOALL, BARRIER, CART, CREATE, DUP, GATHER, GRAPH, SPLIT)
from ucomm.collectives.calls.exchanges cimport (
    gather_payloads, init_alltoall, init_bcast, init_gather)
from ucomm.collectives.calls.results cimport ListResult
from ucomm.collectives.tasks.composite cimport Composite, open_composite, start
from ucomm.collectives.tasks.request cimport Collective, init_barrier
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.transport.context_ids cimport INTERNAL_BIT, team_id_of
from ucomm.core.worker.request cimport NEVER, deadline_of
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.p2p.payloads cimport (
    probe_payload, receive_payload, send_payload, sendrecv_payload)

from hashlib import blake2b

import numpy as np

from ucomm.errors import MismatchError
from ucomm.runtime.group import Group
from ucomm.runtime.p2p.wildcard import ANY


# Messages and collectives of Python objects on a bare team.
#
# The runtime and ``ucomm.MPI`` use these for their own bookkeeping, so that neither needs a
# ``ucomm.Comm``. The callers have checked the ranks.


def send(Team team not None, obj, int dest, str key, timeout=None):
    """Send an object under a key."""
    send_payload(team, obj, dest, key, None, deadline_of(timeout), "send")


def recv(Team team not None, int source, str key, timeout=None):
    """Return the next object that a rank has sent under a key."""
    return receive_payload(team, source, key, None, None, None, deadline_of(timeout), "recv")


def sendrecv(Team team not None, obj, int peer, str key):
    """Send an object to a rank, and return the one that it sends."""
    return sendrecv_payload(team, obj, peer, peer, key, None, None, None, NEVER)


def has_message(Team team not None, str key):
    """Say whether any rank's message under a key has arrived. It stays to be received."""
    return probe_payload(team, ANY, key, False, NEVER) is not None


cpdef object run(Collective request):
    """Start a collective, and return its result."""
    return start(request).run(NEVER)


def post(Collective request not None):
    """Start a collective, and return the Request to wait for."""
    return start(request).release_to_caller()


def barrier(Team team not None):
    """Return once every rank has called this."""
    run(init_barrier(team, BARRIER))


def bcast(Team team not None, obj, int root):
    """Return the root's object."""
    return run(init_bcast(team, obj, root, None))


def gather(Team team not None, obj, int root):
    """Return a list of every rank's object on the root, and None elsewhere."""
    return run(init_gather(team, GATHER, obj, root, None, None))


def allgather(Team team not None, obj):
    """Return a list of every rank's object."""
    return run(init_gather(team, ALLGATHER, obj, -1, None, None))


def alltoall(Team team not None, list objs):
    """Send ``objs[r]`` to rank r, and return the objects received, in rank order."""
    return run(init_alltoall(team, ALLTOALL, None, objs, None))


def abort(Team team not None, int status):
    """End every process of the team's job with an exit status."""
    require_open(team.worker)
    team.job.abort(status)


# Makes new teams from an existing one, for both APIs.
#
# The members of a new team must agree on its context id. Each ``init_`` function returns a
# collective that does so, not yet started. Its result is ``wrap(new_team)``, by which an API makes
# its own kind of communicator, or None on a rank that is left out.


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
    if team.rank == ranks[0]:
        context = team.job.contexts.new()
        for rank in ranks[1:]:
            send(via or team, context, rank, key, timeout)
    else:
        context = recv(via or team, ranks[0], key, timeout)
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
