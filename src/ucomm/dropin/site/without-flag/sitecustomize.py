"""An import hook that warns if a rank of a job without ``--mpi4py`` imports the real mpi4py.

Python runs this file as the rank starts, so it imports nothing new. It takes its folder off the
search paths again, and so reaches no process that the rank starts.
"""

import os
import sys

_HERE = os.path.dirname(__file__)


class _Watch:
    """An import hook that finds nothing, and only sees ``mpi4py.MPI`` pass."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)  # which the program may change

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI":
            try:
                from ucomm.bootstrap.wireup.copies import warn_of_real_mpi4py
            except ImportError:  # this is another Python, which the launcher's watch has to find
                return
            warn_of_real_mpi4py(self._variables)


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
