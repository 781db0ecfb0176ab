"""Reads from the environment which job this process belongs to."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ucomm.bootstrap import variables, wire
from ucomm.core.errors import ConfigError

_ALL_FOUR = f"{', '.join(variables.MEMBERSHIP[:-1])} and {variables.MEMBERSHIP[-1]}"

# A launcher, its variable for the job's size, and one that it gives only to ranks.
_FOREIGN_LAUNCHERS = (
    ("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("a PMI launcher (MPICH, Intel MPI or srun)", "PMI_SIZE", "PMI_SIZE"),
    ("MVAPICH's launcher", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("torchrun", "WORLD_SIZE", "RANK"),
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS"),
    ("srun", "SLURM_NTASKS", "SLURM_STEP_ID"),
)
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch scripts and salloc's shell: one process each


class Membership(NamedTuple):
    """A process's place in a job."""

    store: str
    rank: int
    size: int
    token: str


def read_membership() -> Membership | None:
    """Return this process's place in a job, or None if it runs alone.

    A child of a rank runs alone, although it inherits the rank's variables.
    """
    values = {name: os.environ[name] for name in variables.MEMBERSHIP if name in os.environ}
    if not values:
        _refuse_foreign_launchers()
        return None
    membership = _parse(values)
    owner = os.environ.get(variables.OWNER, "")
    this_process = variables.owner_value(membership.store, membership.rank, os.getpid())
    if owner.startswith(variables.owner_value(membership.store, membership.rank, "")):
        if owner != this_process and not _is_wrapped_by(_number(owner.rpartition("/")[2])):
            return None
    elif ancestor := _python_ancestor_with(values):
        warnings.warn(
            f"running as a job of one, because {variables.RANK}={membership.rank} was inherited "
            f"from Python process {ancestor}, which is taken to be that rank. If that process is "
            f"only a wrapper, set the variables inside it: WRAPPER env {variables.RANK}=... python",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    os.environ[variables.OWNER] = this_process
    return membership


def seconds_from(variable: str, default: float, least: float) -> float:
    """The number of seconds that a variable sets."""
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = -1
    if not least <= seconds <= wire.MAX_FAILURE_SECONDS:
        raise ConfigError(
            f"{variable}={text!r} is not a number of seconds from {least:g} to "
            f"{wire.MAX_FAILURE_SECONDS}"
        )
    return seconds


def failure_seconds() -> float:
    """How long a host may be silent before it is taken for dead."""
    return seconds_from(variables.FAILURE_TIMEOUT, 60, least=3)


def join_seconds() -> float:
    """How long to wait for a job's store, and for its other launchers."""
    return seconds_from(variables.JOIN_TIMEOUT, 300, least=1)


def _parse(values: dict[str, str]) -> Membership:
    from ucomm.bootstrap.address import parse_address

    if missing := [name for name in variables.MEMBERSHIP if not values.get(name)]:
        raise ConfigError(
            f"no value for {', '.join(missing)}: set all of {_ALL_FOUR} to join a job, "
            "or none of them to run alone"
        )
    try:
        parse_address(values[variables.STORE])
    except ConfigError as error:
        raise ConfigError(f"{variables.STORE}: {error}") from None
    rank, size = _number(values[variables.RANK]), _number(values[variables.SIZE])
    if size < 1:
        raise ConfigError(f"{variables.SIZE}={values[variables.SIZE]!r} is not a positive integer")
    if not 0 <= rank < size:
        raise ConfigError(
            f"{variables.RANK}={values[variables.RANK]!r} is not an integer from 0 to {size - 1} "
            f"({variables.SIZE} is {size})"
        )
    return Membership(values[variables.STORE], rank, size, values[variables.TOKEN])


def _number(text: str) -> int:
    """The value of a short decimal number; -1 for anything else."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 else -1


def _python_ancestor_with(values: dict[str, str]) -> int | None:
    """Find a Python process above this one that was started with the same variables.

    With variables set by hand, the first Python process to get them is the rank. Shells and
    wrappers such as ``timeout`` only pass them on.
    """
    wanted = {os.fsencode(f"{name}={value}") for name, value in values.items()}
    with suppress(OSError):  # gone, or another user's
        for pid in _ancestors():
            with open(f"/proc/{pid}/environ", "rb") as file:
                if not wanted <= set(file.read().split(b"\0")):
                    return None
            if _is_python(pid):
                return pid
    return None


def _is_wrapped_by(owner: int) -> bool:
    """Whether the launcher started a shell script or the like, whose first Python this is."""
    with suppress(OSError):
        for pid in _ancestors():
            if _is_python(pid) or pid == owner:
                return not _is_python(pid)
    return False


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0:
        yield pid
        with open(f"/proc/{pid}/stat", "rb") as file:
            pid = int(file.read().rpartition(b")")[2].split()[1])


def _is_python(pid: int) -> bool:
    program = os.readlink(f"/proc/{pid}/exe")
    return os.path.basename(program).startswith("python") or program == os.readlink(
        "/proc/self/exe"
    )


def _refuse_foreign_launchers() -> None:
    for launcher, size_variable, rank_marker in _FOREIGN_LAUNCHERS:
        size = _number(os.environ.get(size_variable, ""))
        marker = os.environ.get(rank_marker)
        if size_variable == "SLURM_NTASKS" and "SLURM_STEP_NUM_TASKS" in os.environ:
            continue  # the allocation's size says nothing about a step whose own is known
        if size > 1 and marker is not None and _number(marker) < _FIRST_SPECIAL_SLURM_STEP:
            raise ConfigError(
                f"{size_variable}={size} says that {launcher} started this process as one of "
                f"{size} ranks, but ucomm cannot find the others through that launcher, and each "
                f"would run as a job of one. Start the job with 'ucomm.run -n {size}', set "
                f"{_ALL_FOUR} for each rank, or call ucomm.init(). To run alone on purpose, unset "
                f"{size_variable}."
            )
