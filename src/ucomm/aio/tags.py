"""Tags."""

import enum
import hashlib
import operator
from typing import Any

Key = tuple[int, int]  # a context id and a tag

NUMBER_BITS = 56
KIND_BITS = 4


class Kind(enum.IntEnum):
    """Messages of different kinds never match. A context is a channel's number and a kind."""

    PLAIN = 1
    TAGGED = 3
    ACTIVE = 5
    STREAM = 7
    MULTI = 9
    TAGGED_MULTI = 11
    FRAME = 13
    CONTROL = 15


def context_of(number: int, kind: Kind) -> int:
    """Channel 0 is the process's own, for forced tags."""
    return number << KIND_BITS | kind


def channel_of(context: int) -> int:
    """Return the number of the channel that a context id belongs to."""
    return context >> KIND_BITS


def tag_number(tag: Any) -> int:
    """The same in every process, unlike ``hash``. Tags that are no small integer get 62 bits."""
    if type(tag) is int and 0 <= tag < 1 << 63:
        return tag
    plain = _plain_tag(tag)
    if isinstance(plain, int) and 0 <= plain < 1 << 63:
        return plain
    digest = hashlib.blake2b(ascii(plain).encode(), digest_size=8).digest()
    return -2 - (int.from_bytes(digest) >> 2)


def _plain_tag(tag: Any) -> object:
    if isinstance(tag, tuple):
        return tuple(map(_plain_tag, tag))
    if isinstance(tag, enum.Enum) or type(tag).__name__ in ("Tag", "UCXXTag"):
        return _plain_tag(tag.value)
    if isinstance(tag, str | bytes):
        return str.__str__(tag) if isinstance(tag, str) else bytes(tag)
    if isinstance(tag, float):
        return int(tag) if tag.is_integer() else float(tag)
    try:
        return None if tag is None else int(operator.index(tag))
    except TypeError:
        raise TypeError(
            f"a tag is a number, a string, bytes or a tuple of those, not {tag!r}"
        ) from None
