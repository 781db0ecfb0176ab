"""Context ids, which keep the messages of different teams apart. None is ever used twice.

     61   60            40   39   38   37        0
    +---+------------------+----+----+-------------+
    | 0 | rank in the job  | I  | A  | counter     |   until the rank has met another job
    | 1 | random           | I  | A  | random, +1  |   from then on
    +---+------------------+----+----+-------------+

Each rank can thus offer ids without asking the others. The team of all ranks has id 0. A team's
queue shifts the id left by one, so the engine sees these bits one place higher.
"""

import itertools
import os

INTERNAL_BIT = 1 << 39
"""I: set in the id of a team's internal team, whose messages the program must not see."""

AGREEMENT_CONTEXT = 1 << 38
"""A: the one id of all agreements by messages, which differ in their messages' keys."""

_RANK_SHIFT = 40
_RANDOM_BIT = 1 << 61


class ContextIds:
    """The source of one rank's new context ids."""

    def __init__(self, rank: int) -> None:
        self._ids = itertools.count((rank << _RANK_SHIFT) + 1)

    def new(self) -> int:
        """Return an id that no rank has used or will use."""
        return next(self._ids)

    def randomize(self) -> None:
        """Count on from 59 random bits, since the ranks of other jobs have the same numbers."""
        if self.new() < _RANDOM_BIT:
            start = int.from_bytes(os.urandom(8)) % _RANDOM_BIT
            self._ids = itertools.count(_RANDOM_BIT | start & ~(INTERNAL_BIT | AGREEMENT_CONTEXT))
