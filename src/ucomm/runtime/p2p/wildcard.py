"""The wildcard for sources and tags."""

import enum


class Wildcard(enum.Enum):
    """The type of ``ANY``, which is no integer, so that a miscomputed rank never means anyone."""

    ANY = "ANY"

    def __repr__(self) -> str:
        return "ANY"


ANY = Wildcard.ANY
