"""`examples/fft.py` with mpi4py: `Alltoallw` with subarray datatypes."""

import numpy as np
from mpi4py import MPI

from bench.examples import original

SHAPE = original("fft").SHAPE
comm = MPI.COMM_WORLD


def shares(axis: int) -> list[np.ndarray]:
    return np.array_split(np.arange(SHAPE[axis]), comm.size)


def blocks(array: np.ndarray, axis: int) -> tuple[np.ndarray, list[MPI.Datatype]]:
    """An array that is whole along an axis, with a datatype for each rank's share of that."""
    types = []
    for share in shares(axis):
        shape, corner = list(array.shape), [0, 0, 0]
        shape[axis], corner[axis] = len(share), int(share[0])
        types.append(MPI.C_DOUBLE_COMPLEX.Create_subarray(array.shape, shape, corner).Commit())
    return array, types


slab = np.array([np.random.default_rng(i).normal(size=SHAPE[1:]) for i in shares(0)[comm.rank]])
planes = np.ascontiguousarray(np.fft.fft2(slab, axes=(1, 2)))
turned = np.empty((SHAPE[0], len(shares(1)[comm.rank]), SHAPE[2]), np.complex128)
comm.Alltoallw(blocks(planes, 1), blocks(turned, 0))
spectrum = np.fft.fft(turned, axis=0)

energies = np.array([np.sum(slab**2), np.sum(np.abs(spectrum) ** 2) / np.prod(SHAPE)])
comm.Allreduce(MPI.IN_PLACE, energies)
if comm.rank == 0:
    print("energy: {:.3f} in the field, {:.3f} in its spectrum".format(*energies))
