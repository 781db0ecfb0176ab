"""MPI.Info: hints, as a mapping of strings."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import as_int, failure, text_of
from ucomm.MPI._base.handles import Handle

Items: TypeAlias = "Info | Mapping[str, str] | Iterable[tuple[str, str]]"

_KINDS_KEY, _MEMORY_KINDS = "mpi_memory_alloc_kinds", ("mpi", "system", "cuda")


class Info(Handle):
    """Hints for a call, as a mapping of strings. Its state is a dict."""

    __slots__ = ()

    @classmethod
    def Create(cls, items: "Items | None" = None) -> Self:
        """Return a new Info, which holds ``items`` if they are given."""
        info = cls._of({})
        if items is not None:
            info.update(items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        """Return a description of how this process, or one with ``args``, was started."""
        return cls._of(_describe_start(sys.orig_argv if args is None else args))

    def Free(self) -> None:
        """Make this handle null."""
        self._freeable("Free")
        self._clear()

    def Dup(self) -> Self:
        """Return an independent copy."""
        return self._of(dict(self._live("Dup")))

    def Get(self, key: str) -> str | None:
        """Return the value under a key, or None."""
        value: str | None = self._live("Get").get(text_of("Get: key", key))
        return value

    def Set(self, key: str, value: str) -> None:
        """Store a value under a key."""
        hints = self._live("Set")
        key, value = text_of("Set: key", key), text_of("Set: value", value)
        if not 0 < len(key) <= constants.MAX_INFO_KEY:
            text = f"Set: a key has 1 to {constants.MAX_INFO_KEY} characters, not {len(key)}"
            raise failure(constants.ERR_INFO_KEY, text)
        hints[key] = value

    def Delete(self, key: str) -> None:
        """Remove a key, which must be there."""
        if self._live("Delete").pop(text_of("Delete: key", key), None) is None:
            raise failure(constants.ERR_INFO_NOKEY, f"Delete: there is no key {key!r}")

    def Get_nkeys(self) -> int:
        """Return the number of keys."""
        return len(self._live("Get_nkeys"))

    def Get_nthkey(self, n: int) -> str:
        """Return a key by its position."""
        keys: list[str] = list(self._live("Get_nthkey"))
        if not 0 <= n < len(keys):
            raise failure(constants.ERR_ARG, f"Get_nthkey: there is no key {n} among {len(keys)}")
        return keys[as_int(n)]

    def get(self, key: str, default: str | None = None) -> str | None:
        """Return the value under a key, or ``default``."""
        return self._hints().get(text_of("get: key", key), default)

    def keys(self) -> list[str]:
        """Return the keys."""
        return list(self._hints())

    def values(self) -> list[str]:
        """Return the values."""
        return list(self._hints().values())

    def items(self) -> list[tuple[str, str]]:
        """Return the pairs of key and value."""
        return list(self._hints().items())

    def update(self, items: Items = (), **kwds: str) -> None:
        """Store all of ``items``, and then the keywords."""
        if not self:
            raise KeyError("INFO_NULL holds no keys")
        for key, value in dict(items, **kwds).items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        """Remove a key and return its value, or else ``default``."""
        return self._hints().pop(text_of("pop: key", key), *default)

    def popitem(self) -> tuple[str, str]:
        """Remove and return the newest pair."""
        return self._hints().popitem()

    def copy(self) -> Self:
        """Return an independent copy; of a null handle, a null handle."""
        return self.Dup() if self else self._of(None)

    def clear(self) -> None:
        """Remove all keys."""
        self._hints().clear()

    def _hints(self) -> dict[str, str]:
        return {} if self._state is None else self._state

    def __bool__(self) -> bool:
        return self._state is not None

    def __len__(self) -> int:
        return len(self._hints())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: str, /) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str, /) -> str:
        return self._hints()[text_of("Info: a key", key)]

    def __setitem__(self, key: str, value: str, /) -> None:
        self.update([(key, value)])

    def __delitem__(self, key: str, /) -> None:
        self.pop(key)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_predefined():
            return super().__reduce__()
        return type(self).Create, (self.items(),), getattr(self, "__dict__", None) or None


def hints_of(info: Info | None, call: str) -> dict[str, str]:
    """Return a copy of what an ``info`` argument holds. None and INFO_NULL hold nothing."""
    if info is not None and not isinstance(info, Info):
        raise TypeError(f"{call}: expected MPI.Info, not {type(info).__name__}")
    return {} if info is None else dict(info._hints())


def with_memory_kinds(hints: Mapping[str, str]) -> dict[str, str]:
    """Return the hints with the kinds of memory that calls take, and the subkinds asked for."""
    asked = [kind.strip() for kind in hints.get(_KINDS_KEY, "").split(",")]
    granted = [kind for kind in asked if kind.partition(":")[0] in _MEMORY_KINDS]
    return {**hints, _KINDS_KEY: ",".join(dict.fromkeys([*granted, *_MEMORY_KINDS]))}


def alignment_of(hints: Mapping[str, str]) -> int:
    """Return the bytes to which the hints want new memory aligned."""
    hint = hints.get("mpi_minimum_memory_alignment", "")
    return max(int(hint) if hint.isdecimal() else 0, 1)


def _describe_start(args: Sequence[str]) -> dict[str, str]:
    """The keys of INFO_ENV for a command line."""
    words = [os.fsdecode(word) for word in args]
    described = {
        "command": "".join(words[:1]),
        "argv": " ".join(words[1:]),
        "host": os.uname().nodename,
        "arch": os.uname().machine,
    }
    return {key: value for key, value in described.items() if value}


INFO_NULL = Info._constant("INFO_NULL", None)
INFO_ENV = Info._constant("INFO_ENV", _describe_start(sys.orig_argv))
