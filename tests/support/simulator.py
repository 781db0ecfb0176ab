"""A simulated CUDA driver: builds it, and controls it from within a process that uses it.

Start a process with ``os.environ | environment()``. The other functions act on the calling
process. The sources, and what is simulated, are in ``tests/gpu/simulator``.
"""

import collections
import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import hashlib
import math
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from support.compiler import CC

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests/gpu/simulator"
KERNEL_SOURCES = ROOT / "src/ucomm/core/cuda"
BUILDS = ROOT / "build/simulator"

ALL_UUIDS = (
    "GPU-a0c0ffee-0000-4000-8000-000000000000",
    "GPU-b1c0ffee-1111-4111-8111-111111111111",
    "GPU-c2c0ffee-2222-4222-8222-222222222222",
    "GPU-d3c0ffee-3333-4333-8333-333333333333",
)
UUIDS = ALL_UUIDS[:2]  # the devices that there are by default
DEFAULT_MEMORY_LIMIT = 2 << 30
ILLEGAL_ADDRESS = 700

COMPILER = [
    *CC,
    *("-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
]
_INSTRUMENTED = ["-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment"]


def environment(*, nvlink=False, devices=2):
    """The variables that make a process use the simulator. Builds it if need be.

    With ``nvlink`` the devices claim to be linked, which changes UCX's choice of protocols. There
    may be up to four ``devices``.
    """
    folders = [*map(str, _folders()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)),
        "UCOMM_SIMULATOR_NVLINKS": str(int(nvlink)),
        "SIMULATED_GPUS": str(devices),
    }


@functools.cache
def _folders():
    driver = sorted((SOURCES / "driver").glob("*.c"))
    driver_build = _built(
        "driver",
        [*driver, SOURCES / "driver/driver.h", *sorted(SOURCES.glob("*.[ch]"))],
        [
            _link("libcuda.so.1", *driver, "-pthread", "-ldl", "-Wl,-z,nodelete"),
            _link("libnvidia-ml.so.1", SOURCES / "nvml.c"),
        ],
    )
    kernels, grid = SOURCES / "kernels/host_kernels.c", SOURCES / "kernels/grid.c"
    headers = [SOURCES / "launch.h", SOURCES / "cuda_language.h", KERNEL_SOURCES / "kernels.h"]
    include = f"-I{KERNEL_SOURCES}"
    kernel_build = _built(
        "kernels",
        [kernels, grid, *headers, KERNEL_SOURCES / "kernels.cu"],
        [
            ["-c", "-O1", "-ffp-contract=off", *_INSTRUMENTED, include, kernels],
            _link("libsimulated_kernels.so", include, grid, "host_kernels.o"),
        ],
    )
    return driver_build, kernel_build


def _link(name, *inputs):
    options = ["-shared", "-O2", "-g", "-Wall", "-o", name]
    return [*options, f"-Wl,-soname,{name},-Bsymbolic,--no-undefined", *inputs]


def _built(name, sources, commands):
    """The folder in which the compiler has run these commands, once for these sources."""
    recipe = repr((platform.machine(), COMPILER, commands)).replace(str(ROOT), "")
    digest = hashlib.sha256(b"\0".join([recipe.encode(), *map(Path.read_bytes, sources)]))
    folder = BUILDS / f"{name}-{digest.hexdigest()[:16]}"
    if folder.exists():
        return folder
    BUILDS.mkdir(parents=True, exist_ok=True)
    with open(BUILDS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
                unfinished = Path(scratch, name)
                unfinished.mkdir()
                for command in commands:
                    subprocess.run([*COMPILER, *command], cwd=unfinished, check=True)
                unfinished.rename(folder)
    return folder


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _control(name, *arguments):
    status = getattr(_driver(), f"simulator_{name}")(*arguments)
    if status:
        raise RuntimeError(f"the simulator refused {name} with CUDA status {status}")


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Of all devices together. Work counts when it is queued. ``after - before`` subtracts."""

    host_to_device_bytes: int  # managed memory counts as the device's
    device_to_host_bytes: int
    device_to_device_bytes: int
    launches: int
    allocations: int  # live ones, of device and managed memory
    allocated_bytes: int
    peak_bytes: int
    pinned_allocations: int
    pinned_bytes: int
    registrations: int
    ipc_mappings: int
    streams: int
    events: int
    contexts_created: int
    device_synchronizations: int  # cuCtxSynchronize, cuMemFree(Host), synchronous copies

    def __sub__(self, earlier):
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Statistics(*(now - then for now, then in pairs))


def statistics():
    values = (ctypes.c_longlong * len(dataclasses.fields(Statistics)))()
    _control("statistics", values, ctypes.c_size_t(ctypes.sizeof(values)))
    return Statistics(*values)


class _Calls(ctypes.Structure):
    _fields_ = [("function", ctypes.c_char_p), ("count", ctypes.c_longlong)]


def calls():
    """A count of this process's driver calls, UCX's too, by their names without ``_v2``.

    ``after - before`` subtracts.
    """
    table, counts = (_Calls * 256)(), collections.Counter()
    _control("calls", table, ctypes.c_size_t(ctypes.sizeof(table)))
    for entry in table:
        if entry.count and entry.function.startswith(b"cu"):
            counts[entry.function.decode().partition("_")[0]] += entry.count
    return counts


def ruin_context(status=ILLEGAL_ADDRESS, device=0):
    """Give the device's context a sticky fault: queued work never runs, and calls fail with it."""
    _control("ruin_context", device, int(status))


def reset_peak():
    _control("reset_peak")


def set_memory_limit(nbytes=DEFAULT_MEMORY_LIMIT, device=0):
    """Set the device's size. What this process has already allocated there counts towards it."""
    _control("set_memory_limit", device, ctypes.c_size_t(nbytes))


def fail(function, status, nth=1):
    """Make the ``nth`` next call of a function, named without ``_v2``, return ``status``."""
    _control("plan_failure", function.encode(), nth, int(status))


def cancel_failures():
    """Forget the failures that have not happened yet, and say how many there were."""
    count = ctypes.c_int()
    _control("cancel_failures", ctypes.byref(count))
    return count.value


class Hold(contextlib.AbstractContextManager):
    """Stands for a slow kernel on a stream: it ends on ``release()``, or ``seconds`` from now."""

    def __init__(self, stream, seconds=math.inf):
        self._id = ctypes.c_longlong()
        handle = ctypes.c_void_p(int(stream))
        _control("hold", handle, ctypes.c_double(seconds), ctypes.byref(self._id))

    def release(self):
        _control("release", self._id)

    def __exit__(self, *_):
        self.release()
