"""Finds the copy of NCCL that this process should use, and keeps its listeners off the network."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_NAME = "libnccl.so.2"
_INTERFACE = "NCCL_SOCKET_IFNAME"
_environment_lock = threading.Lock()


def open_library() -> int:
    """Load NCCL for good, and return a handle for ``dlsym``; 0 if there is none."""
    for path, mode in _candidates():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path, mode)._handle
    return 0


@contextlib.contextmanager
def listening_on(interface: str) -> Iterator[None]:
    """Make an NCCL that starts in this block listen on an interface, unless the name is empty.

    It would pick one itself. The variable is removed again, for child processes' sake.
    """
    if not interface:
        yield
        return
    with _environment_lock, contextlib.ExitStack() as stack:
        if os.environ.keys().isdisjoint([_INTERFACE, "NCCL_COMM_ID"]):
            os.environ[_INTERFACE] = f"={interface}"
            stack.callback(os.environ.pop, _INTERFACE, None)
        yield


def _candidates() -> Iterator[tuple[str, int]]:
    """Yield the paths and dlopen modes to try, best first.

    Whoever loads NCCL after us gets our copy, so one that is loaded already wins, and then the one
    that PyTorch needs.
    """
    yield _NAME, os.RTLD_NOLOAD
    for folder in ("torch/lib", "nvidia/nccl/lib"):
        for packages in sys.path:
            yield str(Path(packages, folder, _NAME).absolute()), os.RTLD_LOCAL
    yield str(Path(sys.prefix, "lib", _NAME)), os.RTLD_LOCAL  # conda's
    yield _NAME, os.RTLD_LOCAL
