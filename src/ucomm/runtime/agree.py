"""Agreement by messages, for ranks of several jobs, which have no store in common.

Every rank sends its answer to all others. Ranks may then differ about one that died meanwhile, so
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
from ucomm.runtime.watchdog import Agreement


def start_agreement(
    team: Team, name: str, answer: object, deliver: Callable[[Any], None]
) -> Agreement:
    """Like `Watchdog.start_agreement`, for a team under ``AGREEMENT_CONTEXT``."""

    def run() -> None:
        try:
            answers = _agree(team, name, answer)
        except Exception as error:
            deliver(error)
        else:
            deliver({team.peer_indexes[rank]: each for rank, each in answers.items()})

    threading.Thread(target=run, name="ucomm-agreement", daemon=True).start()
    return Agreement(name, team.peer_indexes, answer, deliver)


def _agree(team: Team, key: str, answer: object) -> dict[int, Any]:
    """Run the algorithm above, and return the answers by rank."""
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
