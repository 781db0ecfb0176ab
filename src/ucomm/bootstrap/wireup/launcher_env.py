"""Recognizes other launchers (mpiexec, srun, torchrun) by the variables that they set."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ucomm._util import env_vars, processes
from ucomm._util.format import parse_natural
from ucomm.bootstrap.wireup import slurm
from ucomm.errors import ConfigError


class LauncherVars(NamedTuple):
    """The names of the environment variables that one launcher sets for its ranks."""

    name: str
    marker: str
    """The variable that shows that this launcher has started the process."""
    size: str
    rank: str
    local_size: str = ""
    job: tuple[str, ...] = ()
    """The variables that together identify a job among those that run at the same time."""


_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
# Not srun's own address and port, which differ between nodes.
_SLURM_JOB = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST")

TORCHRUN = LauncherVars(
    "torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", _TORCH_JOB
)
OPEN_MPI = LauncherVars(
    "Open MPI's mpiexec",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE",),
)
PMI = LauncherVars(
    "a PMI launcher (MPICH, Intel MPI or srun)", "PMI_FD", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"
)
SRUN = LauncherVars(
    "srun", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", _SLURM_JOB
)
# Programs set these themselves too, and operators on Kubernetes do.
LIKE_TORCHRUN = TORCHRUN._replace(name="torchrun or its like", marker="RANK")

# One launcher often starts another, and the innermost counts.
_LAUNCHERS = (
    TORCHRUN,
    OPEN_MPI,
    PMI,
    LauncherVars(
        "MVAPICH's launcher", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"
    ),
    SRUN,
    SRUN._replace(marker="SLURM_STEP_ID", size="SLURM_NTASKS"),
    PMI._replace(marker="PMI_SIZE"),
    LIKE_TORCHRUN,
)
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch scripts and salloc's shell: one process each


class ExternalRankInfo(NamedTuple):
    """A process's rank in a job that another launcher has started."""

    launcher: LauncherVars
    rank: int
    size: int

    @property
    def is_one_host(self) -> bool:
        """Whether all ranks of the job are known to run on this host."""
        if self.launcher.local_size in os.environ:
            return parse_natural(os.environ[self.launcher.local_size]) == self.size
        in_slurm = os.environ.get("SLURM_STEP_NUM_TASKS") == str(self.size)
        return in_slurm and os.environ.get("SLURM_STEP_NUM_NODES") == "1"

    @property
    def settings(self) -> dict[str, str]:
        """The launcher's variables, with their values in this process."""
        names = self.launcher.marker, self.launcher.size, self.launcher.rank, *self.launcher.job
        return {name: os.environ[name] for name in names if name in os.environ}

    def join_error(self, reason: str) -> ConfigError:
        """The error for a job that cannot be joined, with the ways around it."""
        return ConfigError(
            f"{self.launcher.size}={self.size} says that {self.launcher.name} started this process "
            f"on host {os.uname().nodename} as one of {self.size} ranks, but ucomm cannot find the "
            f"others: {reason}. Start the job with 'ucomm.run -n {self.size}', or give all ranks "
            f"{env_vars.STORE} (a free port on rank 0's host) and a secret {env_vars.TOKEN}. "
            f"To run alone on purpose, unset {self.launcher.size}."
        )


def detect_launcher() -> ExternalRankInfo | None:
    """Return the rank that the innermost launcher has given this process, if there is one.

    The rank is -1 if the launcher has set only a size.
    """
    found = list(_detect_all())
    if found and found[-1].launcher == LIKE_TORCHRUN and _is_within(found[-1], found[0]):
        return found[-1]
    return found[0] if found else None


def _is_within(inner: ExternalRankInfo, outer: ExternalRankInfo) -> bool:
    """Whether a task of the outer launcher has started the inner ranks, as in ``srun deepspeed``.

    The variables alone do not tell, since PyTorch's may have been exported before the outer
    launcher ran.
    """
    return inner.size > outer.size and any(
        processes.was_started_with(pid, outer.settings)
        and not processes.was_started_with(pid, inner.settings)
        for pid in processes.ancestors()
    )


def _detect_all() -> Iterator[ExternalRankInfo]:
    """Yield the rank from each launcher whose variables are set, in the order of `_LAUNCHERS`."""
    for launcher in _LAUNCHERS:
        size = parse_natural(os.environ.get(launcher.size, ""))
        marker = os.environ.get(launcher.marker)
        is_step = launcher.marker != "SLURM_STEP_ID" or (
            0 <= parse_natural(marker or "") < _FIRST_SPECIAL_SLURM_STEP
        )
        if size > 0 and marker is not None and is_step:
            found = ExternalRankInfo(
                launcher, parse_natural(os.environ.get(launcher.rank, "")), size
            )
            if not (_is_ucomms_own(found) or _is_inherited(found)):
                yield found


def _is_ucomms_own(found: ExternalRankInfo) -> bool:
    """Whether ``ucomm.run`` has set these variables, in that launcher's place."""
    ours, settings = env_vars.launched_with(), found.settings
    names = {TORCHRUN.marker} if found.launcher == TORCHRUN else settings.keys() - set(_TORCH_JOB)
    return all(ours.get(name) == settings[name] for name in names)


def _is_inherited(found: ExternalRankInfo) -> bool:
    """Whether a launcher's variables were meant for the process that ran ``sbatch`` or ``srun``."""
    launcher, settings = found.launcher, found.settings
    if launcher.job == _SLURM_JOB:
        return slurm.is_in_batch_script()
    if launcher.size == PMI.size:  # which srun sets too
        is_connected = _is_socket(parse_natural(os.environ.get("PMI_FD", "")))
        return not is_connected and slurm.is_in_batch_script() and slurm.task_was_given(settings)
    if launcher == LIKE_TORCHRUN and TORCHRUN.marker not in os.environ:
        return False  # users export these to their tasks on purpose
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # two runs may have all else in common
        settings["TORCHELASTIC_ERROR_FILE"] = path
    return slurm.task_was_given(settings)


def _is_socket(descriptor: int) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except (OSError, OverflowError):
        return False


def check_unsupported_launcher() -> None:
    """Raise ConfigError if a launcher has given this process a rank, but no job size.

    Each rank would otherwise run silently as a job of one.
    """
    for name, is_several in (
        ("PMI_ID", "PMI_PORT" in os.environ),
        ("PMIX_RANK", parse_natural(os.environ.get("PMIX_RANK", "")) > 0),
    ):
        if is_several and name in os.environ:
            if slurm.is_in_batch_script() and slurm.task_was_given({name: os.environ[name]}):
                continue
            raise ConfigError(
                f"{name}={os.environ[name]} says that a launcher started this process as a rank, "
                "but not how many there are, and each would run as a job of one. Use ucomm.run, "
                f"or set {', '.join(env_vars.RANK_VARIABLES)}. "
                f"To run alone on purpose, unset {name}."
            )
