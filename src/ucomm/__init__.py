"""MPI-style communication for Python, built directly on UCX.

Start with `world`, `init` or `spawn`. Importing this package loads and starts nothing: each name is
imported on first use.

PYTEST_DONT_REWRITE: pytest would warn of a plugin's package that was imported before it.
"""

import os as _os

from ucomm._util import env_vars as _env_vars
from ucomm._util import version as _version

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from ucomm import MPI as MPI
    from ucomm import aio as aio
    from ucomm import bootstrap as bootstrap
    from ucomm import core as core
    from ucomm import cuda as cuda
    from ucomm.comm.communicator import Cart, Comm, Graph
    from ucomm.comm.join import init, world
    from ucomm.comm.spawn import spawn
    from ucomm.comm.window import Window
    from ucomm.core.worker.request import Request
    from ucomm.core.worker.wait_any import wait_all, wait_any
    from ucomm.errors import (
        ClosedError,
        ConfigError,
        DeadlockError,
        Error,
        MismatchError,
        RankFailedError,
        TimeoutError,
        TransportError,
    )
    from ucomm.runtime.alloc import alloc
    from ucomm.runtime.group import Group
    from ucomm.runtime.p2p.requests import Status
    from ucomm.runtime.p2p.wildcard import ANY
    from ucomm.runtime.region import BufferRegion

__version__ = _version.VERSION

# This open file shows a rank's children that it is no mere wrapper.
_import_mark = _os.open(__file__, _os.O_RDONLY) if _env_vars.RANK in _os.environ else None

__all__ = [
    "ANY",
    "BufferRegion",
    "Cart",
    "ClosedError",
    "Comm",
    "ConfigError",
    "DeadlockError",
    "Error",
    "Graph",
    "Group",
    "MismatchError",
    "RankFailedError",
    "Request",
    "Status",
    "TimeoutError",
    "TransportError",
    "Window",
    "alloc",
    "init",
    "spawn",
    "wait_all",
    "wait_any",
    "world",
]

# The module of each name. Those of the first table need UCX to be loaded before them.
_NEEDING_UCX = {
    "BufferRegion": "runtime.region",
    "Cart": "comm.communicator",
    "Comm": "comm.communicator",
    "Graph": "comm.communicator",
    "Request": "core.worker.request",
    "Status": "runtime.p2p.requests",
    "Window": "comm.window",
    "alloc": "runtime.alloc",
    "init": "comm.join",
    "wait_all": "core.worker.wait_any",
    "wait_any": "core.worker.wait_any",
    "world": "comm.join",
}
_WITHOUT_UCX = {"ANY": "runtime.p2p.wildcard", "Group": "runtime.group", "spawn": "comm.spawn"}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("MPI", "aio", "bootstrap", "core", "cuda"):
        return import_module(f"ucomm.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'ucomm' has no attribute {name!r}")
    if name in _NEEDING_UCX:
        import_module("ucomm.core.ucx.loader").load()
    if (
        name.startswith("wait_")
        and import_module("ucomm._util.env_registry").is_profiling_requested()
    ):
        import_module("ucomm.profiling.session").install()  # or the caller would keep the plain one
    module = _NEEDING_UCX.get(name) or _WITHOUT_UCX.get(name, "errors")
    value = globals()[name] = getattr(import_module(f"ucomm.{module}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__", "MPI", "aio", "bootstrap", "core", "cuda"])
