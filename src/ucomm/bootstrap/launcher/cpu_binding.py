"""Binds ranks to CPU cores (``--bind``), and chooses their number of compute threads."""

import _socket  # the socket module would delay the launcher
import os

from ucomm._util import env_vars
from ucomm._util.processes import read_if_possible
from ucomm.bootstrap.launcher.job_spec import Binding

BIND_POLICIES = ("auto", "core", "none")
RESERVATION_PREFIX = "ucomm/cpu/"
UNITS = ("hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "package", "node")
_CPU_FOLDER = "/sys/devices/system/cpu/cpu"
_TOPOLOGY_FILES = {"core": "thread_siblings_list", "package": "physical_package_id"}

Core = list[int]  # the CPU numbers of one physical core's hardware threads


def unit_of(cpu: int, unit: str) -> str:
    """A text that the CPUs in one of `UNITS` share; empty if Linux does not describe that unit."""
    folder = f"{_CPU_FOLDER}{cpu}"
    if unit in _TOPOLOGY_FILES:
        return _read(f"{folder}/topology/{_TOPOLOGY_FILES[unit]}")
    if unit == "numa":
        return next(iter(_list(folder, "node")), "")
    if unit.endswith("cache"):
        for cache in (f"{folder}/cache/{name}" for name in _list(f"{folder}/cache", "index")):
            if _read(f"{cache}/level") == unit[1] and _read(f"{cache}/type") != "Instruction":
                return _read(f"{cache}/shared_cpu_list")
        return ""
    return str(cpu) if unit == "hwthread" else "this host"


def allowed_cores() -> list[Core]:
    """The physical cores that this process may run on, package by package."""
    packages: dict[str, dict[str, Core]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        package = packages.setdefault(unit_of(cpu, "package"), {})
        package.setdefault(unit_of(cpu, "core") or str(cpu), []).append(cpu)
    return [core for package in packages.values() for core in package.values()]


def chosen_cores(indices: list[int] | None) -> list[Core]:
    """The allowed cores with these indices, or all. Raises ValueError."""
    cores = allowed_cores()
    if indices and max(indices) >= len(cores):
        raise ValueError(f"there is no core {max(indices)}, only 0 to {len(cores) - 1}")
    return [cores[index] for index in indices] if indices else cores


def group_cpus(cores: list[Core], unit: str) -> list[list[int]]:
    """The CPUs of the cores, grouped by one of `UNITS`."""
    groups: dict[object, list[int]] = {}
    for core in cores:
        for cpu in core:
            groups.setdefault(core[0] if unit == "core" else unit_of(cpu, unit), []).append(cpu)
    return list(groups.values())


def assign_units(cores: list[Core], size: int, binding: Binding) -> list[list[int]]:
    """Return each rank's CPUs, for a binding with a unit. Raises ValueError.

    Ranks share units if those run out.
    """
    units, homes = group_cpus(cores, binding.unit), group_cpus(cores, binding.within)
    counts = [0] * len(homes)
    for rank in range(size):
        counts[rank // (binding.per_unit or 1) % len(homes)] += 1
    cpu_sets = []
    for home, count in zip(homes, counts, strict=True):
        near = [unit for unit in units if not set(home).isdisjoint(unit)]
        if count and binding.width > len(near):
            raise ValueError(f"each wants {binding.width} of {len(near)} units ({binding.unit})")
        for turn in range(count):
            taken = range(turn * binding.width, (turn + 1) * binding.width)
            cpu_sets.append([cpu for index in taken for cpu in near[index % len(near)]])
    return cpu_sets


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

    def __init__(self, size: int, binding: Binding) -> None:
        cores = chosen_cores(binding.cores)
        cpus = sorted(cpu for core in cores for cpu in core)
        self.threads = threads_per_rank(cores, size, read_quota())
        self._reports = binding.report
        is_forced = binding.policy == "core" or bool(binding.unit)
        wanted = is_forced or (binding.policy == "auto" and 1 < size <= len(cpus))
        self._reservations = _reserve(cpus) if wanted else []
        self._cpu_sets = [cpus] * size if binding.cores else None
        if binding.unit:
            self._cpu_sets = assign_units(cores, size, binding)
            own = [core for core in cores if not set(core).isdisjoint(self._cpu_sets[0])]
            self.threads = min(self.threads, len(own))
        elif self._reservations or is_forced:
            self._cpu_sets = divide(cores, size)

    def bind(self, rank: int) -> None:
        """Bind the calling process to a local rank's CPUs, if this job binds its ranks."""
        if self._cpu_sets is not None:
            os.sched_setaffinity(0, self._cpu_sets[rank])
        if self._reports:
            state = "bound to" if self._cpu_sets else "not bound, on"
            cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            os.write(2, f"[{os.uname().nodename}] local rank {rank} {state} CPUs {cpus}\n".encode())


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


def _list(folder: str, prefix: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [name for name in names if name.startswith(prefix)]


def _read(path: str) -> str:
    return read_if_possible(path).decode().strip()
