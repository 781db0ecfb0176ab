"""MPI's error codes, and the exception that carries one."""

import builtins
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from ucomm import errors as native
from ucomm.MPI._base import constants
from ucomm.MPI._base.constants import ERR_ARG, ERR_LASTCODE, ERR_UNKNOWN, SUCCESS

_CODES_OF_NATIVE = {
    native.RankFailedError: constants.ERR_PROC_FAILED,
    native.ClosedError: constants.ERR_REVOKED,
    native.MismatchError: constants.ERR_NOT_SAME,
    native.TimeoutError: constants.ERR_PENDING,
    native.Error: constants.ERR_OTHER,
}

_names = {code: name for name, code in vars(constants).items() if name.startswith("ERR_")}
_names[SUCCESS] = "SUCCESS"
_added_classes: dict[int, int] = {}  # by code; a class is its own
_added_strings: dict[int, str] = {}
_new_codes = itertools.count(ERR_LASTCODE + 1)


def _comparison(compare: Callable[[int, Any], Any]) -> Callable[["Exception", object], Any]:
    def method(self: "Exception", other: object) -> Any:
        return compare(int(self), int(other) if isinstance(other, Exception) else other)

    return method


class Exception(native.Error, RuntimeError):
    """An error of an MPI call. It compares and hashes as its code does."""

    _code = ERR_UNKNOWN
    _native_class: type[native.Error] | None = None

    def __init__(self, ierr: int = SUCCESS, /) -> None:
        code = int(ierr)
        self._code = code if code >= SUCCESS else ERR_UNKNOWN
        super().__init__(self._code)

    def Get_error_code(self) -> int:
        """Return the error code."""
        return self._code

    def Get_error_class(self) -> int:
        """Return the class of the error code."""
        return _added_classes.get(self._code, self._code if self._code in _names else ERR_UNKNOWN)

    def Get_error_string(self) -> str:
        """Return the message."""
        return str(self)

    error_code = property(Get_error_code)
    error_class = property(Get_error_class)
    error_string = property(Get_error_string)

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)

    def __hash__(self) -> int:
        return hash(self._code)

    def __int__(self) -> int:
        return self._code

    def __bool__(self) -> bool:
        return self._code != SUCCESS

    def __str__(self) -> str:
        if self.args and isinstance(self.args[0], str):
            return self.args[0]
        known = self._code in _names or self._code in _added_classes
        return Get_error_string(self._code) if known else f"unknown error code {self._code}"

    def __repr__(self) -> str:
        return f"MPI.Exception({self._code})"

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            _new_exception,
            (self._native_class or type(self), self.args),
            super().__reduce__()[2],
        )


def failure(code: int, text: str) -> Exception:
    """Return an MPI.Exception with a code, and a text that names the call and the cause."""
    error = Exception(code)
    error.args = (text,)
    return error


def translate(error: native.Error) -> Exception:
    """Return one of ucomm's errors as an MPI.Exception that is still of its own class too."""
    if isinstance(error, Exception):
        return error
    translated = _new_exception(type(error), error.args)
    vars(translated).update(vars(error))
    translated._code = next(
        code for kind, code in _CODES_OF_NATIVE.items() if isinstance(error, kind)
    )
    translated.__cause__, translated.__suppress_context__ = error.__cause__, True
    return translated.with_traceback(error.__traceback__)


def revoked_error(call: str) -> Exception:
    """Return the error of a call on a communicator that has been revoked."""
    return failure(constants.ERR_REVOKED, f"{call}: the communicator has been revoked")


@functools.cache
def _mpi_class_of(kind: type[native.Error]) -> type[Exception]:
    """The class that derives from both MPI.Exception and one of ucomm's error classes."""
    if issubclass(kind, Exception):
        return kind
    bases = (Exception,) if kind is native.Error else (Exception, kind)
    return type(kind.__name__, bases, {"_native_class": kind, "__module__": kind.__module__})


def _new_exception(kind: type[native.Error], args: tuple[Any, ...]) -> Exception:
    """Make an instance of `_mpi_class_of` without ``__init__``, whose arguments differ by class."""
    translated = _mpi_class_of(kind)  # type: ignore[arg-type]
    allocator = OSError if issubclass(translated, OSError) else builtins.Exception
    error: Exception = allocator.__new__(translated)
    error.args = args
    return error


def Get_error_class(errorcode: int) -> int:
    """Return the class of an error code."""
    code = int(errorcode)
    if code not in _names and code not in _added_classes:
        raise failure(ERR_ARG, f"Get_error_class: {code} is no error code")
    return _added_classes.get(code, code)


def Get_error_string(errorcode: int) -> str:
    """Return the text of an error code."""
    code = int(errorcode)
    if code in _added_classes:
        return _added_strings.get(code, "")
    if code not in _names:
        raise failure(ERR_ARG, f"Get_error_string: {code} is no error code")
    return f"MPI_{_names[code]}"


def Add_error_class() -> int:
    """Return a new error class."""
    code = next(_new_codes)
    _added_classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    """Return a new error code of a class."""
    if errorclass not in _names and _added_classes.get(errorclass) != errorclass:
        raise failure(ERR_ARG, f"Add_error_code: {errorclass} is no error class")
    code = next(_new_codes)
    _added_classes[code] = errorclass
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    """Set the text of an added error code or class."""
    _require_added("Add_error_string", errorcode)
    _added_strings[errorcode] = text_of("Add_error_string: string", string)


def Remove_error_string(errorcode: int) -> None:
    """Remove the text of an added error code or class."""
    if _added_strings.pop(errorcode, None) is None:
        raise failure(ERR_ARG, f"Remove_error_string: no text was added for {errorcode}")


def Remove_error_code(errorcode: int) -> None:
    """Remove an added error code, whose text must have been removed."""
    _remove("Remove_error_code", errorcode, is_class=False)


def Remove_error_class(errorclass: int) -> None:
    """Remove an added error class, whose text and codes must have been removed."""
    _remove("Remove_error_class", errorclass, is_class=True)


def last_used_code() -> int:
    """Return the value of the attribute LASTUSEDCODE."""
    return max([ERR_LASTCODE, *_added_classes.values()])


def text_of(what: str, value: object) -> str:
    """Return an argument that may be given as str or as bytes, as a str."""
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}")
    return value


def as_int(value: Any) -> int:
    """Return an integer argument. As in mpi4py, any other number is truncated to one."""
    return int(value) if hasattr(value, "__int__") else operator.index(value)


def _require_added(call: str, code: int) -> None:
    if code not in _added_classes:
        raise failure(ERR_ARG, f"{call}: {code} is not from Add_error_class or Add_error_code")


def _remove(call: str, code: int, is_class: bool) -> None:
    _require_added(call, code)
    if (_added_classes[code] == code) != is_class:
        raise failure(ERR_ARG, f"{call}: {code} is an error {'code' if is_class else 'class'}")
    if code in _added_strings or list(_added_classes.values()).count(code) > 1:
        raise failure(ERR_ARG, f"{call}: {code} still has a text or codes; remove them first")
    del _added_classes[code]
