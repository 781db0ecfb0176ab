"""A distributed 3-D Fourier transform, transposed by alltoallw.

    ucomm.run -n 4 examples/fft.py [spectrum.npy]

An axis can be transformed only where it is whole. The field starts cut along axis 0, and one
exchange of array views leaves it cut along axis 1, with no packing by hand.
"""

import sys

import numpy as np
from numpy.typing import NDArray

import ucomm

SHAPE = (50, 45, 64)


def fft3(comm: ucomm.Comm, slab: NDArray[np.float64]) -> NDArray[np.complex128]:
    """From this rank's planes along axis 0 to its part of the spectrum along axis 1."""
    blocks = np.array_split(np.fft.fft2(slab, axes=(1, 2)), comm.size, axis=1)
    turned = np.empty((SHAPE[0], *blocks[comm.rank].shape[1:]), np.complex128)
    comm.alltoallw(blocks, np.array_split(turned, comm.size, axis=0))
    return np.fft.fft(turned, axis=0)


def main() -> None:
    comm = ucomm.world()
    planes = np.array_split(np.arange(SHAPE[0]), comm.size)[comm.rank]
    slab = np.empty((len(planes), *SHAPE[1:]))
    for plane, index in zip(slab, planes, strict=True):
        plane[...] = np.random.default_rng(index).normal(size=SHAPE[1:])

    spectrum = fft3(comm, slab)

    field_energy = comm.allreduce(float(np.sum(slab**2)))
    spectrum_energy = comm.allreduce(float(np.sum(np.abs(spectrum) ** 2))) / np.prod(SHAPE)
    if comm.rank == 0:
        print(f"energy: {field_energy:.3f} in the field, {spectrum_energy:.3f} in its spectrum")

    if len(sys.argv) > 1:
        parts = comm.gather(spectrum)
        if comm.rank == 0:
            np.save(sys.argv[1], np.concatenate(parts, axis=1))


if __name__ == "__main__":
    main()
