"""Roll calls: each member gives an answer, and learns those of the others."""

from collections.abc import Mapping
from typing import Any

_MAX_KEPT = 256  # beyond those that some member has yet to read


class _Agreement:
    def __init__(self, members: list[int]) -> None:
        self.members = members
        self.values: dict[int, Any] = {}
        self.departed: list[int] | None = None  # fixed when the last member has answered or gone
        self.readers: set[int] = set()


class Agreements:
    """The roll calls of one job, whose absent ranks are the keys of ``departed``."""

    def __init__(self, departed: Mapping[int, int]) -> None:
        self._departed = departed
        self._agreements: dict[str, _Agreement] = {}

    def contribute(
        self, rank: int, name: str, members: list[int], value: Any, last_try: bool
    ) -> dict[str, Any]:
        """Members ask again until none is ``missing``, and then all get the same reply."""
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
        """The members that are still there and have not answered."""
        agreement = self._agreements.get(name)
        members = [] if agreement is None or agreement.departed is not None else agreement.members
        return [
            rank
            for rank in members
            if agreement and rank not in agreement.values and rank not in self._departed
        ]

    def _forget_old(self) -> None:
        """An open roll can go too, since those who wait for it repeat their answers."""
        for name, agreement in list(self._agreements.items())[:-_MAX_KEPT]:
            if agreement.departed is None or agreement.readers | self._departed.keys() >= set(
                agreement.members
            ):
                del self._agreements[name]
