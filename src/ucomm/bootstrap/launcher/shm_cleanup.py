"""Removes the System V segments that killed ranks were just making.

A segment is marked for removal two calls after it is made. One whose maker dies in between would
stay until the machine restarts.
"""

import ctypes

_MODE = 700  # of all that ucomm and its UCX make, in octal digits; marked ones have a fourth
_IPC_RMID = 0


def remove_leaked_segments(dead: set[int], since: float) -> None:
    """Only those without a key, a user or any data, which these pids made from that time on."""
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
