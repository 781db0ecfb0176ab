"""The exceptions that ucomm raises."""

import builtins
from collections.abc import Iterable

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from typing import Any


class Error(Exception):
    """Base of ucomm's exceptions. Plain misuse raises TypeError, ValueError or BufferError."""

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in vars(self).items() if name != "request"}
        return type(self), self.args, state  # a request cannot leave its process


class MismatchError(Error):
    """Ranks disagree about a call, or a message does not fit the buffer given for it."""

    payload: "Any" = None
    """What arrived, where it had to be received before it could be checked."""


class TypeMismatchError(MismatchError, TypeError):
    """What arrived has another type than ``out``."""


class ShapeMismatchError(MismatchError, ValueError):
    """What arrived has a shape that does not fit ``out``."""


class RankFailedError(Error):
    """A rank that the call depends on has died or left the job."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(ranks)


class DeadlockError(Error):
    """Ranks wait for each other in a cycle that nothing can break."""

    request: "Any" = None
    """The unfinished operation, to be waited on again; None if it was cancelled."""


class TimeoutError(Error, builtins.TimeoutError):
    """A call's ``timeout`` has passed."""

    request: "Any" = None
    """The unfinished operation, to be waited on again; None if it was cancelled."""


class ClosedError(Error):
    """The communicator was freed or revoked, or belongs to a parent process."""


class ConfigError(Error):
    """A setting is wrong, or the job cannot be joined as described."""


class TransportError(Error):
    """UCX or the connection to the store failed."""


def is_secondary(error: BaseException | None) -> bool:
    """Say whether another rank's failure has caused this exception."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, RankFailedError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
