"""Receives by threads whose current stream is the per-thread default one."""

import contextlib
import time

import numpy as np
import pytest
from support.device_process import device_environment
from support.devices import (
    LARGE,
    Hold,
    assert_holds,
    get,
    put,
    queue_copy,
    use_device,
    values,
)

pytestmark = pytest.mark.gpu

PER_THREAD = 2


def per_thread_stream(library):
    if library == "cupy":
        return contextlib.nullcontext()
    import torch

    return torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD))


@pytest.mark.lengthy
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_receive_does_not_overwrite_a_freed_array_that_is_still_being_read(job, library):
    def receive_in_the_background(comm):
        """The progress thread allocates, as this one sleeps while the message arrives."""
        request = comm.irecv(1)
        comm.barrier()
        time.sleep(0.3)
        return request

    def body(comm):
        use_device(0)
        if comm.rank:
            for step in range(2):
                message = put(values(LARGE, step), library)
                get(message)
                comm.barrier()
                time.sleep(0.05)
                comm.send(message, 0)
            return
        with per_thread_stream(library):
            seen = put(np.zeros(LARGE, "f4"), library)
            first = receive_in_the_background(comm).wait()
            with Hold(PER_THREAD):
                queue_copy(seen, first, PER_THREAD)
                del first
                second = receive_in_the_background(comm)
            assert_holds(second.wait(), values(LARGE, 1))
            assert_holds(seen, values(LARGE, 0))

    environment = device_environment() | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    job(2, environment=environment).run(body)
