"""After a death or a fault no stream stays stuck, and the error names the rank that had it."""

import contextlib
import itertools
import textwrap
import time

import numpy as np
import pytest
from support import nccl, simulator
from support.device_process import device_environment
from support.devices import SMALL, assert_holds, on_device_ranks, put, total, values
from support.gpu_routes import ROUTES
from support.jobs import TESTS
from support.ranks import PATIENCE

import ucomm

pytestmark = pytest.mark.gpu

PRELUDE = """
import cupy, pytest, ucomm
from support import nccl, simulator
from support.devices import *
if os.environ["ROUTE"] == "nccl":
    nccl.pose_as_host(rank)
use_device(0)
comm = ucomm.world()
aside, stream = comm.dup(), cupy.cuda.Stream(non_blocking=True)
x, y = put(values(SMALL, rank), "cupy"), put(values(SMALL), "cupy")
comm.allreduce(x, out=y), aside.barrier()
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=ROUTES)
def ranks(launch, request):
    environment = {"PYTHONPATH": str(TESTS), "ROUTE": request.param} | device_environment()
    return lambda size, code, *flags: launch(
        size, PRELUDE + textwrap.dedent(code), *flags, env=environment | nccl.environment()
    )


def survivors(job):
    job.finish()
    assert job.returncode == 0 and job.err.count("was killed") == 1, job.out + job.err
    return sorted(job.out.split())


@pytest.mark.lengthy
@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_frees_the_streams_that_wait_for_the_rank(ranks, victim):
    code = f"""
        if rank == {victim}:
            Hold(stream.ptr)
        for _ in range(3):
            comm.allreduce(x, out=y, stream=stream)
        request = comm.iallreduce(x, out=y, stream=stream)
        request.wait(stream=stream)
        aside.barrier()
        if rank == {victim}:
            time.sleep(0.1)
            die()
        stream.synchronize()  # with no call of ucomm's
        for call in (request.wait, comm.synchronize, lambda: comm.allreduce(x)):
            with pytest.raises(ucomm.RankFailedError) as caught:
                call()
            assert caught.value.ranks == ({victim},)
        rest = comm.shrink()
        assert_holds(rest.allreduce(put(values(8), "cupy")), 2 * values(8))
        print(rank)
    """
    assert survivors(ranks(3, code, "--keep-going")) == sorted({"0", "1", "2"} - {str(victim)})


@pytest.mark.lengthy
@pytest.mark.parametrize("victim", [0, 1])
def test_a_graph_that_is_replayed_after_a_death_ends(ranks, victim):
    code = f"""
        with stream:
            stream.begin_capture()
            comm.allreduce(x, out=y)
            graph = stream.end_capture()
        graph.launch(stream), stream.synchronize(), comm.synchronize(), aside.barrier()
        if rank == {victim}:
            time.sleep(0.1)
            die()
        for _ in range(3):
            graph.launch(stream)
        stream.synchronize()
        with pytest.raises(ucomm.RankFailedError, match="rank {victim}"):
            comm.synchronize()
        print(rank)
    """
    assert survivors(ranks(2, code, "--keep-going")) == [str(1 - victim)]


@pytest.mark.lengthy
def test_a_rank_finishes_its_stream_work_before_it_leaves(ranks):
    code = """
        if rank == 0:
            Hold(stream.ptr, 0.3)
        comm.allreduce(x, out=x, stream=stream)
        if rank:
            comm.synchronize()
            assert_holds(x, total(comm, SMALL))
    """
    ranks(2, code).succeed()


def test_a_graph_may_outlive_a_rank_that_has_left(ranks):
    code = """
        with stream:
            stream.begin_capture()
            comm.allreduce(x, out=y)
            graph = stream.end_capture()
        graph.launch(stream), stream.synchronize()
        if rank == 1:
            with pytest.raises(ucomm.RankFailedError, match="left"):
                aside.recv(0)
            time.sleep(0.1)
            comm.synchronize()
    """
    ranks(2, code).succeed()


def test_a_graph_that_is_replayed_after_a_rank_has_left_ends(ranks):
    code = """
        with stream:
            stream.begin_capture()
            comm.allreduce(x, out=y)
            graph = stream.end_capture()
        if rank == 1:
            graph.launch(stream), stream.synchronize()
            with pytest.raises(ucomm.RankFailedError, match="rank 0"):
                comm.synchronize()
    """
    ranks(2, code).succeed()


@on_device_ranks(2, ROUTES)
def test_a_rank_that_gives_up_after_voting_leaves_no_stream_stuck(comm):
    aside, x = comm.dup(), put(values(SMALL), "cupy")
    comm.allreduce(x), aside.barrier()
    if comm.rank:
        with pytest.raises(ucomm.TimeoutError):
            comm.allreduce(x, out=x, timeout=0.02)
        aside.send(None, 0)
        time.sleep(0.005)
        with contextlib.suppress(ucomm.ClosedError):
            comm.barrier()
    else:
        aside.recv(1)
        with contextlib.suppress(ucomm.ClosedError):
            assert_holds(comm.allreduce(x, out=x, timeout=PATIENCE), 2 * values(SMALL))
    with pytest.raises(ucomm.ClosedError):
        comm.barrier(timeout=PATIENCE)


@pytest.mark.lengthy
@pytest.mark.simulator
@pytest.mark.parametrize("victim", [0, 1])
def test_a_fault_on_one_gpu_names_its_rank(ranks, victim):
    code = f"""
        if rank == {victim}:
            hold = Hold(stream.ptr)
        comm.allreduce(x, out=y, stream=stream)
        aside.barrier()
        if rank == {victim}:
            simulator.ruin_context()
        cause = "ILLEGAL_ADDRESS" if rank == {victim} else "failed on rank {victim}"
        with pytest.raises(ucomm.TransportError, match=cause):
            comm.synchronize(timeout=20)
        if rank != {victim}:
            stream.synchronize()
        aside.barrier()
        os._exit(0)  # the library's arrays could not be freed
    """
    job = ranks(3, code, "--keep-going").finish()
    assert job.returncode == 0 and "Traceback" not in job.err, job.err


@pytest.mark.simulator
@on_device_ranks(2, ROUTES)
def test_nothing_is_launched_for_calls_that_do_not_match(comm):
    x = put(values(SMALL + comm.rank), "cupy")
    comm.allreduce(x[:SMALL])
    before = simulator.calls()
    with pytest.raises(ucomm.MismatchError, match=r"(?s)shape \(1000,\).*shape \(1001,\)"):
        comm.allreduce(x, out=x)
    made = simulator.calls() - before
    assert not {"cuLaunchKernel", "cuStreamWaitValue64", "cuMemcpyAsync"} & made.keys(), made
    assert_holds(x, values(SMALL + comm.rank))


@pytest.mark.lengthy
@pytest.mark.simulator
@on_device_ranks(3, ["direct"], victim=[0, 1], place=["cupy", "async"])
def test_a_failing_driver_call_is_named_on_every_rank_or_does_no_harm(comm, victim, place):
    x, out = put(values(SMALL, comm.rank), place), put(values(SMALL), place)
    comm.allreduce(x, out=out)
    errors = 0
    for failing in ["cuStreamWriteValue32", "cuStreamWaitValue64", "cuLaunchKernel"]:
        for nth in itertools.count(1):
            team = comm.dup()
            team.allreduce(x, out=out)
            out.set(np.zeros(SMALL, "f4"))
            if comm.rank == victim:
                simulator.fail(failing, 999, nth)
            try:
                assert_holds(team.iallreduce(x, out=out).wait(PATIENCE), total(comm, SMALL))
            except ucomm.TransportError as error:
                errors += 1
                assert (failing if comm.rank == victim else f"on rank {victim}") in str(error)
            if not comm.bcast(simulator.cancel_failures() == 0, victim):
                break
    assert comm.allreduce(errors) > 0


@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_memory_that_cannot_be_mapped_goes_by_the_other_route(comm):
    import cupy

    comm.allreduce(put(values(SMALL), "cupy"))
    x = cupy.empty(5 << 20, "f4")[:SMALL]  # in an allocation of its own
    x.set(values(SMALL, comm.rank))
    if comm.rank == 0:
        simulator.fail("cuIpcOpenMemHandle", 999, 1)
        simulator.fail("cuIpcOpenMemHandle", 999, 2)
    assert_holds(comm.allreduce(x, out=x), total(comm, SMALL))
    assert simulator.cancel_failures() == 0 and comm.counters()["allreduce.shm_direct"] == 1


@pytest.mark.lengthy
@pytest.mark.simulator
@on_device_ranks(2, ["nccl"])
def test_a_failure_of_nccls_names_its_rank(comm):
    x = put(values(SMALL), "cupy")
    comm.allreduce(x)
    if comm.rank:
        nccl.fail("ncclAllReduce")
    with pytest.raises(ucomm.TransportError, match="allreduce failed" if comm.rank else "rank 1"):
        comm.allreduce(x, timeout=PATIENCE)


@pytest.mark.lengthy
@pytest.mark.parametrize("devices", [(0, 0, 0), pytest.param((0, 1), marks=pytest.mark.two_gpus)])
def test_ranks_may_be_threads_of_one_process(python, unused_address, devices):
    code = f"""
        import sys
        from concurrent.futures import ThreadPoolExecutor
        import ucomm
        from support.device_calls import check_calls
        from support.devices import *
        from support.gpu_routes import COLLECTIVES
        def be(rank, device):
            use_device(device)
            comm = ucomm.init(store=sys.argv[1], rank=rank, size={len(devices)})
            for place in ("cupy", "async"):
                check_calls(comm, COLLECTIVES, place, 5)
            return "allreduce.{"nccl" if devices[1] else "cuda_ipc"}" in comm.counters()
        with ThreadPoolExecutor() as pool:
            assert all(pool.map(be, range(3), {devices}))
    """
    environment = {"PYTHONPATH": str(TESTS)} | device_environment() | nccl.environment()
    python(code, unused_address, env=environment).succeed()
