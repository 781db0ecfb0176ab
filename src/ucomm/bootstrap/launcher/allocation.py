"""Reads the hosts that a batch system has allocated: Slurm, PBS, SGE or LSF."""

import os
import re

from ucomm.bootstrap.launcher.hostfile import parse_hosts, read_hostfile
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS, Host
from ucomm.errors import ConfigError

# Each system's variables, the best first. Those that end in FILE name a hostfile.
SYSTEMS = {
    "slurm": ("SLURM_JOB_NODELIST", "SLURM_NODELIST"),
    "pbs": ("PBS_NODEFILE",),
    "sge": ("PE_HOSTFILE",),
    "lsf": ("LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE", "LSB_HOSTS"),
}
_SLURM_COUNTS = ("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE")


def allocated_hosts(only: str = "") -> list[Host]:
    """The hosts and slots of the batch job that this process is in, if any. Raises ConfigError.

    ``only`` names the one system to ask.
    """
    for system in [only] if only else SYSTEMS:
        for name in filter(os.environ.get, SYSTEMS[system]):
            read = read_hostfile if name.endswith("FILE") else parse_hosts
            try:
                hosts = read(os.environ[name])
                return _with_slurm_slots(hosts) if system == "slurm" else hosts
            except ConfigError as error:
                raise ConfigError(f"cannot use the allocation in {name}: {error}") from None
    return []


def _with_slurm_slots(hosts: list[Host]) -> list[Host]:
    """Give each node its number of tasks, or else of CPUs.

    Within a step of srun, the tasks are those of the step, which may have fewer nodes.
    """
    if [host.name for host in hosts] == [os.environ.get("SLURMD_NODENAME")]:
        hosts = [Host(os.uname().nodename)]  # Slurm's name for this host may be another
    problem = ""
    for name in filter(os.environ.get, _SLURM_COUNTS):
        counts = _slurm_counts(name)
        if len(counts) == len(hosts):
            return [Host(host.name, count) for host, count in zip(hosts, counts, strict=True)]
        problem = f"it has {len(hosts)} nodes, but {name} has {len(counts)}"
    if problem:
        raise ConfigError(problem)
    return hosts


def _slurm_counts(name: str) -> list[int]:
    """Expand a variable such as ``4(x2),1`` to a count for each node."""
    counts: list[int] = []
    for item in os.environ[name].split(","):
        found = re.fullmatch(r"(\d{1,5})(?:\(x(\d{1,5})\))?", item.strip())
        if not found or len(counts) > MAX_RANKS:
            raise ConfigError(f"{name} has {item!r}, which is no count such as 4 or 4(x2)")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts
