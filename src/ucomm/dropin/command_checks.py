"""Refuses, before any rank starts, a command whose ranks could only run as separate copies."""

import os
import re
from collections.abc import Mapping

from ucomm._util import real_mpi
from ucomm._util.interpreter import is_python, split_command
from ucomm.dropin import SITE
from ucomm.errors import ConfigError


def refuse_real_mpi(program: str, environment: Mapping[str, str]) -> None:
    """Raise ConfigError if an executable is linked against an MPI library, even indirectly."""
    name = os.path.basename(program)
    if is_python(program) or name in real_mpi.allowed_names(environment):
        return
    import subprocess

    try:
        listed = subprocess.run(
            ["ldd", program], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return
    if found := re.search(rb"^\s*(%s)" % real_mpi.LIBRARY, listed.stdout, re.MULTILINE):
        raise ConfigError(
            f"{name} is compiled against an MPI library ({os.fsdecode(found[1])}), which knows "
            "nothing of ucomm's ranks, so each would run as a job of one. Run it with that MPI's "
            f"mpiexec. If separate copies are wanted, set {real_mpi.ALLOWED}={name}."
        )


def refuse_losing_the_hook(command: list[str], option: str) -> None:
    """Raise ConfigError if a command would keep Python from finding ``site/sitecustomize.py``.

    ``option`` is the launcher's option that sets a variable.
    """
    remedy = f"to choose its search path, give the launcher {option} PYTHONPATH=..."
    words = iter(command)
    program = next(words)
    if os.path.basename(program) == "env":
        for program in words:
            name, equals, value = program.partition("=")
            if program in ("-u", "--unset", "-C", "--chdir"):
                next(words, "")
            elif name == "PYTHONPATH" and SITE not in value.split(os.pathsep):
                raise ConfigError(f"--mpi4py cannot reach a Python behind env {program}; {remedy}")
            elif not equals and not program.startswith("-"):
                break
    if is_python(program) and (isolating := set(split_command(words)[0]) & set("EIS")):
        raise ConfigError(
            f"--mpi4py cannot reach a Python that is started with -{min(isolating)}. "
            f"Leave that out; {remedy}"
        )
