"""ucomm's other rows: the loops that programs put an allreduce in, and other calls."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.gpu.libraries import Absent, Ucomm
from bench.gpu.memory import Cuda, Floats

GRADIENTS = 200
GRADIENT_BYTES = 117 << 20


class AfterKernel(Ucomm):
    """Ranks that share a GPU then make it switch between their processes."""

    def join(self, folder: Path) -> None:
        if not isinstance(self.memory, Cuda):
            raise Absent("it needs a GPU")
        self.cuda = self.memory
        super().join(folder)

    def call(self) -> None:
        self.cuda.run_small_kernel()
        super().call()


class OnStream(AfterKernel):
    """The host waits once, after all the calls of a sample."""

    def allocate(self, count: int) -> int:
        self.stream = self.cuda.use_new_stream()
        return super().allocate(count)

    def call(self) -> None:
        self.cuda.run_small_kernel()
        self.comm.allreduce(self.x, out=self.out, stream=self.stream)

    def leave(self) -> None:
        self.cuda.use_default_stream()


class InGraph(OnStream):
    def allocate(self, count: int) -> int:
        super().allocate(count)
        self.comm.allreduce(self.x, out=self.out)
        self.stream.begin_capture()
        self.comm.allreduce(self.x, out=self.out)
        self.graph = self.stream.end_capture()
        return count

    def call(self) -> None:
        self.cuda.run_small_kernel()
        self.graph.launch(self.stream)


class Gradients(Ucomm):
    """One call for a model's arrays, a few large ones among many small."""

    own_bytes = GRADIENT_BYTES

    def allocate(self, count: int) -> int:
        shares = np.resize([1, 1, 16, 1, 1, 300, 1, 1, 64, 1], GRADIENTS)
        self.ends = np.cumsum(shares) * count // shares.sum()
        lengths = np.diff(self.ends, prepend=0).tolist()
        self.x = [self.memory.empty(length) for length in lengths]
        self.out = [self.memory.empty(length) for length in lengths]
        return count

    def write_input(self, values: Floats) -> None:
        for array, part in zip(self.x, np.split(values, self.ends[:-1]), strict=True):
            self.memory.upload(array, part)
        self.memory.finish()

    def read_result(self) -> Floats:
        return np.concatenate([self.memory.read(array) for array in self.out])


class Alltoall(Ucomm):
    def allocate(self, count: int) -> int:
        return super().allocate(self.size * math.ceil(count / self.size))

    def call(self) -> None:
        self.comm.alltoall(self.x, out=self.out)
        self.memory.finish()

    def expected(self, inputs: Sequence[Floats]) -> Floats:
        return np.concatenate([np.split(each, self.size)[self.rank] for each in inputs])


class Sendrecv(Ucomm):
    def call(self) -> None:
        self.comm.sendrecv(self.x, dest=1 - self.rank, source=1 - self.rank, out=self.out)
        self.memory.finish()

    def expected(self, inputs: Sequence[Floats]) -> Floats:
        return inputs[1 - self.rank]


class Halos(Ucomm):
    """A square grid of that size on each rank, on a torus. The two strided edges change hands."""

    def join(self, folder: Path) -> None:
        super().join(folder)
        self.torus = self.comm.cart((1, self.size), periods=True)

    def allocate(self, count: int) -> int:
        self.side = max(math.isqrt(count), 3)
        self.x = self.out = self.memory.empty(self.side**2)
        self.grid = self.x.reshape(self.side, self.side)
        return self.side**2

    def call(self) -> None:
        self.torus.halo_exchange(self.grid)
        self.memory.finish()

    def expected(self, inputs: Sequence[Floats]) -> Floats:
        own, other = (inputs[rank].reshape(self.side, -1) for rank in (self.rank, 1 - self.rank))
        grid = own.copy()
        grid[[0, -1], 1:-1] = own[[-2, 1], 1:-1]
        grid[1:-1, [0, -1]] = other[1:-1, [-2, 1]]
        return grid.ravel()
