"""Fault-tolerant agreement, as in ULFM's MPI_Comm_agree, with the store as the arbiter.

Each member contributes a value. Once every member has contributed, left or failed, the result is
fixed, so all survivors learn the same values and the same list of departed ranks.
"""

from collections.abc import Iterable, Mapping
from typing import Any

_MAX_KEPT = 256  # beyond those that some member has yet to read


class _Agreement:
    """The state of one agreement."""

    def __init__(self, members: list[int]) -> None:
        self.members = members
        self.values: dict[int, Any] = {}
        self.departed: list[int] | None = None  # set when the result is fixed
        self.readers: set[int] = set()


class Agreements:
    """The agreements of one job, by name. The keys of ``departed`` are its left or failed ranks."""

    def __init__(self, departed: Mapping[int, int]) -> None:
        self._departed = departed
        self._agreements: dict[str, _Agreement] = {}

    def contribute(
        self, rank: int, name: str, members: Iterable[int], value: Any, last_try: bool
    ) -> dict[str, Any]:
        """Record a rank's value, and return the agreement's state.

        While the reply lists ``missing`` members, it has nothing else, and the rank asks again.
        After that, every member gets the same ``values`` and ``departed``. With ``last_try``, a
        rank that will wait no longer gets the values so far.
        """
        if name not in self._agreements:
            self._forget_old()
            self._agreements[name] = _Agreement([int(member) for member in members])
        agreement = self._agreements[name]
        if agreement.departed is None:
            agreement.values[rank] = value
        missing = self.missing(name)
        if missing and not last_try:
            return {"missing": missing}
        if not missing:
            agreement.readers.add(rank)
            if agreement.departed is None:
                agreement.departed = [
                    member for member in agreement.members if member in self._departed
                ]
        return {
            "missing": missing,
            "values": list(agreement.values.items()),
            "departed": agreement.departed,
        }

    def missing(self, name: str) -> list[int]:
        """The live members that have not contributed yet."""
        agreement = self._agreements.get(name)
        if agreement is None or agreement.departed is not None:
            return []
        absent = (rank for rank in agreement.members if rank not in agreement.values)
        return [rank for rank in absent if rank not in self._departed]

    def _forget_old(self) -> None:
        """Drop old agreements, except the decided ones that a live member has yet to read.

        An undecided one can go, because its waiting members keep sending their values.
        """
        for name, agreement in list(self._agreements.items())[:-_MAX_KEPT]:
            if agreement.departed is None or agreement.readers | self._departed.keys() >= set(
                agreement.members
            ):
                del self._agreements[name]
