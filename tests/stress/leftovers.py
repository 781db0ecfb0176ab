"""Finds, and removes, the processes and shared segments that a job has left behind."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_IPC_RMID = 0


def adopt_orphans():
    """Make this process the parent of all its descendants that lose theirs."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot become a subreaper")


def die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _children():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if int((folder / "stat").read_text().rpartition(")")[2].split()[1]) == os.getpid():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found
    return {}


def end_orphans(patience):
    """Return the command lines of the children that had to be killed."""
    deadline = time.monotonic() + patience
    killed = {}
    while children := _children():
        if time.monotonic() > deadline:
            killed = children | killed
            for pid in children:
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    return list(killed.values())


def remove_segments(pids):
    """Return the System V segments that these processes made, as (process, bytes)."""
    left = []
    for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]:
        _, identifier, _, size, creator, *_ = map(int, line.split())
        if creator in pids:
            left.append((creator, size))
            ctypes.CDLL(None).shmctl(identifier, _IPC_RMID, None)
    return left
