"""Linux process control, with which the launcher makes sure that no process outlives its job."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Callable

CHECKPOINT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""The signals by which batch systems ask for a checkpoint."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_TERMINATE_SECONDS = 0.25
_KILL_SECONDS = 5.0

_libc = ctypes.CDLL(None)
_prctl = _libc.prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def signal_when_parent_dies(number: int, parent: int) -> None:
    """Have the kernel send this process a signal once ``parent`` is gone, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def wait_for_signal(numbers: tuple[int, ...], seconds: float | None) -> int | None:
    """Take one of these blocked signals; None after the time, or if this process was stopped.

    `signal.sigtimedwait` returns uninitialized memory if a stop outlasts its timeout.
    """
    mask = (ctypes.c_uint64 * 16)(sum(1 << number - 1 for number in set(numbers)))
    limit = None if seconds is None else (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
    number: int = _libc.sigtimedwait(mask, None, limit)
    return number if number > 0 else None


def adopt_orphans() -> None:
    """Become a subreaper: the parent of each descendant whose own parent dies.

    No descendant can then escape `end_descendants` by daemonizing.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def allow_files(ranks: int) -> None:
    """Raise this process's soft limit on open files to what so many ranks need."""
    count = 8 * ranks + (os.cpu_count() or 1) + 256
    allowed, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, ceiling), ceiling))


def ancestors() -> list[int]:
    """This process's parent, that one's parent, and so on."""
    found = [os.getppid()]
    while stat := _read(found[-1], "stat"):
        found.append(_ProcStat(stat).parent)
    return [pid for pid in found if pid > 0]


def was_started_with(pid: int, settings: dict[str, str]) -> bool | None:
    """Whether a process was started with these variables; None if it is gone or another user's."""
    given = environment(pid)
    return settings.items() <= given.items() if given else None


def command_line(pid: int) -> bytes:
    """A process's arguments, or the title that it has given itself; empty if it is not seen."""
    return _read(pid, "cmdline")


def arguments(pid: int) -> list[str]:
    """The words of `command_line`, the program first."""
    return os.fsdecode(command_line(pid)).split("\0")[:-1]


def executable(pid: int) -> str:
    """The path of the program that a process runs; empty if it is not seen."""
    return _link_target(f"/proc/{pid}/exe")


def environment(pid: int) -> dict[str, str]:
    """The variables that a process was started with; none if it is not seen."""
    entries = (entry.partition("=") for entry in os.fsdecode(_read(pid, "environ")).split("\0"))
    return {name: value for name, equals, value in entries if equals}


def memory_map(pid: int) -> bytes:
    """The list of what a process has mapped, with the files' paths; empty if it is not seen."""
    return _read(pid, "maps")


def open_files(pid: int) -> list[str]:
    """The paths of the files that a process has open; empty if it is not seen."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return []
    return [_link_target(f"/proc/{pid}/fd/{descriptor}") for descriptor in descriptors]


def _link_target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def descendants(root: int) -> list[int]:
    """The processes below one, but for orphans. The cost does not grow with the host's others."""
    found = [root]
    for pid in found:
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            continue
        for thread in threads:
            found += map(int, _read(pid, f"task/{thread}/children").split())
    return found[1:]


def is_in_foreground(pid: int) -> bool:
    """Whether a process may read its terminal, as far as a shell's job control goes."""
    stat = _read(pid, "stat")
    return bool(stat) and (row := _ProcStat(stat)).foreground_group in (row.group, -1)


def send(pid: int, number: int) -> bool:
    """Signal a process, or a group if ``pid`` is negative; False if there is none to signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def send_to_handlers(roots: set[int], number: int) -> None:
    """Signal each of these children that handles the signal, or else its nearest such descendants.

    So the signal reaches a program inside a wrapper script, but not the workers that a rank has
    forked.
    """
    table: dict[int, _ProcStat] = {}
    while roots:
        for pid in set(roots):
            caught = _read(pid, "status").partition(b"\nSigCgt:")[2].split()
            if caught and int(caught[0], 16) >> number - 1 & 1:
                send(pid, number)
                roots = roots - {pid}
        table = table or (_process_table() if roots else {})
        roots = {pid for pid, row in table.items() if row.parent in roots}


def block_checkpoint_signals() -> None:
    """Block `CHECKPOINT_SIGNALS`, so that they do not kill a helper process.

    Batch systems send them to every process of a job, not only to the ranks.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, CHECKPOINT_SIGNALS)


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
    """Kill and reap all descendants of a process that has called `adopt_orphans`.

    Processes in the session ``spare_session`` are left alone.
    """

    def remaining() -> set[int]:
        reap()
        table = {pid: row for pid, row in _process_table().items() if row.session != spare_session}
        return _with_descendants({os.getpid()}, table) - {os.getpid()}

    _terminate(remaining)


def end_orphans(*, groups: set[int], variables: set[bytes]) -> None:
    """Kill the processes that some dead children have left behind, and no others.

    An orphan is recognized by its process group or, if it has left that, by an inherited
    ``NAME=value`` among ``variables``. Nothing is reaped.
    """
    found: set[int] = set()

    def remaining() -> set[int]:
        table = _process_table()
        found.intersection_update(table)
        for pid in _with_descendants({os.getpid()}, table) - {os.getpid()}:
            if table[pid].group in groups or variables & set(_read(pid, "environ").split(b"\0")):
                found.add(pid)
        found.update(_with_descendants(found, table))
        return {pid for pid in found if not table[pid].is_dead}

    _terminate(remaining)


def _terminate(find: Callable[[], set[int]]) -> None:
    """Signal the processes that ``find`` returns, until there are none.

    SIGTERM comes before SIGKILL, so that cleanup processes, such as multiprocessing's resource
    tracker, can remove the job's shared memory segments.
    """
    started = time.monotonic()
    terminated: set[int] = set()
    while (waited := time.monotonic() - started) < _KILL_SECONDS:
        remaining = find()
        if waited < _TERMINATE_SECONDS:
            for pid in remaining - terminated:
                send(pid, signal.SIGTERM)
            terminated |= remaining
        else:
            remaining = {pid for pid in remaining if send(pid, signal.SIGKILL)}
        if not remaining:
            return
        time.sleep(0.005)


class _ProcStat:
    """The fields of /proc/PID/stat that this module needs."""

    def __init__(self, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.foreground_group = int(fields[5])
        self.is_dead = fields[0] in b"ZX" and fields[17] == b"1"  # else some thread lives on


def _process_table() -> dict[int, _ProcStat]:
    """The status of every process, by pid. It is empty, for speed, if this one has no children."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if os.readlink("/proc/self") != str(os.getpid()):
            return {}  # this /proc numbers the processes of another namespace
    except OSError:
        return {}  # no children, which is the usual case
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return {pid: _ProcStat(stat) for pid in pids if (stat := _read(pid, "stat"))}


def _with_descendants(roots: set[int], table: dict[int, _ProcStat]) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid, row in table.items():
        children.setdefault(row.parent, []).append(pid)
    found = list(roots)
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def read_if_possible(path: str) -> bytes:
    """The contents of a file in /proc or /sys; empty if it is missing or may not be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _read(pid: int, name: str) -> bytes:
    return read_if_possible(f"/proc/{pid}/{name}")
