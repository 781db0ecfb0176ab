"""Linux's means of making sure that no process outlives a job."""

import ctypes
import os
import signal
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TERMINATE_SECONDS = 0.25
_KILL_SECONDS = 5.0

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def signal_when_parent_dies(number: int, parent: int) -> None:
    """Have the kernel send this process a signal once ``parent`` is gone, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def send(pid: int, number: int) -> bool:
    """Signal a process, or a group if ``pid`` is negative; False if there is none to signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def reap() -> list[tuple[int, int]]:
    """Collect the children that have ended, as (pid, exit status or minus the signal)."""
    ended = []
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    except ChildProcessError:
        pass
    return ended


def end_descendants(*, spare_session: int | None = None) -> None:
    """End and reap everything below a process that has called `adopt_orphans`.

    SIGTERM comes first so that janitors, such as multiprocessing's resource tracker, can remove
    the shared segments that the job left.
    """
    started = time.monotonic()
    warned: set[int] = set()
    while (waited := time.monotonic() - started) < _KILL_SECONDS:
        reap()
        remaining = _descendants(spare_session)
        if waited < _TERMINATE_SECONDS:
            for pid in remaining - warned:
                send(pid, signal.SIGTERM)
            warned |= remaining
        else:
            remaining = {pid for pid in remaining if send(pid, signal.SIGKILL)}
        if not remaining:
            return
        time.sleep(0.005)


def _descendants(spare_session: int | None) -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if os.readlink("/proc/self") != str(os.getpid()):
            return set()  # this /proc numbers the processes of another namespace
    except OSError:
        return set()  # no children, which is the usual case
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _, parent, _, session, *_ = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            continue
        if int(session) != spare_session:
            children.setdefault(int(parent), []).append(int(name))
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, [])
    return set(family[1:])
