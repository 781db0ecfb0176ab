"""How far apart the two cores are at the moment.

A hypervisor moves virtual cores between chiplets from one second to the next, which changes every
time by a factor of up to four. Samples can be compared only with others taken at the same distance.
"""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
LIBRARY = Path(__file__).parent.parent / ".envs" / "distance.so"
FAR_NANOSECONDS = 150


def build() -> None:
    """Compile the probe for the first two cores that the benchmark may use, if there are two."""
    LIBRARY.parent.mkdir(exist_ok=True)
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-pthread", SOURCE, "-o", LIBRARY], check=True)
    os.environ["BENCH_CORES"] = " ".join(map(str, sorted(os.sched_getaffinity(0))[:2]))


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    library.distance.restype = ctypes.c_double
    return library


def nanoseconds() -> float:
    """The time of a cache line from one core to the other; 0 on a single core."""
    cores = [int(core) for core in os.environ["BENCH_CORES"].split()]
    measured: float = _library().distance(*cores) if len(cores) == 2 else 0.0
    if measured < 0:
        raise RuntimeError(f"cannot start threads on cores {cores}")
    return measured


def is_far(distance: float) -> bool:
    """Whether the cores share no cache."""
    return distance >= FAR_NANOSECONDS
