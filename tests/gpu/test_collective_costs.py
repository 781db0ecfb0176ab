"""What a warm collective asks of the driver. Without a GPU, these counts stand for its time.

A bare allreduce on a shared GPU needs, on the leader, a launch, a synchronisation and three
operations on flags for each other rank; on a follower, those three and a synchronisation.
"""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from support import nccl, simulator
from support.devices import LARGE, on_device_ranks, put, values
from support.ranks import front

from ucomm.core.arrays import device_arrays

pytestmark = [pytest.mark.gpu, pytest.mark.simulator, pytest.mark.usefixtures("unshared_jobs")]

# These are answered within the process, and enqueue nothing.
QUESTIONS = {
    "cuCtxGetDevice",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuPointerGetAttributes",
    "cuStreamIsCapturing",
    "cuThreadExchangeStreamCaptureMode",
}
LAUNCH, WAIT, WRITE = "cuLaunchKernel", "cuStreamWaitValue64", "cuStreamWriteValue32"
EVENT = Counter(["cuEventCreate", "cuEventRecord", "cuEventDestroy"])


def warm_cost(comm, call):
    """The driver's calls for one more call, and how many of them are questions.

    Another thread tidies up now and then, which adds to a call or moves some of it to the next.
    So the third cheapest of seven calls counts.
    """
    costs = []
    for _ in range(8):
        comm.barrier()
        before = simulator.calls()
        call()
        comm.synchronize()
        costs.append(simulator.calls() - before)
    cost = sorted(costs[1:], key=Counter.total)[2]
    return Counter({name: count for name, count in cost.items() if name not in QUESTIONS}), sum(
        cost[name] for name in QUESTIONS
    )


def handoff(comm, launches=1):
    if comm.rank:
        return Counter([WRITE])
    return Counter({WAIT: comm.size - 1, LAUNCH: launches, WRITE: comm.size})


@pytest.mark.lengthy
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("count", [1024, LARGE])
def test_an_allreduce_is_one_launch_on_one_rank(device_job, size, count):
    def body(comm):
        import cupy

        x, y = put(values(count), "cupy"), put(values(count), "cupy")
        work, questions = warm_cost(comm, lambda: comm.allreduce(x, out=y))
        assert work == handoff(comm) and questions <= 20, (work, questions)
        stream = cupy.cuda.Stream(non_blocking=True)
        work, _ = warm_cost(comm, lambda: comm.allreduce(x, out=y, stream=stream))
        assert work == handoff(comm) + Counter({WAIT: comm.rank > 0}), work
        work, _ = warm_cost(comm, lambda: comm.iallreduce(x, out=y).wait())
        ordering = EVENT + EVENT + Counter({"cuStreamWaitEvent": 1, WAIT: comm.rank > 0})
        assert work == handoff(comm) + ordering, work

    device_job(size).run(body)


@on_device_ranks(3, ["direct"])
def test_calls_that_move_data_are_one_launch_too(comm):
    """A halo has one for its rows and one for its columns."""
    grid = comm.cart((3, 1), True)
    x, y, tile = (put(values((6, 8)), "cupy") for _ in range(3))
    for name, call, launches in [
        ("alltoall", lambda: comm.alltoall(x, out=y), 1),
        ("allgather", lambda: comm.allgather(x[:2], out=y), 1),
        ("bcast", lambda: comm.bcast(x, 1, out=x), 1),
        ("reduce_scatter", lambda: comm.reduce_scatter(x, out=y[:2]), 1),
        ("alltoallw", lambda: comm.alltoallw([*x.T[:3]], [*y.T[:3]]), 1),
        ("halo", lambda: grid.halo_exchange(tile), 2),
    ]:
        work, _ = warm_cost(comm, call)
        assert work == handoff(comm, launches), (name, work)


@on_device_ranks(2, ["direct"])
def test_two_hundred_gradients_take_three_launches_and_no_copy(comm):
    gradients = {f"layer{index}": put(values(100 + index), "cupy") for index in range(200)}
    work, questions = warm_cost(comm, lambda: comm.allreduce(gradients, "mean", out=gradients))
    assert work == handoff(comm, 3) and questions <= 200 + 20, (work, questions)


@on_device_ranks(2, ["direct"])
def test_memory_that_cannot_be_exported_costs_a_follower_two_copies(comm):
    x = put(values(LARGE), "async")
    work, _ = warm_cost(comm, lambda: comm.allreduce(x, out=x))
    staging = EVENT + Counter({"cuMemcpyAsync": 2, WAIT: 1, WRITE: 1, "cuStreamSynchronize": 1})
    assert work == handoff(comm) + (staging if comm.rank else Counter()), work


@on_device_ranks(2, ["nccl"])
def test_over_nccl_a_call_is_one_of_nccls(comm):
    x, y = put(values((4, 64)), "cupy"), put(values((4, 64)), "cupy")
    comm.allreduce(x, out=y)
    for call, expected in [
        (lambda: comm.allreduce(x, out=y), {"ncclAllReduce": 1}),
        (lambda: comm.allreduce([x, y], "mean", out=[x, y]), {"ncclAllReduce": 1}),
        (lambda: comm.reduce(x, out=y), {"ncclReduce": 1}),
        (lambda: comm.reduce_scatter(x, out=y[:2]), {"ncclReduceScatter": 1}),
        (lambda: comm.allgather(x[:2], out=y), {"ncclAllGather": 1}),
        (lambda: comm.bcast(x, out=x), {"ncclBroadcast": 1}),
        (lambda: comm.alltoall(x, out=y), {"ncclSend": 1, "ncclRecv": 1}),
    ]:
        before = nccl.calls()
        call()
        made = nccl.calls() - before
        del made["ncclCommGetAsyncError"]
        assert made == expected | {"ncclGroupStart": 1, "ncclGroupEnd": 1}, made


@on_device_ranks(paths=["direct"])
def test_only_a_call_that_may_return_a_device_array_looks_up_streams(comm):
    put(values(1), "cupy")  # which makes a context current
    x, y, both = np.ones(2), np.ones(2), np.ones(4)
    mpi_comm = front(comm)[1]
    comm.barrier()
    with mock.patch.object(device_arrays, "current_streams", return_value={}) as look_up:
        comm.bcast(x, out=x)
        comm.scatter(both, out=y)
        comm.allgather(x, out=both)
        comm.allgatherv(x, out=both)
        comm.alltoall(x, out=y)
        mpi_comm.Alltoall(x, y)
        assert look_up.call_count == 0
        comm.allgather(x)
        assert look_up.call_count == 1
