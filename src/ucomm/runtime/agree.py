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
from ucomm.errors import RankFailedError
from ucomm.runtime import team_calls
from ucomm.runtime.watchdog import Roll


def call_roll(team: Team, name: str, answer: object, conclude: Callable[[Any], None]) -> Roll:
    """Like `Watcher.call_roll`, for a team under ``AGREEMENT_CONTEXT``."""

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
    answers = {}
    for rank in range(team.size):
        with suppress(RankFailedError):
            team_calls.send(team, answer, rank, key)
    for rank in range(team.size):
        with suppress(RankFailedError):
            answers[rank] = team_calls.recv(team, rank, key)
    for rank in range(team.rank):
        with suppress(RankFailedError):
            answers = team_calls.recv(team, rank, key)
    for rank in range(team.rank + 1, team.size):
        with suppress(RankFailedError):
            team_calls.send(team, answers, rank, key)
    return answers
