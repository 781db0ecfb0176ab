"""The programs of `examples/` as they are written with mpi4py. They print the same."""

import importlib
import sys
from types import ModuleType, SimpleNamespace


def original(name: str) -> ModuleType:
    """An example, for its sizes and its arithmetic, even where ucomm is not installed."""
    sys.modules.setdefault("ucomm", SimpleNamespace(Comm=None))
    return importlib.import_module(f"examples.{name}")
