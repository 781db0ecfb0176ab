"""Finds the shared-memory FIFOs on which a new UCX worker receives, for ``transport.fifo_repair``.

UCX has no API for that, so the worker's new segments are inspected. A segment counts only if all of
it looks like an unused FIFO of UCX 1.19 to 1.22; any other layout is left alone. So is any newer
UCX, because the repair also writes an internal message id, which no layout reveals.
"""

import ctypes
import os
import re
import struct
from collections.abc import Container
from typing import NamedTuple

from ucomm._util.proc_maps import Segment, shared_segments
from ucomm.core.ucx import loader

_NEWEST_CHECKED = (1, 22)  # UCP_AM_ID_AM_SINGLE is 23 from `OLDEST_VERSION` to this
_CONTROL = struct.Struct("=8xI124xi")  # the length of the wake-up socket's name, and the owner
_LONGEST_SOCKET_NAME = 110
_UNUSED_SLOT = re.compile(rb"\x01\0\0\0.{12}(.{12})", re.DOTALL)
_BUFFER = struct.Struct("=IQ")  # a slot's own: the offset in its segment, and the address
_SHORTEST_SLOT = 36  # bytes; enough for an empty message


class Fifo(NamedTuple):
    """A FIFO: the addresses of its control block and first slot, and the slots' size and number."""

    control: int
    slots: int
    stride: int
    size: int


def new_fifos(earlier: Container[Segment]) -> list[Fifo]:
    """Return this process's unused FIFOs, except in the segments that were mapped ``earlier``."""
    if _version() > _NEWEST_CHECKED:
        return []
    segments = [
        addresses for segment, addresses in shared_segments().items() if segment not in earlier
    ]
    starts = {addresses.start for addresses in segments}
    return [fifo for addresses in segments if (fifo := _fifo_at(addresses, starts))]


def _version() -> tuple[int, int]:
    numbers = [ctypes.c_uint() for _ in range(3)]
    loader.load().ucp_get_version(*map(ctypes.byref, numbers))
    return numbers[0].value, numbers[1].value


def _fifo_at(addresses: range, starts: Container[int]) -> Fifo | None:
    """Return the FIFO in this address range; None if it holds anything else.

    ``starts`` has the addresses of the new segments, in one of which each slot's receive buffer
    must lie.
    """
    control = _read(addresses[: _CONTROL.size])
    if len(control) < _CONTROL.size:
        return None
    name_length, owner = _CONTROL.unpack(control)
    if owner != os.getpid() or not 0 < name_length <= _LONGEST_SOCKET_NAME:
        return None
    slots = []
    for slot in _UNUSED_SLOT.finditer(_read(addresses), _CONTROL.size):
        offset, address = _BUFFER.unpack(slot[1])
        if address - offset not in starts:
            return None
        slots.append(addresses.start + slot.start())
    if len(slots) < 2 or len(slots).bit_count() != 1:
        return None
    stride = slots[1] - slots[0]
    if stride < _SHORTEST_SLOT or slots != list(range(slots[0], slots[-1] + 1, stride)):
        return None
    return Fifo(addresses.start, slots[0], stride, len(slots))


def _read(addresses: range) -> bytes:
    """Read our own memory through /proc, which is safe even if another thread has unmapped it."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), len(addresses), addresses.start)
    except OSError:
        return b""
