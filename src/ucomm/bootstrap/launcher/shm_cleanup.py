"""Removes the System V shared memory segments that killed ranks have leaked.

A segment is marked for removal two system calls after it is created. If its creator dies in
between, it would stay until the machine restarts.
"""

import ctypes

_MODE = 700  # of all that ucomm and its UCX make, in octal digits; marked ones have a fourth
_IPC_RMID = 0


def remove_leaked_segments(dead: set[int], since: float) -> None:
    """Remove the segments that the ``dead`` pids have created from the time ``since`` on.

    To spare the program's own segments, only those with no key, no attachment and no data are
    removed.
    """
    if not dead:
        return
    try:
        with open("/proc/sysvipc/shm") as file:
            names, *rows = map(str.split, file)
    except OSError:
        return
    for row in rows:
        segment = dict(zip(names, map(int, row), strict=False))
        if (
            segment["cpid"] in dead
            and segment["ctime"] >= since - 2  # it counts whole seconds, of a coarser clock
            and segment["perms"] == _MODE
            and all(segment.get(name) == 0 for name in ("key", "nattch", "rss", "swap"))
        ):
            ctypes.CDLL(None).shmctl(segment["shmid"], _IPC_RMID, None)
