"""Implements ``ucomm.run --mpi4py``, which runs a program written for mpi4py without edits.

It works through PYTHONPATH (``site/sitecustomize.py``) and PATH (``bin/mpiexec``), so it also
reaches every process that the program starts.
"""

import os
import sys
from collections.abc import Mapping

from ucomm._util import env_vars
from ucomm.errors import ConfigError

_ALLOWED = "UCOMM_ALLOW_MPI_IN"


def variables(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that redirect ``mpi4py.MPI`` to ``ucomm.MPI``, and ``mpiexec`` to ucomm's."""
    here = os.path.dirname(os.path.abspath(__file__))
    return {
        "PYTHONPATH": _first(os.path.join(here, "site"), inherited.get("PYTHONPATH", "")),
        "PATH": _first(os.path.join(here, "bin"), inherited.get("PATH", os.defpath)),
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


def _is_python(program: str) -> bool:
    name = os.path.basename(program).rstrip("t").rstrip("0123456789.")  # as in python3.13t
    return name == "python" or program == sys.executable
