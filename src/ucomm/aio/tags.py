"""Maps an endpoint's messages to the engine's matching keys.

A key is a context and a tag. The context is a channel's number followed by three bits for the kind
of message, and takes the place of a team's id in ``core/transport/context_ids.pxd``. Channel 0
stands for the whole process: it has the forced tags and the control messages.
"""

import enum
import hashlib
import operator
from typing import Any

Key = tuple[int, int]  # a context and a tag

NUMBER_BITS = 56
KIND_BITS = 3


class Kind(enum.IntEnum):
    """The kind of a message. Kinds never match each other."""

    PLAIN = 0
    TAGGED = 1
    ACTIVE = 2
    STREAM = 3
    MULTI = 4
    TAGGED_MULTI = 5
    FRAME = 6
    CONTROL = 7


def context_of(number: int, kind: Kind) -> int:
    """Return the context of one kind of message on a channel."""
    return number << KIND_BITS | kind


def channel_of(context: int) -> int:
    return context >> KIND_BITS


def tag_number(tag: Any) -> int:
    """Return the engine's tag for a user's tag.

    An integer from 0 to 2**63 - 1 stands for itself. Any other tag is hashed to a negative number
    of 62 bits, which unlike ``hash`` is the same in every process.
    """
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
