"""`examples/sort.py` with mpi4py: the counts are exchanged first, then the keys by `Alltoallv`."""

import numpy as np
from mpi4py import MPI

from bench.examples import original

sizes = original("sort")
comm = MPI.COMM_WORLD
keys = np.sort(np.random.default_rng(comm.rank).lognormal(size=sizes.KEYS_PER_RANK))

own_samples = keys[:: len(keys) // sizes.SAMPLES_PER_RANK].copy()
samples = np.empty(comm.size * len(own_samples))
comm.Allgather(own_samples, samples)
splitters = np.quantile(samples, np.arange(1, comm.size) / comm.size)

leaving = np.diff(np.searchsorted(keys, splitters), prepend=0, append=len(keys))
arriving = np.empty_like(leaving)
comm.Alltoall(leaving, arriving)
mine = np.empty(arriving.sum())
comm.Alltoallv((keys, leaving), (mine, arriving))
mine = np.sort(mine)

for rank, (count, low, high) in enumerate(comm.gather((len(mine), mine[0], mine[-1])) or ()):
    print(f"rank {rank}: {count} keys, {low:.4f} to {high:.4f}")
