"""The attributes (keyvals) and names of communicators, datatypes and windows."""

import itertools
import operator
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from ucomm.MPI._base import errors
from ucomm.MPI._base.constants import ERR_KEYVAL, ERR_OTHER, KEYVAL_INVALID, MAX_OBJECT_NAME
from ucomm.MPI._base.errhandlers import reported
from ucomm.MPI._base.handles import Handle

Callback = Callable[[Any, int, Any], Any]


class Keyval(NamedTuple):
    """A key's callbacks. Each attribute holds them too, since it may outlive the key."""

    copy: Callback | bool | None
    delete: Callback | None
    integers_only: bool


_keyvals: dict[int, Keyval] = {}
_new_keyvals = itertools.count(100)  # above the predefined ones


class Attributes(Handle):
    """The attribute calls of a class whose state has a dict ``attributes``."""

    __slots__ = ()

    def _predefined_attributes(self) -> dict[int, Any]:
        """The values under the predefined keys that this class has; None where one is unset."""
        return {}

    @reported
    def Get_attr(self, keyval: int) -> Any:
        """Return the value under a key, or None."""
        attributes = self._live("Get_attr").attributes
        if keyval in attributes:
            return attributes[keyval][1]
        if keyval not in _keyvals and keyval in (predefined := self._predefined_attributes()):
            return predefined[keyval]
        _look_up("Get_attr", keyval)
        return None

    @reported
    def Set_attr(self, keyval: int, attrval: Any) -> None:
        """Store a value under a key, deleting the one that was there."""
        attributes = self._live("Set_attr").attributes
        key = _look_up("Set_attr", keyval)
        value = operator.index(attrval) if key.integers_only else attrval
        _delete(self, keyval)
        attributes[keyval] = key, value

    @reported
    def Delete_attr(self, keyval: int) -> None:
        """Delete the value under a key, if there is one."""
        if keyval not in self._live("Delete_attr").attributes:
            _look_up("Delete_attr", keyval)
        _delete(self, keyval)

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | None = None,
        nopython: bool = False,
    ) -> int:
        """Return a new key. Both callbacks take the object, the key and the value.

        ``copy_fn`` returns a duplicate's value, or NotImplemented for none; True passes the value
        on as it is. With ``nopython`` values are integers.
        """
        keyval = next(_new_keyvals)
        _keyvals[keyval] = Keyval(copy_fn, delete_fn, bool(nopython))
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """Free a key, and return KEYVAL_INVALID. Values under it stay until they are deleted."""
        _look_up("Free_keyval", keyval)
        del _keyvals[keyval]
        return KEYVAL_INVALID


class Named(Handle):
    """The naming calls of a class whose state has a ``name``."""

    __slots__ = ()
    _null_name: str

    def Get_name(self) -> str:
        """Return the name."""
        return self._null_name if self._state is None else str(self._state.name)

    def Set_name(self, name: str) -> None:
        """Set the name, which is cut to MAX_OBJECT_NAME - 1 characters."""
        self._live("Set_name").name = errors.text_of("Set_name: name", name)[: MAX_OBJECT_NAME - 1]

    name = property(Get_name, Set_name)


def copy_attributes(old: Handle, new: Handle) -> None:
    """Copy attributes to a duplicate, as each key's copy callback decides."""
    for keyval, (key, value) in list(old._state.attributes.items()):
        if key.copy is not True:
            value = _call("copy", key.copy, old, keyval, value) if key.copy else NotImplemented
        if value is not NotImplemented:
            new._state.attributes[keyval] = key, value


def delete_attributes(handle: Handle) -> None:
    """Delete all attributes, the newest first."""
    attributes = handle._state.attributes
    while attributes:
        _delete(handle, next(reversed(attributes)))


def _look_up(call: str, keyval: int) -> Keyval:
    key = _keyvals.get(operator.index(keyval))
    if key is None:
        raise errors.failure(ERR_KEYVAL, f"{call}: {keyval} is not a live key from Create_keyval")
    return key


def _delete(handle: Handle, keyval: int) -> None:
    attributes = handle._state.attributes
    if keyval in attributes:
        key, value = attributes.pop(keyval)
        if key.delete:
            _call("delete", key.delete, handle, keyval, value)


def _call(purpose: str, callback: Callback, handle: Handle, keyval: int, value: Any) -> Any:
    """Run a key's callback. As in mpi4py, its exception is printed and becomes ERR_OTHER."""
    try:
        return callback(handle, keyval, value)
    except errors.Exception:
        raise
    except Exception as error:
        traceback.print_exc()
        text = f"the {purpose} callback of key {keyval} raised {error!r}"
        raise errors.failure(ERR_OTHER, text) from error
