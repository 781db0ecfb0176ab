"""A sample sort by alltoallv.

    ucomm.run -n 4 examples/sort.py [sorted.npy]

The ranks agree on a range of keys for each, and send every key to its owner. Nobody needs to
know beforehand how many will arrive.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import ucomm

KEYS_PER_RANK = 250_000
SAMPLES_PER_RANK = 100


def sample_sort(comm: ucomm.Comm, keys: NDArray[np.float64]) -> NDArray[np.float64]:
    """This rank's part of all the keys in order: rank 0 gets the smallest."""
    keys = np.sort(keys)
    samples, _ = comm.allgatherv(keys[:: max(1, len(keys) // SAMPLES_PER_RANK)])
    splitters = np.quantile(samples, np.arange(1, comm.size) / comm.size)
    counts = np.diff(np.searchsorted(keys, splitters), prepend=0, append=len(keys))
    mine, _ = comm.alltoallv(keys, counts)
    return np.sort(mine)


def main() -> None:
    comm = ucomm.world()
    keys = np.random.default_rng(comm.rank).lognormal(size=KEYS_PER_RANK)

    mine = sample_sort(comm, keys)

    lines = comm.gather(f"rank {comm.rank}: {len(mine)} keys, {mine[0]:.4f} to {mine[-1]:.4f}")
    if comm.rank == 0:
        print(*lines, sep="\n")

    if len(sys.argv) > 1:
        parts = comm.gather(mine)
        if comm.rank == 0:
            np.save(sys.argv[1], np.concatenate(parts))


if __name__ == "__main__":
    main()
