"""``Get_failed``, ``Ack_failed`` and ``Agree``, of MPI's user-level failure mitigation (ULFM).

This adds MPI's rules to ``runtime/ulfm.pyx``. A program *acknowledges* a rank's death to say that
it knows of it, after which ``Agree`` no longer raises for it.
"""

import functools
import operator
from typing import Any

import numpy as np

from ucomm._util.format import name_ranks
from ucomm.core.worker.request import Request
from ucomm.errors import RankFailedError
from ucomm.MPI._base.comm_state import CommState
from ucomm.runtime import ulfm


def failed_ranks(state: CommState) -> list[int]:
    """List the team's ranks that are known to have died, the acknowledged ones first."""
    return list(dict.fromkeys([*state.acknowledged, *ulfm.failed_ranks(state.team)]))


def acknowledge(state: CommState, count: int | None) -> int:
    """Acknowledge the first ``count`` of `failed_ranks`, and return how many now are."""
    for rank in failed_ranks(state)[len(state.acknowledged) : count]:
        state.acknowledge(rank)
    return len(state.acknowledged)


def start_agree(state: CommState, flag: Any) -> "Request[None]":
    """Start to replace a buffer's one C int by the bitwise and of the survivors' ints.

    On an intercommunicator, those are the remote group's ints.

    The request raises if a rank has died whose failure some survivor has not acknowledged.
    """
    value = np.frombuffer(flag, np.uint8)
    if value.nbytes != np.intc().nbytes or not value.flags.writeable:
        raise ValueError(f"Iagree: flag must be one writable C int, not {value.nbytes} bytes")
    value = value.view(np.intc)

    def conclude(answers: dict[int, list[Any]]) -> None:
        senders = state.remote_ranks or range(state.size)
        flags = [answers[rank][0] for rank in senders if rank in answers]
        value[0] = functools.reduce(operator.and_, flags, -1)
        acknowledged = set.intersection(*(set(answer[1]) for answer in answers.values()))
        if failed := sorted(set(range(state.team.size)) - answers.keys() - acknowledged):
            text = f"Agree: {name_ranks(failed)} failed; call Ack_failed on every rank, or Shrink"
            raise RankFailedError(text, failed)

    return ulfm.iagree(state.team, [int(value[0]), list(state.acknowledged)], conclude)
