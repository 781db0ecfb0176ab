"""MPI.Grequest: requests for work that the program does itself."""

import traceback
from collections.abc import Callable
from typing import Any, Self

from ucomm.MPI._base import errors
from ucomm.MPI._base.constants import ERR_OTHER, ERR_REQUEST
from ucomm.MPI._base.world import self_state
from ucomm.MPI._p2p.requests import Request, new_user_request
from ucomm.MPI._p2p.status import Status

Callback = Callable[..., None] | None


class GrequestCallbacks:
    """A generalized request's callbacks, which it calls when each is due."""

    def __init__(
        self, callbacks: dict[str, Callback], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._callbacks, self._args, self._kwargs = callbacks, args, kwargs
        self.is_complete = self.is_released = False

    def finish(self, status: Status, deallocates: bool) -> None:
        try:
            self._call("query", status)
        finally:
            if deallocates:
                self.release()

    def cancel(self, is_complete: bool) -> None:
        self._call("cancel", is_complete)

    def release(self) -> None:
        self.is_released = True
        if self.is_complete:
            self._call("free")
            self._callbacks = {}

    def _call(self, purpose: str, *first: object) -> None:
        callback = self._callbacks.get(purpose)
        try:
            if callback is not None:
                callback(*first, *self._args, **self._kwargs)
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, errors.Exception):
                raise
            text = f"the {purpose} callback of a generalized request raised {error!r}"
            raise errors.failure(ERR_OTHER, text) from error


class Grequest(Request):
    """A request that finishes when some thread calls ``Complete``."""

    __slots__ = ()

    def __new__(cls, request: Request | None = None) -> Self:
        self = super().__new__(cls, request)
        if self and getattr(self._state, "hooks", None) is None:
            raise TypeError("expected a generalized request")
        return self

    @classmethod
    def Start(
        cls,
        query_fn: Callback = None,
        free_fn: Callback = None,
        cancel_fn: Callback = None,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Self:
        """Return a new request. ``query_fn`` gets the status to fill, and ``cancel_fn`` whether
        the request is complete; all three get ``args`` and ``kwargs``.
        """
        callbacks = {"query": query_fn, "free": free_fn, "cancel": cancel_fn}
        hooks = GrequestCallbacks(callbacks, tuple(args or ()), dict(kwargs or {}))
        return cls._over(new_user_request(self_state("Start"), hooks))

    def Complete(self) -> None:
        """Say that the work is done."""
        Grequest.complete(self)

    def complete(self, obj: Any = None) -> None:
        """Say that the work is done, and give the object that ``wait`` returns."""
        state = self._live("Complete")
        if state.is_fulfilled:
            raise errors.failure(ERR_REQUEST, "Complete: the request is complete already")
        was_released, state.hooks.is_complete = state.hooks.is_released, True
        state.fulfil(obj)
        if was_released:
            state.hooks.release()
