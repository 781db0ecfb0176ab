"""What JAX's calls do with device buffers, which have only ``__cuda_array_interface__``."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support.device_process import device_environment
from support.devices import Interface, assert_holds, put, use_device

import ucomm

pytestmark = pytest.mark.gpu


class Buffer(Interface):
    """Like the buffers that XLA hands to a callback."""

    shape = property(lambda self: self.array.shape)


def fill_buffers(comm):
    import cupy

    from ucomm.core.arrays.streams import Handle

    use_device(0)
    # By its path, since its package needs the real JAX.
    call = runpy.run_path(Path(ucomm.__file__).parent / "integrations/jax/calls.py")["Call"]
    rank, other = comm.rank, 1 - comm.rank
    xs = np.arange(12, dtype="float32").reshape(2, 2, 3)
    results = {
        "allreduce": xs.sum(0),
        "reduce": xs.sum(0) * (rank == 0),
        "bcast": xs[0],
        "allgather": xs,
        "reduce_scatter": xs.sum(0)[rank : rank + 1],
        "alltoall": xs[:, rank],
        "sendrecv": xs[other],
    }
    stream = cupy.cuda.Stream(non_blocking=True)
    for name, result in results.items():
        for paths in ("",), ("[0]", "[1]"):
            with stream:
                inputs = [put(xs[rank], "cupy") for _ in paths]
                outputs = [put(np.zeros_like(result), "cupy") for _ in paths]
                if name in ("allreduce", "bcast"):
                    outputs[0] = inputs[0]
                buffers = [[*map(Buffer, arrays)] for arrays in (inputs, outputs)]
                call(name, comm, paths, "", dest=other, source=other).run(
                    *buffers, Handle(stream.ptr)
                )
                assert_holds(outputs, [result] * len(paths))


@pytest.mark.lengthy
def test_each_call_fills_its_buffers_on_the_stream(job):
    job(2, environment=device_environment()).run(fill_buffers)
