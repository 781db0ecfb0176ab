"""Launches the job of MPI_Comm_spawn. Its launcher is the root rank's child, and ends with it."""

import marshal
import os
import signal
import sys
from contextlib import suppress

from ucomm._util import processes
from ucomm._util.interpreter import helper_command
from ucomm.bootstrap.launcher.cpu_binding import usable_cpus
from ucomm.bootstrap.launcher.job import Launcher
from ucomm.bootstrap.launcher.job_spec import AppContext, Binding, JobSpec
from ucomm.bootstrap.launcher.output import print_error
from ucomm.errors import ConfigError


def find_program(name: str, directory: str | None, more_path: str | None) -> str:
    """Return the absolute path of an executable, or raise ConfigError.

    Like MPI's launchers, it searches the PATH, and then the working directory.
    """
    import shutil

    if directory is not None and not os.path.isdir(directory):
        raise ConfigError(f"there is no working directory {directory!r}")
    folders = [*filter(None, [directory]), os.curdir]
    search_path = os.pathsep.join(filter(None, [more_path, *os.get_exec_path()]))
    places = [os.path.abspath(os.path.join(folder, name)) for folder in folders]
    on_path = None if os.sep in name else shutil.which(name, path=search_path)
    if found := on_path or next(filter(shutil.which, places), None):
        return os.path.abspath(found)
    if any(map(os.path.isfile, places)):
        raise ConfigError(f"{name!r} is not executable; to run a script, make Python the command")
    raise ConfigError(f"there is no program {name!r}")


def start(spec: JobSpec) -> int:
    """Start a launcher for the job, and return its pid. It shares this process's output."""
    import subprocess

    programs = [vars(program) for program in spec.programs]
    with open(os.memfd_create("ucomm-plan"), "w+b") as file:  # arguments would be public
        marshal.dump((os.getpid(), usable_cpus(), programs, spec.variables, spec.keep_going), file)
        file.seek(0)
        launcher = subprocess.Popen(helper_command(__name__), stdin=file)
    launcher.returncode = 0  # or subprocess would reap it, and its status be lost
    return launcher.pid


def main() -> None:
    """The launcher process. It runs the job that its standard input describes."""
    parent, cpus, programs, shared, keep_going = marshal.load(sys.stdin.buffer)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def end_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:  # the signal also comes when a mere thread of it ends
            os.kill(launcher, signal.SIGTERM)

    launcher = os.getpid()
    signal.signal(signal.SIGRTMIN, end_if_orphaned)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGRTMIN])
    processes.signal_when_parent_dies(signal.SIGRTMIN, parent)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    programs = [AppContext(**fields) for fields in programs]
    spec = JobSpec(programs, variables=shared, bind=Binding("none"), keep_going=keep_going)
    status, message = Launcher(spec).run()
    if message and not message.startswith("job ended by"):
        print_error(f"ucomm: in the spawned job of {programs[0].command[0]}, {message}")
    sys.exit(status)
