"""Implements ``ucomm.run --mpi4py``, which runs a program written for mpi4py without edits.

It works through PYTHONPATH (``site/sitecustomize.py``) and PATH (``bin/mpiexec``), so it also
reaches every process that the program starts.
"""

import os
import sys
from collections.abc import Mapping

from ucomm._util import env_vars

_HERE = os.path.dirname(os.path.abspath(__file__))
SITE = os.path.join(_HERE, "site")


def variables(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that redirect ``mpi4py.MPI`` to ``ucomm.MPI``, and ``mpiexec`` to ucomm's."""
    return {
        "PYTHONPATH": _first(SITE, inherited.get("PYTHONPATH", "")),
        "PATH": _first(os.path.join(_HERE, "bin"), inherited.get("PATH", os.defpath)),
        env_vars.MPIEXEC_PYTHON: sys.executable,
    }


def _first(folder: str, search_path: str) -> str:
    """Return a search path with ``folder`` moved or added to its front."""
    others = [each for each in search_path.split(os.pathsep) if each != folder and search_path]
    return os.pathsep.join([folder, *others])
