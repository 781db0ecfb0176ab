"""One rank of the benchmark of files. It times the cases by mpi4py, and prints JSON lines."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

COMM = MPI.COMM_WORLD
SIDE = 160  # of a cube of float64, which is 31 MiB
SMALL_ITEMS, SMALL_CALLS = 512, 500
SAMPLES, SECONDS_PER_CASE = 11, 0.25  # a slow case ends after the sample that passes this time


class Pattern(NamedTuple):
    """Which items of a file of float64 a rank has. Each holds its own index."""

    items: np.ndarray
    filetype: Any = MPI.DOUBLE
    start: int = 0
    calls: int = 1


def block(count: int, calls: int = 1) -> Pattern:
    start = COMM.rank * count * calls
    return Pattern(np.arange(start, start + count * calls), start=start, calls=calls)


def subarray(side: int) -> Pattern:
    grid = MPI.Compute_dims(COMM.size, 3)[::-1]  # so that the contiguous axis is always split
    sizes = [side // ranks for ranks in grid]
    starts = (np.array(np.unravel_index(COMM.rank, grid)) * sizes).tolist()
    whole = [size * ranks for size, ranks in zip(sizes, grid, strict=True)]
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    items = np.arange(math.prod(whole)).reshape(whole)[box].ravel()
    return Pattern(items, MPI.DOUBLE.Create_subarray(whole, sizes, starts))


def columns(total: int) -> Pattern:
    rows = total // COMM.size
    column = MPI.DOUBLE.Create_subarray([rows, COMM.size], [rows, 1], [0, COMM.rank])
    return Pattern(np.arange(rows) * COMM.size + COMM.rank, column)


def scattered(total: int, width: int = 4) -> Pattern:
    owners = np.random.default_rng(0).integers(COMM.size, size=total // width)
    starts = np.flatnonzero(owners == COMM.rank) * width
    items = (starts[:, None] + np.arange(width)).ravel()
    return Pattern(items, MPI.DOUBLE.Create_indexed_block(width, starts.tolist()))


# Each case's pattern, and the ending of its calls' names
CASES: dict[str, tuple[Callable[[], Pattern], str]] = {
    "blocks": (partial(block, SIDE**3 // COMM.size), "_at_all"),
    "blocks, independent": (partial(block, SIDE**3 // COMM.size), "_at"),
    "4 KiB blocks": (partial(block, SMALL_ITEMS, SMALL_CALLS), "_at_all"),
    "4 KiB blocks, independent": (partial(block, SMALL_ITEMS, SMALL_CALLS), "_at"),
    "subarray": (partial(subarray, SIDE), "_at_all"),
    "subarray, independent": (partial(subarray, SIDE), "_at"),
    "small subarray": (partial(subarray, 16), "_at_all"),
    "columns": (partial(columns, SIDE**3 // 8), "_at_all"),
    "columns, independent": (partial(columns, SIDE**3 // 64), "_at"),
    "scattered rows": (partial(scattered, SIDE**3 // 8), "_at_all"),
}


def timed(prepare: Callable[[], object], run: Callable[[], object]) -> list[float]:
    """The slowest rank's seconds for each run. The first only counts if it is the only one."""
    samples: list[float] = []
    while len(samples) <= SAMPLES and sum(samples) < SECONDS_PER_CASE:
        prepare()
        COMM.Barrier()
        start = time.perf_counter()
        run()
        samples.append(COMM.allreduce(time.perf_counter() - start, MPI.MAX))
    return samples[1:] or samples


def measure(path: Path, pattern: Pattern, ending: str, cold: bool) -> Iterator[tuple]:
    """Yield the way of calling, the direction and the samples. Every result is checked."""
    file = MPI.File.Open(COMM, str(path), MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Set_view(0, MPI.DOUBLE, pattern.filetype.Commit())
    descriptor = os.open(path, os.O_RDWR)
    data = pattern.items.astype(float).reshape(pattern.calls, -1)
    back = np.empty_like(data)
    offsets = range(pattern.start, pattern.start + data.size, data.shape[1])
    ways = {"MPI": (getattr(file, f"Write{ending}"), getattr(file, f"Read{ending}"), file.Sync)}
    if pattern.filetype == MPI.DOUBLE:
        ways["pwrite"] = (
            lambda offset, x: os.pwrite(descriptor, x, 8 * offset),
            lambda offset, x: os.preadv(descriptor, [x], 8 * offset),
            lambda: os.fsync(descriptor),
        )

    def move(call: Callable, calls: list[tuple], then: Callable | None = None) -> None:
        for offset, part in calls:
            call(offset, part)
        if then:
            then()

    def forget() -> None:
        back.fill(-1)
        if cold:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    writes, reads = (list(zip(offsets, each, strict=True)) for each in (data, back))
    for way, (write, read, sync) in ways.items():
        writing = partial(move, write, writes, sync if cold else None)
        yield way, "write", timed(partial(file.Set_size, 0), writing)
        whole = np.fromfile(path)
        yield way, "read", timed(forget, partial(move, read, reads))
        if not (np.array_equal(whole, np.arange(whole.size)) and np.array_equal(back, data)):
            raise RuntimeError(f"{way} has given a wrong result")
    os.close(descriptor)
    file.Close()


def small_calls(path: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield other calls by name. Those that move data move 64 bytes, in turns with other ranks."""
    amode, x = MPI.MODE_CREATE | MPI.MODE_RDWR, np.ones(8)
    file, at = MPI.File.Open(COMM, str(path), amode), x.nbytes * COMM.rank
    yield "`Open` and `Close`", lambda: MPI.File.Open(COMM, str(path), amode).Close()
    yield "`Set_view`", file.Set_view
    yield "`Get_size`", file.Get_size
    yield "`Seek` and `Write`", lambda: (file.Seek(at), file.Write(x))
    yield "`Write_shared`", partial(file.Write_shared, x)
    yield "`Write_ordered`", partial(file.Write_ordered, x)
    yield "`Iwrite_at`", lambda: file.Iwrite_at(at, x).Wait()
    yield "`Iwrite_at_all`", lambda: file.Iwrite_at_all(at, x).Wait()
    file.Set_atomicity(True)
    yield "`Write_at`, atomic", partial(file.Write_at, at, x)
    file.Set_atomicity(False)
    file.Set_view(0, MPI.DOUBLE, MPI.DOUBLE, "external32")
    yield "`Write_at`, external32", partial(file.Write_at, x.size * COMM.rank, x)
    file.Close()


def report(case: str, way: str, samples: list[float]) -> None:
    if COMM.rank == 0:
        print(json.dumps([case[0].upper() + case[1:], way, samples]), flush=True)


def main() -> None:
    folder, place, *wanted = sys.argv[1:]
    path = Path(folder, "data")
    if place == "calls":
        for name, call in small_calls(path):
            samples = timed(tuple, lambda call=call: [call() for _ in range(100)])
            report(name, "MPI", [seconds / 100 for seconds in samples])
        return
    for name, (pattern, ending) in CASES.items():
        if any(fnmatch(name, each) for each in wanted):
            for way, direction, samples in measure(path, pattern(), ending, place == "cold"):
                report(f"{name}: {direction}", way, samples)


if __name__ == "__main__":
    main()
