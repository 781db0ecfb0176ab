"""Roll calls: each member gives an answer, and learns those of the others."""

from collections.abc import Mapping
from typing import Any

_KEPT = 256  # beyond those that some member has yet to read


class _Roll:
    def __init__(self, members: list[int]) -> None:
        self.members = members
        self.answers: dict[int, Any] = {}
        self.gone: list[int] | None = None  # fixed when the last member has answered or gone
        self.readers: set[int] = set()


class Rolls:
    """The roll calls of one job, whose absent ranks are the keys of ``gone``."""

    def __init__(self, gone: Mapping[int, int]) -> None:
        self._gone = gone
        self._rolls: dict[str, _Roll] = {}

    def answer(
        self, rank: int, name: str, members: list[int], answer: Any, last_try: bool
    ) -> dict[str, Any]:
        """Members ask again until none is ``missing``, and then all get the same reply."""
        if name not in self._rolls:
            self._forget_old()
            self._rolls[name] = _Roll([int(member) for member in members])
        roll = self._rolls[name]
        if roll.gone is None:
            roll.answers[rank] = answer
        missing = self.missing(name)
        if missing and not last_try:
            return {"missing": missing}
        if not missing:
            roll.readers.add(rank)
            if roll.gone is None:
                roll.gone = [member for member in roll.members if member in self._gone]
        return {"missing": missing, "answers": list(roll.answers.items()), "gone": roll.gone}

    def missing(self, name: str) -> list[int]:
        """The members that are still there and have not answered."""
        roll = self._rolls.get(name)
        members = [] if roll is None or roll.gone is not None else roll.members
        return [
            rank for rank in members if roll and rank not in roll.answers and rank not in self._gone
        ]

    def _forget_old(self) -> None:
        """An open roll can go too, since those who wait for it repeat their answers."""
        for name, roll in list(self._rolls.items())[:-_KEPT]:
            if roll.gone is None or roll.readers | self._gone.keys() >= set(roll.members):
                del self._rolls[name]
