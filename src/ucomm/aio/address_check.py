"""Validates a peer's UCX worker address, because UCX parses one without knowing its length."""

from collections.abc import Iterator
from itertools import islice


def is_valid(address: bytes, own: bytes) -> bool:
    """Return whether it is safe to hand ``address`` to UCX.

    It must end where its fields end, and for each transport that we also have, its device and
    interface addresses must be at least as long as those in ``own``.
    """
    ours = _transports(own)
    if ours is None:  # UCX_UNIFIED_MODE, or a later format
        return address[:1] == own[:1] and len(address) == len(own)
    theirs = _transports(address)
    return theirs is not None and all(
        any(device >= a and interface >= b for name, a, b in ours if name == transport)
        for transport, device, interface in theirs
        if any(name == transport for name, _, _ in ours)
    )


def _transports(address: bytes) -> list[tuple[bytes, int, int]] | None:
    """List each transport's name checksum and its two address lengths; None if malformed."""
    data = iter(address)
    try:
        found = _parse(data)
    except (StopIteration, ValueError):
        return None
    return found if next(data, None) is None else None


def _parse(data: Iterator[int]) -> list[tuple[bytes, int, int]]:
    """Parse versions 1 and 2 of UCX's address format, which is stable between releases."""

    def take(count: int) -> bytes:
        if len(taken := bytes(islice(data, count))) < count:
            raise ValueError
        return taken

    def number(byte: int, mask: int) -> int:
        return next(data) if version and byte & mask == mask else byte & mask

    header = next(data)
    version = header & 15
    flags = next(data) if version else header >> 4
    if version > 1 or not flags & 2:  # the worker's id
        raise ValueError
    take(16 if flags & 4 else 8)
    if flags & 1:  # its name
        take(next(data))
    found: list[tuple[bytes, int, int]] = []
    for _ in range(128):
        is_last_transport = (byte := next(data)) & 128
        domain = number(byte, 127)
        device = next(data)
        device_length = number(device, 31)
        take(bool(device & 64) + bool(device & 32) + device_length)
        if domain >= 64 and not is_last_transport and version:
            raise ValueError
        while not is_last_transport:
            name = take(2 + (8 if version else 16))[:2]
            is_last_transport = (byte := next(data)) & 128
            if byte & 64 or len(found) == 127:  # only UCX's own messages have endpoints' addresses
                raise ValueError
            found.append((name, device_length, len(take(number(byte, 63)))))
        if device & 128:
            return found
    raise ValueError
