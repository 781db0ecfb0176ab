"""NCCL for tests: the simulated one, which this builds, or on hardware the real one.

Start a process with ``device_environment() | environment()``. The other functions act on the
calling process. The sources, and what is simulated, are in ``tests/gpu/simulator/nccl``.
"""

import collections
import ctypes
import functools
import itertools
import os
import sys
from pathlib import Path

from support import simulator
from support.device_process import ON_HARDWARE

NAME = "libnccl.so.2"
SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 2, 4, 5, 7


def environment():
    """The variables that give a process an NCCL whose ranks may pose as hosts."""
    if ON_HARDWARE:
        return {"NCCL_SOCKET_IFNAME": "lo"}
    folders = [str(_folder()), simulator.environment()["LD_LIBRARY_PATH"]]
    added = {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    if any(Path(packages, "nvidia/nccl").is_dir() for packages in sys.path):
        # ucomm prefers that wheel to the loader's path, but a loaded copy to both.
        preloaded = [os.environ.get("LD_PRELOAD"), str(_folder() / NAME)]
        added["LD_PRELOAD"] = os.pathsep.join(filter(None, preloaded))
    return added


def pose_as_host(rank):
    """Let this process share its GPU with other ranks. Real NCCL reads this once, on first use."""
    os.environ["NCCL_HOSTID"] = f"host{rank}"


@functools.cache
def _folder():
    folder = simulator.SOURCES / "nccl"
    sources = sorted(folder.glob("*.c"))
    driver = simulator._folders()[0] / "libcuda.so.1"
    options = ["-ffp-contract=off", "-pthread", "-lm", "-Wl,-z,nodelete"]
    command = simulator._link(NAME, *sources, driver, *options)
    return simulator._built("nccl", [*sources, folder / "nccl.h"], [command])


@functools.cache
def _library():
    library = ctypes.CDLL(NAME)
    library.simulated_nccl_calls.restype = ctypes.c_char_p
    return library


def calls():
    """A count of this process's calls of the simulated NCCL, by name. ``after - before`` works."""
    counts, count = collections.Counter(), ctypes.c_longlong()
    for index in itertools.count():
        name = _library().simulated_nccl_calls(index, ctypes.byref(count))
        if name is None:
            return +counts
        counts[name.decode()] = count.value


def fail(function, status=SYSTEM_ERROR):
    """Make the next call of a function of the simulated NCCL return ``status``."""
    _library().simulated_nccl_fail(function.encode(), status)
