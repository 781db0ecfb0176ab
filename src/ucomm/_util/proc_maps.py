"""Reads /proc/PID/maps, to find loaded libraries."""

import os

from ucomm._util.processes import read_if_possible


def mapped_libraries(prefix: str, pid: int | str = "self") -> list[str]:
    """The paths of a process's loaded libraries whose file name starts with ``prefix``.

    The list is empty for another user's process.
    """
    wanted = os.fsencode(prefix)
    lines = read_if_possible(f"/proc/{pid}/maps").split(b"\n")[:-1]
    paths = [os.fsdecode(line.split(maxsplit=5)[-1]) for line in lines if wanted in line]
    return [path for path in dict.fromkeys(paths) if os.path.basename(path).startswith(prefix)]
