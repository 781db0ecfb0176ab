"""Going on after ranks have died: MPI's user-level failure mitigation."""

import functools
import operator
from typing import Any

import numpy as np

from ucomm._util.format import name_ranks
from ucomm.errors import RankFailedError
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.errhandlers import reported
from ucomm.MPI._base.errors import whole_number
from ucomm.MPI._comm.base import CommBasis
from ucomm.MPI._comm.group import Group
from ucomm.MPI._p2p.requests import Request


class Recovery(CommBasis):
    __slots__ = ()

    @reported
    def Revoke(self) -> None:
        """Make every rank's pending and later calls raise ERR_REVOKED, but for those here."""
        self._usable("Revoke").revoke()

    def Is_revoked(self) -> bool:
        """Say whether this rank has heard of a revocation."""
        return self._usable("Is_revoked").is_revoked()

    def Get_failed(self) -> Group:
        """Return the ranks that are known to have died, the acknowledged ones first."""
        return self._group_of(_failed(self._usable("Get_failed")))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        """Acknowledge the first of those, by default all, and return how many now are.

        Neither ``Agree`` nor a receive from ANY_SOURCE raises because of those.
        """
        state = self._usable("Ack_failed")
        for rank in _failed(state)[len(state.acknowledged) : num_to_ack]:
            state.acknowledge(rank)
        return len(state.acknowledged)

    def Agree(self, flag: int) -> int:
        """Return the bitwise and of the surviving ranks' flags; all get the same."""
        cell = np.array([whole_number(flag)], np.intc)
        Recovery.Iagree(self, cell).Wait()
        return int(cell[0])

    @reported
    def Iagree(self, flag: Any) -> Request:
        """Start ``Agree`` on a buffer of one C int, and return its Request."""
        state = self._usable("Agree")
        cell = np.frombuffer(flag, np.uint8)
        if cell.nbytes != np.intc().nbytes or not cell.flags.writeable:
            raise ValueError(f"Iagree: flag must be one writable C int, not {cell.nbytes} bytes")
        cell = cell.view(np.intc)

        def agree(answers: dict[int, list[Any]]) -> None:
            heard = state.remote_ranks or range(state.size)
            flags = [answers[rank][0] for rank in heard if rank in answers]
            cell[0] = functools.reduce(operator.and_, flags, -1)
            known = set.intersection(*(set(answer[1]) for answer in answers.values()))
            if lost := sorted(set(range(state.team.size)) - answers.keys() - known):
                text = f"Agree: {name_ranks(lost)} failed; call Ack_failed on every rank, or Shrink"
                raise RankFailedError(text, lost)

        answer = [int(cell[0]), list(state.acknowledged)]
        return Request._over(state.call_roll("agree", answer, agree), self)

    def Shrink(self) -> Any:
        """Return a communicator of the ranks that are still there."""
        shrunk, request = Recovery.Ishrink(self)
        request.Wait()
        return shrunk

    @reported
    def Ishrink(self) -> tuple[Any, Request]:
        """Start ``Shrink``. The communicator can be used once the request has finished."""
        old, new = self._usable("Shrink"), CommState()

        def adopt(made: Any) -> None:
            if old.local_ranks is None or old.remote_ranks is None:
                return new.adopt(made)
            local, remote = (
                [rank for rank in side if old.team.slots[rank] in alive]
                for alive in [set(CommState(made).team.slots)]
                for side in (old.local_ranks, old.remote_ranks)
            )
            return new.adopt(made, *self._among(local, remote))

        return self._child(new), Request._over(old.native.ishrink(), self, adopt)


def _failed(state: CommState) -> list[int]:
    return list(dict.fromkeys([*state.acknowledged, *state.failed_ranks()]))
