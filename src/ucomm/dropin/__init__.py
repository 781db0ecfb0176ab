"""Implements ``ucomm.run --mpi4py``, which runs a program written for mpi4py without edits.

It works through PYTHONPATH (``site/sitecustomize.py``) and PATH (``bin/mpiexec``), so it also
reaches every process that the program starts.
"""

import os
import sys
from collections.abc import Iterator, Mapping

from ucomm._util import env_vars
from ucomm.errors import ConfigError

_HERE = os.path.dirname(os.path.abspath(__file__))
_SITE = os.path.join(_HERE, "site")
_ALLOWED = "UCOMM_ALLOW_MPI_IN"


def variables(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that redirect ``mpi4py.MPI`` to ``ucomm.MPI``, and ``mpiexec`` to ucomm's."""
    return {
        "PYTHONPATH": _first(_SITE, inherited.get("PYTHONPATH", "")),
        "PATH": _first(os.path.join(_HERE, "bin"), inherited.get("PATH", os.defpath)),
        env_vars.MPIEXEC_PYTHON: sys.executable,
    }


def _first(folder: str, search_path: str) -> str:
    """Return a search path with ``folder`` moved or added to its front."""
    others = [each for each in search_path.split(os.pathsep) if each != folder and search_path]
    return os.pathsep.join([folder, *others])


def refuse_real_mpi(program: str, environment: Mapping[str, str]) -> None:
    """Raise ConfigError if an executable is linked against an MPI library, even indirectly."""
    name = os.path.basename(program)
    if _is_python(program) or name in environment.get(_ALLOWED, "").split(","):
        return
    import re
    import subprocess

    try:
        listed = subprocess.run(
            ["ldd", program], env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return
    if found := re.search(rb"^\s*(libmpi(ch|fort)?[._]\S+)", listed.stdout, re.MULTILINE):
        raise ConfigError(
            f"{name} is compiled against an MPI library ({os.fsdecode(found[1])}), which knows "
            "nothing of ucomm's ranks, so each would run as a job of one. Run it with that MPI's "
            f"mpiexec. If separate copies are wanted, set {_ALLOWED}={name}."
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
            elif name == "PYTHONPATH" and _SITE not in value.split(os.pathsep):
                raise ConfigError(f"--mpi4py cannot reach a Python behind env {program}; {remedy}")
            elif not equals and not program.startswith("-"):
                break
    if _is_python(program) and (switch := _isolating_switch(words)):
        raise ConfigError(
            f"--mpi4py cannot reach a Python that is started with -{switch}. "
            f"Leave that out; {remedy}"
        )


def _isolating_switch(arguments: Iterator[str]) -> str:
    """The first of Python's own options that is E, I or S, if any."""
    for word in arguments:
        if not word.startswith("-") or word in ("-", "--"):
            break
        for position, letter in enumerate("" if word.startswith("--") else word, 1):
            if letter in "EIS":
                return letter
            if letter in "cm":
                return ""
            if letter in "WX":
                if position == len(word):
                    next(arguments, "")  # its value
                break
    return ""


def _is_python(program: str) -> bool:
    name = os.path.basename(program).rstrip("t").rstrip("0123456789.")  # as in python3.13t
    return name == "python" or program == sys.executable
