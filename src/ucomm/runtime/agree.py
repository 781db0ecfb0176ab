"""A roll call by messages, for ranks of several jobs, which have no store in common.

Every rank tells all others its answer. Ranks may then differ about one that died meanwhile, so
each in turn passes its list on to the higher ranks, which take it for their own. Once a rank that
survives has had its turn, all higher ones hold the same list; and the lower ones are dead.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ucomm.collectives.tasks.team import Team
from ucomm.comm.communicator import over
from ucomm.errors import RankFailedError
from ucomm.runtime.watchdog import Roll

CONTEXT = 1 << 38  # which no job offers. Roll calls share it, and differ in their messages' keys.


def call_roll(team: Team, name: str, answer: object, conclude: Callable[[Any], None]) -> Roll:
    """Like `Watcher.call_roll`, for a team under `CONTEXT`."""

    def attend() -> None:
        try:
            answers = _agree(team, name, answer)
        except Exception as error:
            conclude(error)
        else:
            conclude({team.slots[rank]: each for rank, each in answers.items()})

    threading.Thread(target=attend, name="ucomm-roll-call", daemon=True).start()
    return Roll(name, team.slots, answer, conclude)


def _agree(team: Team, key: str, answer: object) -> dict[int, Any]:
    comm = over(team)
    answers = {}
    for rank in range(team.size):
        with suppress(RankFailedError):
            comm.send(answer, rank, key)
    for rank in range(team.size):
        with suppress(RankFailedError):
            answers[rank] = comm.recv(rank, key)
    for rank in range(team.rank):
        with suppress(RankFailedError):
            answers = comm.recv(rank, key)
    for rank in range(team.rank + 1, team.size):
        with suppress(RankFailedError):
            comm.send(answers, rank, key)
    return answers
