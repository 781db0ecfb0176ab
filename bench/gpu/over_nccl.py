"""The host's time to enqueue an allreduce on NCCL, through ucomm and directly.

On one GPU the ranks pose as two hosts. NCCL then moves the data slowly, which is not timed.
"""

import ctypes
import functools
from pathlib import Path
from timeit import timeit

from bench.gpu.libraries import Absent
from bench.gpu.loops import OnStream

FLOAT32, SUM = 7, 0


class UcommOverNccl(OnStream):
    own_bytes = 4096
    own_calls = 32  # so few that no queue fills up

    def join(self, folder: Path) -> None:
        super().join(folder)
        from ucomm.core.cuda.nccl import nccl

        if not nccl.load():
            raise Absent("there is no NCCL")
        self.version = f"NCCL {nccl.version()}"

    def call(self) -> None:
        self.comm.allreduce(self.x, out=self.out, stream=self.stream)

    def seconds(self, calls: int) -> float:
        taken = timeit(self.call, number=calls)
        self.memory.finish()
        return taken

    def is_right(self, count: int, seed: int) -> bool:
        before = self.comm.counters().get("allreduce.nccl", 0)
        is_right = super().is_right(count, seed)
        return is_right and self.comm.counters().get("allreduce.nccl", 0) > before


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class BareNccl(UcommOverNccl):
    """A blocking communicator, called through ctypes, whose own time is taken off."""

    def join(self, folder: Path) -> None:
        super().join(folder)
        from ucomm.core.cuda.nccl import nccl

        self.memory.use_device_for(self.rank)
        self.nccl = ctypes.CDLL("libnccl.so.2")  # the copy that ucomm has loaded
        name = UniqueId.from_buffer_copy(self.comm.bcast(nccl.unique_id() if self.rank == 0 else 0))
        self.handle = ctypes.c_void_p()
        create = self.nccl.ncclCommInitRankConfig
        if status := create(ctypes.byref(self.handle), self.size, name, self.rank, None):
            raise RuntimeError(f"ncclCommInitRankConfig failed with status {status}")

    def allocate(self, count: int) -> int:
        super().allocate(count)
        source, target, stream = map(
            ctypes.c_void_p, (self.x.data.ptr, self.out.data.ptr, self.stream.ptr)
        )
        rest = target, ctypes.c_size_t(count), FLOAT32, SUM, self.handle, stream
        self.call = functools.partial(self.nccl.ncclAllReduce, source, *rest)
        self.call_nothing = functools.partial(self.nccl.ncclGetErrorString, 0, *rest)
        return count

    def seconds(self, calls: int) -> float:
        return super().seconds(calls) - timeit(self.call_nothing, number=calls)

    def is_right(self, count: int, seed: int) -> bool:
        return OnStream.is_right(self, count, seed)

    def leave(self) -> None:
        self.nccl.ncclCommAbort(self.handle)  # nothing is under way, and this waits for nobody
        super().leave()
