"""Reads /proc/PID/maps, to find loaded libraries and UCX's shared memory segments."""

import os

from ucomm._util.processes import read_if_possible

Segment = tuple[bytes, ...]
"""A device, an inode and a name, which are the same wherever the segment is mapped."""


def mapped_libraries(prefix: str, pid: int | str = "self") -> list[str]:
    """The paths of a process's loaded libraries whose file name starts with ``prefix``.

    The list is empty for another user's process.
    """
    wanted = os.fsencode(prefix)
    paths = [os.fsdecode(line.split(maxsplit=5)[-1]) for line in _lines(pid) if wanted in line]
    return [path for path in dict.fromkeys(paths) if os.path.basename(path).startswith(prefix)]


def shared_segments() -> dict[Segment, range]:
    """The address ranges of this process's shared memory segments that may be UCX's."""
    segments = {}
    for line in _lines("self"):
        if b" rw-s " in line and (b"/SYSV" in line or b"/ucx_shm_" in line):
            addresses, _, _, *segment = line.split()
            segments[tuple(segment)] = range(*(int(end, 16) for end in addresses.split(b"-")))
    return segments


def _lines(pid: int | str) -> list[bytes]:
    return read_if_possible(f"/proc/{pid}/maps").split(b"\n")[:-1]
