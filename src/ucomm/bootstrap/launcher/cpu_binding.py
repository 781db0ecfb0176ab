"""Binds ranks to CPU cores (``--bind``), and chooses their number of compute threads."""

import _socket  # the socket module would delay the launcher
import os

from ucomm._util import env_vars
from ucomm._util.processes import read_if_possible

BIND_POLICIES = ("auto", "core", "none")
RESERVATION_PREFIX = "ucomm/cpu/"

Core = list[int]  # the CPU numbers of one physical core's hardware threads


def allowed_cores() -> list[Core]:
    """The physical cores that this process may run on, package by package."""
    packages: dict[str, dict[str, Core]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = f"/sys/devices/system/cpu/cpu{cpu}/topology"
        package = packages.setdefault(_read(f"{topology}/physical_package_id"), {})
        package.setdefault(_read(f"{topology}/thread_siblings_list") or str(cpu), []).append(cpu)
    return [core for package in packages.values() for core in package.values()]


def usable_cpus() -> set[int]:
    """The CPUs that the whole job may use, of which this rank may be bound to only a few."""
    cpus = os.sched_getaffinity(0)
    try:
        is_launched = env_vars.LAUNCHER_STORE in os.environ
        return cpus | os.sched_getaffinity(os.getppid()) if is_launched else cpus
    except OSError:
        return cpus


def divide(cores: list[Core], size: int) -> list[list[int]]:
    """Return each rank's CPUs: whole cores if there are enough, else hardware threads.

    With more ranks than hardware threads, ranks share those.
    """
    if size <= len(cores):
        cpu_sets = _partition(list(range(len(cores))), size)
        return [[cpu for index in cpu_set for cpu in cores[index]] for cpu_set in cpu_sets]
    threads = [
        (core, thread)
        for thread in range(max(map(len, cores)))
        for core in cores
        if thread < len(core)
    ]
    if size > len(threads):
        return [[core[thread]] for core, thread in (threads[r % len(threads)] for r in range(size))]
    ranks_on = {core[0]: thread + 1 for core, thread in threads[:size]}
    return [cpu_set for core in cores for cpu_set in _partition(core, ranks_on[core[0]])]


def read_quota() -> str:
    """Return the text of the cgroup's cpu.max; empty if there is none."""
    return _read("/sys/fs/cgroup/cpu.max")


def threads_per_rank(cores: list[Core], size: int, quota: str) -> int:
    """How many compute threads each rank gets; ``quota`` is the text of a cgroup's cpu.max."""
    usable = len(cores)
    allowed_time, _, period = quota.partition(" ")
    if allowed_time.isdigit() and period.isdigit():
        usable = min(usable, int(allowed_time) // int(period))
    return max(usable // size, 1)


class CpuBinding:
    """The CPUs of each rank of a job on this host, and their number of ``threads``.

    It reserves the CPUs for as long as it lives. A second job then leaves its ranks unbound under
    the policy "auto", so that two jobs do not pile up on the same cores.
    """

    def __init__(self, size: int, policy: str) -> None:
        cores = allowed_cores()
        cpus = sorted(cpu for core in cores for cpu in core)
        self.threads = threads_per_rank(cores, size, read_quota())
        wanted = policy == "core" or (policy == "auto" and 1 < size <= len(cpus))
        self._reservations = _reserve(cpus) if wanted else []
        self._cpu_sets = divide(cores, size) if self._reservations or policy == "core" else None

    def bind(self, rank: int) -> None:
        """Bind the calling process to a local rank's CPUs, if this job binds its ranks."""
        if self._cpu_sets is not None:
            os.sched_setaffinity(0, self._cpu_sets[rank])


def _reserve(cpus: list[int]) -> list[_socket.socket]:
    """Reserve all of ``cpus`` among ucomm's launchers, or none.

    A reservation is an abstract Unix socket, whose name the kernel frees when its holder dies.
    """
    reservations = []
    try:
        for cpu in cpus:
            reservations.append(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM))
            reservations[-1].bind(f"\0{RESERVATION_PREFIX}{cpu}")
    except OSError:
        while reservations:
            reservations.pop().close()
    return reservations


def _partition(items: list[int], parts: int) -> list[list[int]]:
    count = len(items)
    return [items[count * part // parts : count * (part + 1) // parts] for part in range(parts)]


def _read(path: str) -> str:
    return read_if_possible(path).decode().strip()
