"""Names for the keys of dicts, which are the same for equal keys and for no others."""

import contextlib
import io
import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ucomm.errors import MismatchError

Classes = dict[tuple[str, str], type]

_MAX_DIGITS = 4299  # Python prints no longer integer
_LARGEST = 10 ** (_MAX_DIGITS + 1) - 1


class _Pickler(pickle.Pickler):
    """Refers to classes by name, since each rank has its own copy of a function's class."""

    classes: Classes

    def persistent_id(self, obj: Any) -> tuple[str, str] | None:
        if not isinstance(obj, type):
            return None
        name = obj.__module__, obj.__qualname__
        if "<locals>" not in obj.__qualname__ and _is_importable(obj):
            return None
        self.classes[name] = obj
        return name


class _Unpickler(pickle.Unpickler):
    classes: Classes

    def persistent_load(self, name: tuple[str, str]) -> type:
        return self.classes[name]


def _is_importable(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _compares_as(key: Any, base: Any) -> bool:
    return isinstance(key, base) and type(key).__eq__ is base.__eq__


def _is_other_real(key: Any) -> bool:
    """Whether it compares by value with ints and floats. A module not yet loaded made no key."""
    return type(key) is np.longdouble or any(
        module in sys.modules and _compares_as(key, getattr(sys.modules[module], name))
        for module, name in (("fractions", "Fraction"), ("decimal", "Decimal"))
    )


def _builtin_equal(number: Any) -> Any:
    """The int or float that equals the number; else the number itself."""
    if hasattr(number, "adjusted") and number and abs(number.adjusted()) > _MAX_DIGITS:
        return number  # a Decimal whose ratio could take hours to work out
    try:
        ratio = number.as_integer_ratio()
    except OverflowError:
        return math.copysign(math.inf, number)
    except ValueError:  # a NaN
        return number
    if abs(ratio[0]) > _LARGEST:
        return number
    if ratio[1] == 1:
        return ratio[0]
    with contextlib.suppress(OverflowError):
        if float(number).as_integer_ratio() == ratio:
            return float(number)
    return number


class KeyNames:
    """The names of one call's keys.

    A string, a number, or a tuple of those is named by its value. Any other key has an entry in
    ``objects``, which means nothing to another rank until they have compared the keys themselves.
    """

    def __init__(self, call: str) -> None:
        self.objects: dict[Any, str] = {}
        self._call = call
        self._classes: Classes = {}

    def name(self, key: Any) -> str:
        """The same text for 1, 1.0 and ``numpy.int64(1)``, in any process."""
        if type(key) is np.str_ or _compares_as(key, str):
            return str.__repr__(key)
        if isinstance(key, np.generic) and (
            key.dtype.kind in "biufcS" or key.dtype.name == "bfloat16"
        ):
            key = key.item()
        if (_compares_as(key, complex) or type(key) is np.clongdouble) and not key.imag:
            key = key.real
        if _compares_as(key, int) or (_compares_as(key, float) and key.is_integer()):
            return repr(int(key))
        if key is None:
            return repr(key)
        for base in float, bytes:
            if _compares_as(key, base):
                return base.__repr__(key)
        if _compares_as(key, tuple):
            return f"({', '.join(map(self.name, key))})"
        if _compares_as(key, frozenset):
            return f"{{{', '.join(sorted(map(self.name, key)))}}}"
        if _is_other_real(key) and (plain := _builtin_equal(key)) is not key:
            return self.name(plain)
        if key not in self.objects:
            self.objects[key] = f"<key {len(self.objects)}: {repr(key)!r}>"
        return self.objects[key]

    def pickled(self) -> bytes:
        """What the other ranks need to compare their keys with these."""
        file = io.BytesIO()
        pickler = _Pickler(file, 5)
        pickler.classes = self._classes
        try:
            pickler.dump(self.objects)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"{self._call}: the keys of a dict must pickle: {error}") from None
        copies = self._load(file.getvalue())
        for key in self.objects.keys() - copies.keys():
            raise TypeError(
                f"{self._call}: the key {key!r} does not equal a copy of itself, so no other rank "
                "can have it; give its class __eq__ and __hash__, or use a string"
            )
        return file.getvalue()

    def agree(self, everyones: Sequence[bytes]) -> None:
        """Take rank 0's names, given what `pickled` returned on each rank."""
        for rank, theirs in reversed(list(enumerate(everyones))):
            try:
                objects = self._load(theirs)
            except (KeyError, AttributeError, ImportError) as error:
                raise MismatchError(
                    f"{self._call}: rank {rank} passed a key of a class that this rank's keys "
                    f"lack: {error}"
                ) from None
            for key in objects.keys() ^ self.objects.keys():
                raise MismatchError(
                    f"{self._call}: this rank and rank {rank} passed dicts with different keys; "
                    f"only one has a key that equals {key!r}"
                )
        self.objects = objects

    def _load(self, data: bytes) -> dict[Any, str]:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self._classes
        objects: dict[Any, str] = unpickler.load()
        return objects
