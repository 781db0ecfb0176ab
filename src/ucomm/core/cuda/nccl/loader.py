"""Finds the copy of NCCL that this process should use."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_NAME = "libnccl.so.2"


def open_library() -> int:
    """A handle for ``dlsym``, which is never closed; 0 if there is no NCCL."""
    for path, mode in _candidates():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path, mode)._handle
    return 0


def _candidates() -> Iterator[tuple[str, int]]:
    """Whoever later asks the loader for this name gets our copy, so PyTorch's own comes first."""
    yield _NAME, os.RTLD_NOLOAD
    for folder in ("torch/lib", "nvidia/nccl/lib"):
        for packages in sys.path:
            yield str(Path(packages, folder, _NAME).absolute()), os.RTLD_LOCAL
    yield str(Path(sys.prefix, "lib", _NAME)), os.RTLD_LOCAL  # conda's
    yield _NAME, os.RTLD_LOCAL
