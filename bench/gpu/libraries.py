"""Each contender's allreduce. A call returns only once the device holds its result."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from timeit import timeit

import numpy as np

from bench.gpu.memory import Cuda, Floats, Host


class Absent(Exception):
    """Why a contender cannot run on this machine."""


@functools.lru_cache(maxsize=16)
def _values(count: int, rank: int, seed: int) -> Floats:
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, rank]).integers(1, 1000, count, np.int16).astype(np.float32)


class Library:
    """One rank's connection to the job, and its buffers for one size at a time."""

    rank: int
    size: int
    version: str
    own_bytes = 0
    """The row's one size, if it does not take the table's."""
    own_calls = 0
    """The calls in a sample, if their duration is not to decide."""

    def __init__(self, memory: Host, folder: Path) -> None:
        self.memory = memory
        self.join(folder)
        memory.use_device_for(self.rank)

    def join(self, folder: Path) -> None:
        """Set the three attributes, or raise Absent. All ranks share ``folder``."""
        raise NotImplementedError

    def maximum(self, value: float) -> float:
        """The greatest of the ranks' values. It also serves as a barrier."""
        raise NotImplementedError

    def call(self) -> None:
        """What is timed."""
        raise NotImplementedError

    def seconds(self, calls: int) -> float:
        """The time for that many calls, until the device has finished them."""
        return timeit(self.call, number=calls) + timeit(self.memory.finish, number=1)

    def allocate(self, count: int) -> int:
        """Make buffers for about that many items, and return the exact number."""
        self.x, self.out = self.memory.empty(count), self.memory.empty(count)
        return count

    def is_right(self, count: int, seed: int) -> bool:
        """Make one call with new values, and compare every item."""
        inputs = [_values(count, rank, seed) for rank in range(self.size)]
        self.write_input(inputs[self.rank])
        self.call()
        return np.array_equal(self.read_result(), self.expected(inputs))

    def expected(self, inputs: Sequence[Floats]) -> Floats:
        """This rank's result, given every rank's input."""
        return np.sum(inputs, axis=0)

    def write_input(self, values: Floats) -> None:
        self.memory.upload(self.x, values)
        self.memory.finish()

    def read_result(self) -> Floats:
        return self.memory.read(self.out)

    def leave(self) -> None:
        """End the connection, if the library wants that."""


class Ucomm(Library):
    def join(self, folder: Path) -> None:
        import ucomm

        self.comm = ucomm.world()
        self.rank, self.size, self.version = self.comm.rank, self.comm.size, ucomm.__version__

    def maximum(self, value: float) -> float:
        return self.comm.allreduce(value, op="max")

    def call(self) -> None:
        self.comm.allreduce(self.x, out=self.out)
        self.memory.finish()


class Copy(Library):
    """The yardstick: one process copies the array within its device."""

    def join(self, folder: Path) -> None:
        self.rank, self.size, self.version = 0, 1, ""

    def maximum(self, value: float) -> float:
        return value

    def call(self) -> None:
        self.memory.copy(self.out, self.x)
        self.memory.finish()


class Mpi(Library):
    def join(self, folder: Path) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
            raise Absent(f"mpi4py does not load: {str(error).splitlines()[0]}") from None
        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size
        vendor, numbers = MPI.get_vendor()
        self.version = f"{vendor} {'.'.join(map(str, numbers))}"

    def maximum(self, value: float) -> float:
        return self.comm.allreduce(value, op=self.mpi.MAX)


class StagedMpi(Mpi):
    """Through a pinned buffer that is allocated beforehand, and reduced in place."""

    def allocate(self, count: int) -> int:
        self.staging = self.memory.empty_for_staging(count)
        return super().allocate(count)

    def call(self) -> None:
        self.memory.download(self.x, self.staging)
        self.comm.Allreduce(self.mpi.IN_PLACE, self.staging)
        self.memory.upload(self.out, self.staging)
        self.memory.finish()


class AwareMpi(Mpi):
    def join(self, folder: Path) -> None:
        super().join(folder)
        # Looking through the extension module finds the symbols of the MPI library that it links.
        query = getattr(ctypes.CDLL(self.mpi.__file__), "MPIX_Query_cuda_support", None)
        if self.memory.on_device and not (query and query() == 1):
            raise Absent(f"this {self.version} is not CUDA-aware")

    def call(self) -> None:
        self.comm.Allreduce(self.x, self.out)
        self.memory.finish()


class Gloo(Library):
    """Through PyTorch, whose allreduce is always in place."""

    backend = "gloo"

    def join(self, folder: Path) -> None:
        if self.memory.is_simulated:
            raise Absent("it needs the real PyTorch")
        try:
            import torch
            import torch.distributed as group
        except ImportError as error:
            raise Absent(f"PyTorch's distributed package does not load: {error}") from None
        if not (group.is_available() and group.is_backend_available(self.backend)):
            raise Absent(f"this PyTorch was built without {self.backend}")
        if self.memory.on_device and not torch.cuda.is_available():
            raise Absent("this PyTorch cannot use CUDA")
        self.torch, self.group, self.version = torch, group, f"PyTorch {torch.__version__}"
        self.rank, self.size = int(os.environ["UCOMM_RANK"]), int(os.environ["UCOMM_SIZE"])
        self.device = torch.device("cpu")
        if self.memory.on_device:
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        meeting = (folder / f"meeting-{self.backend}").as_uri()
        group.init_process_group(self.backend, meeting, world_size=self.size, rank=self.rank)

    def maximum(self, value: float) -> float:
        tensor = self.torch.tensor([value], dtype=self.torch.float64, device=self.device)
        self.group.all_reduce(tensor, op=self.group.ReduceOp.MAX)
        return tensor.item()

    def allocate(self, count: int) -> int:
        self.x = self.torch.empty(count, dtype=self.torch.float32, device=self.device)
        return count

    def write_input(self, values: Floats) -> None:
        self.x.copy_(self.torch.from_numpy(values))

    def read_result(self) -> Floats:
        return self.x.cpu().numpy()

    def call(self) -> None:
        self.group.all_reduce(self.x)
        if self.memory.on_device:
            self.torch.cuda.current_stream().synchronize()

    def leave(self) -> None:
        self.group.destroy_process_group()


class Nccl(Gloo):
    backend = "nccl"

    def join(self, folder: Path) -> None:
        if not isinstance(self.memory, Cuda) or self.memory.device_count < 2:
            raise Absent("it needs a GPU for each of the 2 ranks")
        super().join(folder)
