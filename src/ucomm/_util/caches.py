"""The one way to keep a result between calls: in a dict, under a key that is a plain value.

``UCOMM_CACHES=0`` keeps nothing, which shows whether a cache is the cause of a fault.
"""

import os
from typing import TypeVar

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
