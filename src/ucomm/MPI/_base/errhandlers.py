"""MPI.Errhandler, and the calling of an object's error handler before its call raises."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from ucomm._util.format import log_error
from ucomm.errors import Error
from ucomm.MPI._base import errors
from ucomm.MPI._base.constants import ERR_ARG, SUCCESS
from ucomm.MPI._base.handles import Handle
from ucomm.runtime import team_calls
from ucomm.runtime.init import world_team

_Handle = TypeVar("_Handle", bound=Handle)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(eq=False)
class ErrhandlerState:
    """What an Errhandler refers to: a function of the handle and the exception."""

    function: Callable[[Any, errors.Exception], object]


class Errhandler(Handle):
    """What a communicator or window does about an error."""

    __slots__ = ()

    def Free(self) -> None:
        """Make this handle null. Objects that use the handler go on using it."""
        self._live("Free")
        self._clear()


def _abort(handle: object, error: errors.Exception) -> None:
    log_error(f"fatal MPI error: {error}")
    team_calls.abort(world_team(), error.Get_error_class() % 256 or 1)


ERRHANDLER_NULL = Errhandler._constant("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._constant("ERRORS_RETURN", ErrhandlerState(lambda handle, error: None))
ERRORS_ABORT = Errhandler._constant("ERRORS_ABORT", ErrhandlerState(_abort))
ERRORS_ARE_FATAL = Errhandler._constant("ERRORS_ARE_FATAL", ErrhandlerState(_abort))

_default: ErrhandlerState = ERRORS_RETURN._state


def set_default(errhandler: Errhandler) -> None:
    """Choose the handler of the objects that have none of their own."""
    global _default
    _default = errhandler._state


def handler_from(errhandler: Errhandler | None, call: str) -> ErrhandlerState | None:
    """Return the handler that an optional argument names. None and null name none."""
    if errhandler is None or errhandler == ERRHANDLER_NULL:
        return None
    return cast(ErrhandlerState, Errhandler._state_of(errhandler, call))


def handler_of(handle: Handle | None) -> ErrhandlerState:
    """Return the handle's own error handler, or else the default one."""
    own = getattr(None if handle is None else handle._state, "errhandler", None)
    return own or getattr(handle, "_null_errhandler", None) or _default  # FILE_NULL has one


def report(handle: Handle | None, error: BaseException) -> BaseException:
    """Translate an error, call the handle's error handler once for it, and return what to raise."""
    if not isinstance(error, Error):
        return error
    translated = errors.translate(error)
    if not vars(translated).get("_reported"):
        vars(translated)["_reported"] = True
        handler_of(handle).function(handle, translated)
    return translated


def reported(
    method: Callable[Concatenate[_Handle, _Arguments], _Result],
) -> Callable[Concatenate[_Handle, _Arguments], _Result]:
    """Decorate a method so that its errors go through `report`."""

    @functools.wraps(method)
    def wrapper(self: _Handle, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(self, *args, **kwargs)
        except Error as error:
            raised = report(self if isinstance(self, Handle) else None, error)
            raise raised from raised.__cause__

    return wrapper


class ErrorHandling(Handle):
    """The error-handler calls of a class whose state has an ``errhandler``."""

    __slots__ = ()

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], None]) -> Errhandler:
        """Return a handler that calls ``errhandler_fn(handle, code)`` before each error."""
        if not callable(errhandler_fn):
            raise TypeError(f"Create_errhandler: {errhandler_fn!r} is not callable")
        return Errhandler._of(
            ErrhandlerState(lambda handle, error: errhandler_fn(handle, int(error)))
        )

    def Get_errhandler(self) -> Errhandler:
        """Return the error handler."""
        self._live("Get_errhandler")
        return Errhandler._of(handler_of(self))

    @reported
    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Set the error handler."""
        state = self._live("Set_errhandler")
        state.errhandler = Errhandler._state_of(errhandler, "Set_errhandler")

    def Call_errhandler(self, errorcode: int) -> None:
        """Call the error handler. This raises nothing."""
        self._live("Call_errhandler")
        self._call_errhandler(errorcode)

    def _call_errhandler(self, errorcode: int) -> None:
        if operator.index(errorcode) < SUCCESS:
            raise errors.failure(ERR_ARG, f"Call_errhandler: {errorcode} is no error code")
        handler_of(self).function(self, errors.Exception(errorcode))
