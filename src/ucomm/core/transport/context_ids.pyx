"""Makes the ids of new teams, in the layout that context_ids.pxd describes."""

cimport cython
from libc.stdint cimport uint64_t

import os

cdef uint64_t FIRST_RANK_BIT = INTERNAL_BIT << 1
cdef uint64_t RANDOM_BIT = <uint64_t>1 << 62


@cython.final
cdef class ContextIds:
    """One rank's source of team ids, which it can offer without asking the other ranks.

    The team of all ranks has id 0.
    """

    cdef uint64_t latest

    def __init__(self, uint64_t rank):
        self.latest = team_id_of(rank * FIRST_RANK_BIT)

    def new(self):
        """Return an id that no rank has used or will use."""
        self.latest += 1
        return self.latest

    def randomize(self):
        """Count on from 59 random bits, since the ranks of other jobs have the same numbers."""
        cdef uint64_t start = int.from_bytes(os.urandom(8)) % RANDOM_BIT
        if not context_of_team(self.latest) & RANDOM_BIT:
            self.latest = team_id_of(RANDOM_BIT | start & ~(INTERNAL_BIT | AGREEMENT_CONTEXT))
