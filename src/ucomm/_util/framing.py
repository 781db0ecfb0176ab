"""Length-prefixed frames on a byte stream, for the store, ports and the launcher's ssh pipes.

A frame is its length, a one-byte code, and up to three fields that each start with their own
length. Lengths take four bytes, big-endian. Each protocol gives the codes their meaning.
"""

from collections.abc import Sequence

_LENGTH_BYTES = 4
_MAX_FIELDS = 3

Frame = tuple[int, list[bytes]]  # code, fields


class ProtocolError(Exception):
    """The other side sent an invalid frame or request."""


def pack_frame(code: int, fields: Sequence[bytes] = ()) -> bytes:
    parts = [bytes([code])]
    for field in fields:
        parts += [len(field).to_bytes(_LENGTH_BYTES), field]
    return b"".join([sum(map(len, parts)).to_bytes(_LENGTH_BYTES), *parts])


def frame_size(buffer: bytearray, max_bytes: int) -> int:
    """How many bytes ``buffer`` must hold for its first frame; 4 until the length has arrived."""
    if len(buffer) < _LENGTH_BYTES:
        return _LENGTH_BYTES
    length = int.from_bytes(buffer[:_LENGTH_BYTES])
    if not 1 <= length <= max_bytes:
        raise ProtocolError(f"a frame of {length} bytes")
    return _LENGTH_BYTES + length


def take_frame(buffer: bytearray, max_bytes: int) -> Frame | None:
    """Remove the first frame from ``buffer`` and return it; None if it is not complete yet."""
    end = frame_size(buffer, max_bytes)
    if len(buffer) < end:
        return None
    code = buffer[_LENGTH_BYTES]
    fields: list[bytes] = []
    position = _LENGTH_BYTES + 1
    while position < end:
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(buffer[position:start])
        if position > end or len(fields) == _MAX_FIELDS:
            raise ProtocolError("fields that do not fit their frame")
        fields.append(bytes(buffer[start:position]))
    del buffer[:end]
    return code, fields
