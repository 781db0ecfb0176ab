"""Makes new teams out of an old one. ``wrap`` turns a team into its communicator."""

from ucomm._util.arguments cimport integer
from ucomm.collectives.base.signature cimport ALLGATHER, CREATE, DUP, SPLIT
from ucomm.collectives.calls.gather cimport gather_payloads
from ucomm.collectives.calls.results cimport Listing
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport Team

import numpy as np

from ucomm.errors import MismatchError
from ucomm.runtime.group import Group


cdef Collective deriving(Team team, int kind, claim, finish):
    """Gather every rank's claim. The result is ``finish(derive, claims)``.

    ``derive(ranks)`` makes the team of those ranks. Each rank offers a context that nobody else
    can, and a new team takes its first member's.
    """
    made = []  # so that settling again after an interrupt does not use the context twice

    def convert(offers):
        def derive(ranks):
            if not made:
                made.append(team.of_ranks(ranks, offers[ranks[0]][0]))
            return made[0]

        return finish(derive, [claim for _, claim in offers])

    cdef Listing request = gather_payloads(
        team, kind, ALLGATHER, (team.job.new_context(), claim), -1)
    request.convert = convert
    return request


cdef Collective duplicating(Team team, wrap):
    return deriving(team, DUP, None, lambda derive, _: wrap(derive(range(team.size))))


cdef Collective splitting(Team team, color, key, wrap):
    if color is not None and not isinstance(color, (str, bool, np.bool_)):
        color = integer(color, "split", "color")

    def finish(derive, claims):
        if color is None:
            return None
        members = [(claim[1], rank) for rank, claim in enumerate(claims) if claim[0] == color]
        return wrap(derive([rank for _, rank in sorted(members)]))

    return deriving(team, SPLIT, (color, integer(key, "split", "key")), finish)


cdef object group_of(Team team):
    identities = team.worker.identities
    return Group([identities[slot] for slot in team.slots], identities[team.slots[team.rank]])


cdef Collective creating(Team team, group, wrap):
    if not isinstance(group, Group):
        raise TypeError(f"create: group must be a ucomm.Group, not {group!r}")
    ranks = group.translate(range(group.size), group_of(team))
    if None in ranks:
        raise ValueError(
            f"create: rank {ranks.index(None)} of the group is not in the communicator")

    def finish(derive, claims):
        for rank in ranks:
            if claims[rank] != ranks:
                raise MismatchError(
                    f"create: rank {team.rank} passed the group of ranks {ranks}, but its member "
                    f"{rank} passed {claims[rank]}")
        return wrap(derive(ranks)) if team.rank in ranks else None

    return deriving(team, CREATE, ranks, finish)
