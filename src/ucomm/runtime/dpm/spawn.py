"""Both sides of MPI_Comm_spawn: the parents start a launcher, and its ranks connect back."""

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
from ucomm.runtime.dpm.connect import connect_through
from ucomm.runtime.dpm.intercomm import MergedGroups
from ucomm.runtime.job import Job

_root_jobs: dict[str, str] = {}  # by the name of a spawned job


def start_children(job: Job, spec: JobSpec, stack: ExitStack) -> JsonSocket:
    """Start a job, and return the socket on which it calls `connect_to_parents`.

    If ``stack`` is left by an exception, the job is ended.
    """
    for program in spec.programs:
        path = program.variables.get("PATH")
        program.command[0] = comm_spawn.find_program(program.command[0], program.directory, path)
    port = stack.enter_context(closing(Port(LOOPBACK)))
    spec.variables |= {env_vars.PARENT: f"{root_job_of(job)} {port.name}", "PYTHONUNBUFFERED": "1"}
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

    def clean_up(kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not is_reaped:
            os.kill(launcher, signal.SIGTERM)
        if not is_reaped:
            finalize.await_at_exit(launcher, kind is None and not spec.keep_going)

    stack.push(clean_up)
    if not spec.keep_going:
        _end_job_with_failing_threads(job)
    return port.accept(None, require_running)


def connect_to_parents(world: Team) -> MergedGroups | None:
    """Connect to the group that spawned this job, if one did."""
    root_job, _, name = os.environ.pop(env_vars.PARENT, "").partition(" ")
    if not name or world.job.store is None:  # a rank's own child has its variables, but no job
        return None
    _root_jobs[world.job.identity[0]] = root_job
    return connect_through(world, 0, lambda _: connect_to_port(name, None))


def _end_job_with_failing_threads(job: Job) -> None:
    """Abort the job if any thread dies of a RankFailedError.

    Otherwise a pool's manager thread would die with a worker, and leave its futures pending.
    """
    previous = threading.excepthook

    def hook(details: Any) -> None:
        previous(details)
        if isinstance(details.exc_value, RankFailedError):
            job.abort(1, f"ends, because thread {details.thread.name!r} did not handle a failure")

    if previous.__module__ != __name__:
        threading.excepthook = hook


def root_job_of(job: Job) -> str:
    """Return the name of the job's first ancestor, which all jobs spawned from that one share."""
    return _root_jobs.get(job.identity[0], job.identity[0])
