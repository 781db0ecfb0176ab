"""Times save and load beside NumPy on one rank: `ucomm.run -n 2 -m bench.files.checkpoints FOLDER`.

NumPy writes the whole array from rank 0's memory, and then calls fsync, as `save` does.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import ucomm

SHAPES = {"1 KiB": (8, 16), "64 MiB": (1 << 19, 16)}
SAMPLES = 5


def _milliseconds(comm: ucomm.Comm, call: Callable[[], object]) -> float:
    samples = []
    for _ in range(1 + SAMPLES):
        comm.barrier()
        start = time.perf_counter()
        call()
        samples.append(comm.allreduce(time.perf_counter() - start, "max"))
    return 1e3 * statistics.median(samples[1:])


def _save_by_numpy(path: str, whole: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.save(file, whole)
        os.fsync(file.fileno())


def _column(comm: ucomm.Comm, path: str, shape: tuple[int, int]) -> dict[str, float]:
    whole = np.arange(float(np.prod(shape))).reshape(shape)
    rows = np.random.default_rng(0).permutation(len(whole))[comm.rank :: comm.size]
    times = {
        "`np.save`": _milliseconds(comm, lambda: comm.rank or _save_by_numpy(path, whole)),
        "`np.load`": _milliseconds(comm, lambda: comm.rank or np.load(path)),
    }
    for name, ranks, part, indices in [
        ("rows", comm, np.array_split(whole, comm.size)[comm.rank], None),
        ("tiles", comm.cart((1, 0)), np.array_split(whole, comm.size, 1)[comm.rank].copy(), None),
        ("shuffled rows", comm, whole[rows], rows),
    ]:
        load = partial(ranks.load, path, indices=indices)
        times[f"`save`, {name}"] = _milliseconds(
            comm, partial(ranks.save, path, part, indices=indices)
        )
        times[f"`load`, {name}"] = _milliseconds(comm, load)
        if not (np.array_equal(np.load(path), whole) and np.array_equal(load(), part)):
            raise RuntimeError(f"{name} have given a wrong result")
    return times


def main() -> None:
    """Print a Markdown table on rank 0."""
    comm = ucomm.world()
    with tempfile.TemporaryDirectory(prefix="bench-files-", dir=sys.argv[1]) as folder:
        path = f"{comm.bcast(folder)}/array.npy"
        columns = [_column(comm, path, shape) for shape in SHAPES.values()]
        comm.barrier()
    if comm.rank == 0:
        print("| ms |", *(f"{name} |" for name in SHAPES))
        print("|---|" + "--:|" * len(SHAPES))
        for name in columns[0]:
            print(f"| {name} |", *(f"{column[name]:.3g} |" for column in columns))


if __name__ == "__main__":
    main()
