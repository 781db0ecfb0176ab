"""Keeps what calls have worked out from their arguments, under keys that are values or classes.

``UCOMM_CACHES=0`` keeps nothing, which shows whether a cache is the cause of a fault.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ucomm._util import env_vars

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_ENABLED = os.environ.get(env_vars.CACHES) != "0"


def remember(cache: dict[_Key, _Value], key: _Key, value: _Value, capacity: int) -> _Value:
    """Add a value to a cache, and return it. A cache that is full starts afresh."""
    if len(cache) >= capacity:
        cache.clear()
    if _ENABLED:
        cache[key] = value
    return value


def by_class(function: Callable[[Any], _Value]) -> Callable[[Any], _Value]:
    """Cache a function of one class."""
    return functools.lru_cache(256 if _ENABLED else 0)(function)
