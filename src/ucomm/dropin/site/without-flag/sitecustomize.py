"""An import hook that warns if a rank of a job without ``--mpi4py`` imports the real mpi4py.

Python runs this file as the rank starts, so it imports nothing new. It takes its folder off the
search paths again, and so reaches no process that the rank starts.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_REAL_MPI = os.path.abspath(os.path.join(_HERE, "../../../_util/real_mpi.py"))
_WARNING = (
    "ucomm.run: ranks import the real mpi4py, whose MPI sees each as a job of one. Add --mpi4py to "
    "run them as one job; if that is not wanted, set UCOMM_ALLOW_MPI_IN=mpi4py\n"
)


class _Watch:
    """An import hook that finds nothing, and only sees ``mpi4py.MPI`` pass."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)  # which the program may change

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI":
            from runpy import run_path

            allowed = run_path(_REAL_MPI)["allowed_names"](os.environ)
            if "mpi4py" not in allowed and self._is_first():
                os.write(2, _WARNING.encode())

    def _is_first(self) -> bool:
        """Whether no rank of the job, on any host, has warned yet."""
        try:
            from ucomm.bootstrap.wireup import copies

            with copies.own_store(self._variables) as store:
                return copies.is_first_to_warn(store)
        except Exception:  # this may be another Python, which lacks ucomm
            return self._variables.get("UCOMM_RANK") == "0"


def _step_aside() -> None:
    """Leave the search paths as the user had them, and run their ``sitecustomize``."""
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    folders = os.environ.pop("PYTHONPATH", _HERE).split(os.pathsep)
    if others := [folder for folder in folders if folder != _HERE]:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    del sys.modules[__name__]
    __import__(__name__)  # if there is none, the module "site" expects this error


sys.meta_path.insert(0, _Watch())
_step_aside()
