"""Tells a wrapper, which starts a rank's program for it, from a rank that has started a child."""

import os
import sys

from ucomm._util import env_vars, processes, real_mpi
from ucomm._util.format import parse_natural
from ucomm._util.interpreter import is_python, program_name, split_command

ENGINE = b"/ucomm/core/"
"""What the memory map of a process has once it uses ucomm."""

_IMPORT_MARK = "/ucomm/__init__.py"  # which stays open in a rank that has imported it
_TORCHRUN = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def owner_pid() -> int:
    """The process that the rank's variables were given to; -1 if there is none."""
    return parse_natural(os.environ.get(env_vars.OWNER, "").rpartition("/")[2])


def may_run_as_copies() -> bool:
    """Whether the user has named this program as one of which each rank runs a separate copy."""
    return program_name(sys.orig_argv) in real_mpi.allowed_names(os.environ)


def is_owner() -> bool:
    """Whether the rank's variables were given to this process, or to a wrapper around it."""
    owner = owner_pid()
    if owner == os.getpid():
        return True
    # A real mpiexec inside a wrapper gives its ranks a connection, which the owner did not have.
    given = {name: os.environ[name] for name in ("PMI_FD", "PMIX_RANK") if name in os.environ}
    if given and processes.was_started_with(owner, given) is False:
        return False
    for pid in processes.ancestors():
        if not is_wrapper(pid):
            return False
        if pid == owner:
            return True
    return False


def is_wrapper(pid: int) -> bool:
    """Whether a process above this one only starts it. Any but a Python is taken to.

    A Python does if its arguments end with this program and its arguments, as in ``conda run
    python train.py``, unless it has imported ucomm or is a launcher that gives new ranks.
    """
    program = processes.executable(pid)
    if not program:
        return False
    if not is_python(program) and program != processes.executable(os.getpid()):
        return True
    if may_run_as_copies() or any(
        path.endswith(_IMPORT_MARK) for path in processes.open_files(pid)
    ):
        return False
    ours = split_command(sys.orig_argv[1:])[1]
    theirs = split_command(processes.arguments(pid)[1:])[1]
    tail = theirs[1:][-len(ours) :]
    place = {name: os.environ[name] for name in _TORCHRUN if name in os.environ}
    return (
        bool(ours and tail)
        and (os.path.basename(tail[0]), tail[1:]) == (os.path.basename(ours[0]), ours[1:])
        and ENGINE not in processes.memory_map(pid)
        and bool(processes.was_started_with(pid, place))
    )
