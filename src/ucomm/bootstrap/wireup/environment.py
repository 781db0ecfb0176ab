"""Reads this process's rank, its job's size and its store from the environment.

Child processes inherit a rank's variables, so most of this module is about telling the rank from
its children. ``UCOMM_OWNER`` names the process that the variables are meant for.
"""

import os
import sys
from typing import NamedTuple

from ucomm._util import env_vars, processes
from ucomm._util.format import parse_natural, warn
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.wireup import slurm
from ucomm.bootstrap.wireup.launcher_env import (
    LIKE_TORCHRUN,
    ExternalRankInfo,
    check_unsupported_launcher,
    detect_launcher,
)
from ucomm.bootstrap.wireup.wrappers import is_owner, is_wrapper, owner_pid
from ucomm.errors import ConfigError

_RANK_VARIABLE_NAMES = (
    f"{', '.join(env_vars.RANK_VARIABLES[:-1])} and {env_vars.RANK_VARIABLES[-1]}"
)


class RankInfo(NamedTuple):
    """A process's rank in a job whose store and token are known."""

    store: str
    rank: int
    size: int
    token: str


def read_rank_info() -> RankInfo | ExternalRankInfo | None:
    """Return this process's rank in a job, or None if it runs alone.

    An `ExternalRankInfo` means that another launcher has started the job, whose store has yet to be
    found. A child of a rank runs alone, although it inherits the rank's variables.
    """
    values = {name: os.environ[name] for name in env_vars.RANK_VARIABLES if name in os.environ}
    external = detect_launcher()
    if not values.keys() & {env_vars.RANK, env_vars.SIZE}:
        if external is not None:
            return _under_other_launcher(external, values)
        if not values:
            if env_vars.OWNER not in os.environ:
                check_unsupported_launcher()
            return None
    info = _parse(values)
    owner = os.environ.get(env_vars.OWNER, "")
    this_process = env_vars.owner_value(info.store, info.rank, os.getpid())
    if owner.startswith(env_vars.owner_value(info.store, info.rank, "")):
        if not is_owner():
            return None if external is None else _under_other_launcher(external, {})
    elif ancestor := _python_ancestor_with(values):
        warn(
            f"running as a job of one, because {env_vars.RANK}={info.rank} was inherited "
            f"from Python process {ancestor}, which is taken to be that rank. If that process is "
            f"only a wrapper, set the variables inside it: WRAPPER env {env_vars.RANK}=... python"
        )
        return None
    os.environ[env_vars.OWNER] = this_process
    return info


def _under_other_launcher(
    info: ExternalRankInfo, values: dict[str, str]
) -> RankInfo | ExternalRankInfo | None:
    """Check the rank that another launcher has given, and claim it for this process.

    ``values`` are those of ucomm's own variables that are set. They may name a store.
    """
    if info.size == 1 or _is_child_of_a_rank(info):
        return None
    if info.size > protocol.MAX_JOB_SIZE:
        raise info.join_error(f"a job has at most {protocol.MAX_JOB_SIZE} ranks")
    if not 0 <= info.rank < info.size:
        given = os.environ.get(info.launcher.rank)
        state = "is not set" if given is None else f"is {given!r}, which is no such rank"
        raise ConfigError(
            f"{info.launcher.size}={info.size} says that {info.launcher.name} started this "
            f"process as one of {info.size} ranks, but {info.launcher.rank} {state}. Start the "
            f"job with 'ucomm.run -n {info.size}'; to run alone, unset {info.launcher.size}."
        )
    for name in set(env_vars.RANK_VARIABLES) - values.keys():
        os.environ.pop(name, None)  # those of the rank that has started the launcher
    os.environ[env_vars.OWNER] = env_vars.owner_value("-", info.rank, os.getpid())
    if env_vars.STORE not in values:
        return info
    return _parse(values | {env_vars.RANK: str(info.rank), env_vars.SIZE: str(info.size)})


def _is_child_of_a_rank(info: ExternalRankInfo) -> bool:
    """Whether this process has only inherited the launcher's variables from a rank.

    That is not so if a rank has itself run a launcher, because the rank then lacked these values.
    """
    owner = owner_pid()
    if owner in (-1, os.getpid()) or _is_outside_the_task(owner):
        if "--multiprocessing-fork" in sys.orig_argv:
            # The children of torch.multiprocessing.spawn often give themselves ranks.
            is_own = processes.was_started_with(os.getpid(), info.settings) is False
            return not (is_own and info.launcher == LIKE_TORCHRUN)
        multiprocessing = sys.modules.get("multiprocessing")
        return bool(multiprocessing and multiprocessing.parent_process())
    if info.launcher == LIKE_TORCHRUN:
        return True
    return owner not in processes.ancestors() or (
        processes.was_started_with(owner, info.settings) is not False
    )


def _is_outside_the_task(owner: int) -> bool:
    """Whether the owner has submitted this Slurm task, with ``sbatch`` or ``srun``.

    Both pass on their caller's variables, which then do not apply to the task.
    """
    given = {env_vars.OWNER: os.environ[env_vars.OWNER]}
    return owner not in processes.ancestors() and slurm.task_was_given(given)


def _parse(values: dict[str, str]) -> RankInfo:
    """Check ucomm's four rank variables, and return their values. Raises ConfigError."""
    from ucomm.bootstrap.store.address import parse_address

    if missing := [name for name in env_vars.RANK_VARIABLES if not values.get(name)]:
        raise ConfigError(
            f"no value for {', '.join(missing)}: set all of {_RANK_VARIABLE_NAMES} to join a job, "
            "or none of them to run alone"
        )
    try:
        parse_address(values[env_vars.STORE])
    except ConfigError as error:
        raise ConfigError(f"{env_vars.STORE}: {error}") from None
    rank, size = parse_natural(values[env_vars.RANK]), parse_natural(values[env_vars.SIZE])
    if size < 1:
        raise ConfigError(f"{env_vars.SIZE}={values[env_vars.SIZE]!r} is not a positive integer")
    if not 0 <= rank < size:
        raise ConfigError(
            f"{env_vars.RANK}={values[env_vars.RANK]!r} is not an integer from 0 to {size - 1} "
            f"({env_vars.SIZE} is {size})"
        )
    return RankInfo(values[env_vars.STORE], rank, size, values[env_vars.TOKEN])


def _python_ancestor_with(values: dict[str, str]) -> int | None:
    """Find a Python process above this one that was started with the same variables.

    With variables set by hand, the first process to get them that is no wrapper is the rank.
    """
    for pid in processes.ancestors():
        if not processes.was_started_with(pid, values):
            return None
        if not is_wrapper(pid):
            return pid
    return None
