"""Spawning a job, and meeting it as its parents."""

import os
import signal
import threading
from contextlib import ExitStack, closing
from typing import Any

from ucomm._util import env_vars
from ucomm.bootstrap.launcher import comm_spawn
from ucomm.bootstrap.launcher.job_spec import JobSpec
from ucomm.bootstrap.launcher.root_cause import describe_status
from ucomm.bootstrap.store.address import LOOPBACK
from ucomm.bootstrap.wireup.ports import JsonSocket, Port, connect_to_port
from ucomm.collectives.tasks.team import Team
from ucomm.core.fault import finalize
from ucomm.errors import RankFailedError
from ucomm.runtime.dpm.connect import meet_through
from ucomm.runtime.dpm.intercomm import Union
from ucomm.runtime.init import Job

_families: dict[str, str] = {}  # by spawned job: the job that its line began with


def start_children(job: Job, spec: JobSpec, stack: ExitStack) -> JsonSocket:
    """Run a job, and wait until it has called `meet_parents`. An error in ``stack`` ends it."""
    for program in spec.programs:
        path = program.variables.get("PATH")
        program.command[0] = comm_spawn.find_program(program.command[0], program.directory, path)
    door = stack.enter_context(closing(Port(LOOPBACK)))
    spec.variables |= {env_vars.PARENT: f"{family_of(job)} {door.name}", "PYTHONUNBUFFERED": "1"}
    if job.ip:
        spec.variables[env_vars.REACHABLE_AT] = job.ip
    launcher = comm_spawn.start(spec)
    is_reaped = False

    def require_running() -> None:
        nonlocal is_reaped
        try:
            ended, status = os.waitpid(launcher, os.WNOHANG)
        except ChildProcessError:  # the program ignores SIGCHLD, or has reaped it
            ended, status = launcher, 0
        if ended:
            is_reaped = True
            how = describe_status(os.waitstatus_to_exitcode(status))
            raise RankFailedError(f"the new job {how} before all its processes had initialized MPI")

    def settle(kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not is_reaped:
            os.kill(launcher, signal.SIGTERM)
        if not is_reaped:
            finalize.await_at_exit(launcher, kind is None and not spec.keep_going)

    stack.push(settle)
    if not spec.keep_going:
        _end_job_with_failing_threads(job)
    return door.accept(None, require_running)


def meet_parents(world: Team) -> Union | None:
    """Meet the group that spawned this job, if one did."""
    family, _, name = os.environ.pop(env_vars.PARENT, "").partition(" ")
    if not name or world.job.store is None:  # a rank's own child has its variables, but no job
        return None
    _families[world.job.identity[0]] = family
    return meet_through(world, 0, lambda _: connect_to_port(name, None))


def _end_job_with_failing_threads(job: Job) -> None:
    """Or a pool's manager thread would die of a worker's death, and leave its futures pending."""
    previous = threading.excepthook

    def hook(details: Any) -> None:
        previous(details)
        if isinstance(details.exc_value, RankFailedError):
            job.abort(1, f"ends, because thread {details.thread.name!r} did not handle a failure")

    if previous.__module__ != __name__:
        threading.excepthook = hook


def family_of(job: Job) -> str:
    """What a job has in common with its parents, its children and theirs."""
    return _families.get(job.identity[0], job.identity[0])
