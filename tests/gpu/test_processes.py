"""Processes that start, lack something, or end, with device arrays about."""

import textwrap

import pytest
from support.device_process import device_environment
from support.devices import PATHS
from support.jobs import TESTS

pytestmark = pytest.mark.gpu

PRELUDE = """\
import os, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, ucomm
from support.devices import *
def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()
"""


def environment(path="direct", **added):
    return {"PYTHONPATH": str(TESTS)} | device_environment() | PATHS[path] | added


@pytest.fixture
def ranks(launch):
    def ranks(size, code, path="direct", before="", flags=()):
        code = textwrap.dedent(before) + PRELUDE + textwrap.dedent(code)
        return launch(size, code, *flags, env=environment(path))

    return ranks


@pytest.mark.lengthy
def test_the_first_allocation_may_come_before_joining_after_it_or_on_a_thread(ranks):
    code = """
        make = lambda: put(values(LARGE, rank), "torch" if rank else "cupy")
        early = make() if rank == 0 else None
        comm = ucomm.world()
        comm.barrier()
        x = early if rank == 0 else make() if rank == 1 else on_a_thread(make)
        def use():
            ring = {"dest": (rank + 1) % 3, "source": (rank - 1) % 3}
            assert_holds(comm.sendrecv(x, **ring), values(LARGE, ring["source"]))
            assert_holds(comm.allreduce(x), total(comm, LARGE))
        use()
        on_a_thread(use)
        counters = comm.counters()
        assert counters["cuda.direct_bytes"] > 0 and "cuda.staged_bytes" not in counters
    """
    ranks(3, code).succeed()


def test_a_receive_may_be_a_ranks_first_use_of_cuda(ranks):
    code = """
        comm = ucomm.world()
        if rank == 0:
            comm.send(put(values(LARGE), "torch"), 1)
        else:
            x = comm.recv()
            assert (library_of(x), device_of(x)) == ("torch", 0)
            assert_holds(x, values(LARGE))
    """
    ranks(2, code).succeed()


@pytest.mark.parametrize("devices", [(0, 0), pytest.param((0, 1), marks=pytest.mark.two_gpus)])
def test_two_threads_are_ranks_and_pass_an_array_by_key(python, unused_address, devices):
    code = f"""
        import cupy
        def be(rank, device):
            use_device(device)
            comm = ucomm.init(store=sys.argv[1], rank=rank, size=2)
            for count in (SMALL, LARGE):
                x = put(values(count, rank), "cupy")
                if rank == 0:
                    comm.send(x, 1, "weights")
                else:
                    weights = comm.recv(0, "weights")
                    assert device_of(weights) == device
                    assert_holds(weights, values(count, 0))
                assert_holds(comm.allreduce(x), total(comm, count))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(be, (0, 1), {devices}))
    """
    python(PRELUDE + textwrap.dedent(code), unused_address, env=environment()).succeed()


def test_a_first_contact_may_be_a_large_send_to_a_freed_communicator(ranks):
    code = """
        comm = ucomm.world()
        from ucomm.runtime.team_calls import subteam
        team = subteam(comm._team, [0, 1], 12345)  # unlike dup, this connects nobody
        if rank == 0:
            from ucomm.comm.communicator import comm_of
            request = comm_of(team).isend(put(values(LARGE), "cupy"), 1)
        del team
        meet()
        if rank == 0:
            comm.send(request.wait(30), 1)
        else:
            assert "endpoints.shm" not in comm.counters() and comm.recv() is None
    """
    ranks(2, code).succeed()


def test_a_job_on_the_host_makes_no_context(ranks):
    code = """
        comm = ucomm.world()
        for count in (SMALL, LARGE):
            assert_holds(comm.allreduce(values(count, rank)), total(comm, count))
            comm.sendrecv([values(count)], dest=1 - rank, source=1 - rank)
            comm.iallgather(values(count)).wait()
        assert not {"cuda.bindings", "cupy", "torch"} & set(sys.modules)
        assert ucomm.cuda.available()
        from cuda.bindings.driver import cuDevicePrimaryCtxGetState
        for device in range(driver("cuDeviceGetCount")):
            assert cuDevicePrimaryCtxGetState(device)[::2] == (0, 0)
    """
    ranks(2, code).succeed()


@pytest.mark.lengthy
@pytest.mark.parametrize("path", ["direct", "tcp-staged"])
def test_a_peer_without_a_gpu_takes_part_with_host_arrays(ranks, path):
    before = """
        if rank == 1:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            sys.modules.update(cuda=None, cupy=None)
    """
    code = """
        import pytest
        from support.device_calls import CALLS, REDUCTIONS, check_calls, writes
        comm = ucomm.world()
        assert ucomm.cuda.available() == (rank == 0)
        names = [name for name in CALLS if writes(name) or name in REDUCTIONS]
        names += ["allgather v", "gather v", "alltoall", "alltoall v"]
        for rows in (3, 20_000):
            check_calls(comm, names, "host" if rank else "cupy", rows, libraries={"numpy", "cupy"})
            if rank == 0:
                comm.send(put(values((rows, 4)), "cupy"), 1)
                continue
            with pytest.raises(ucomm.ConfigError, match="pip install") as caught:
                comm.recv()
            assert_holds(caught.value.payload, values((rows, 4)))
    """
    ranks(2, code, path, before).succeed()


@pytest.mark.parametrize(
    ("missing", "remedy"),
    [
        ("cuda", "cuda-bindings: pip install 'ucomm-ucx[cuda12]'"),
        ("cuda.bindings.nvrtc", "NVRTC: pip install 'ucomm-ucx[cuda12]'"),
        ("driver", "NVIDIA's driver for CUDA 12 or later; install one"),
        ("device", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_is_missing_is_named_and_the_host_is_unaffected(python, tmp_path, missing, remedy):
    code = f"""
        import sys, types
        sys.modules[{missing!r}] = None
        import numpy as np, ucomm
        comm = ucomm.world()
        interface = dict(version=3, shape=(4,), typestr="<f4", data=(1 << 40, False))
        try:
            comm.allreduce(types.SimpleNamespace(__cuda_array_interface__=interface))
        except ucomm.ConfigError as error:
            print(error)
        print(ucomm.cuda.available(), comm.allreduce(np.ones(2)))
    """
    (tmp_path / "libcuda.so.1").touch()  # which hides a real one, and cannot be loaded
    added = {"driver": {"LD_LIBRARY_PATH": str(tmp_path)}, "device": {"CUDA_VISIBLE_DEVICES": ""}}
    output = python(code, env=environment(**added.get(missing, {}))).succeed()
    assert remedy in output and output.endswith("False [1. 1.]\n")


@pytest.mark.lengthy
@pytest.mark.parametrize("path", ["direct", "staged"])
def test_work_that_is_pending_at_exit_is_finished(ranks, path):
    code = """
        comm = ucomm.world()
        xs = [put(values(count, rank), "cupy") for count in (SMALL, LARGE)]
        comm.allreduce(xs)
        if rank == 0:
            use_device(0), Hold(0, 0.2)
            for x in xs:
                comm.isend(x, 1), comm.iallreduce(x), comm.ibcast({"x": x})
        else:
            for x, count in zip(xs, (SMALL, LARGE)):
                assert_holds(comm.recv(), values(count))
                assert_holds(comm.allreduce(x), total(comm, count))
                assert_holds(comm.bcast(), {"x": values(count)})
    """
    ranks(2, code, path).succeed()


@pytest.mark.lengthy
def test_messages_that_nobody_receives_do_not_hold_up_the_exit(ranks):
    code = """
        comm = ucomm.world()
        comm.irecv(tag="never", out=put(values(LARGE), "cupy"))
        for count in (SMALL, LARGE):
            comm.isend(put(values(count), "cupy"), 1 - rank)
    """
    ranks(2, code).succeed()


@pytest.mark.lengthy
def test_a_rank_that_leaves_fails_the_calls_that_need_it(ranks):
    code = """
        import pytest
        comm = ucomm.world()
        x = put(values(LARGE), "cupy")
        comm.allreduce(x)
        for call in [lambda: comm.send(x, 1), lambda: comm.allreduce(x)] if rank == 0 else []:
            with pytest.raises(ucomm.RankFailedError, match="rank 1"):
                call()
    """
    ranks(2, code).succeed()


@pytest.mark.lengthy
@pytest.mark.simulator  # a real driver may wait for its streams as it shuts down
def test_a_rank_that_raises_does_not_wait_for_its_stream(ranks):
    code = """
        comm = ucomm.world()
        x = put(values(LARGE), "cupy")
        comm.allreduce(x)
        if rank == 1:
            use_device(0), Hold(0, 1000)
            comm.isend(x, 0)
            raise ValueError("on purpose")
        comm.recv()
    """
    job = ranks(2, code).finish()
    assert job.returncode == 1 and "on purpose" in job.err


@pytest.mark.lengthy
def test_a_rank_that_dies_before_its_data_is_ready_fails_its_peer(ranks):
    code = """
        import pytest
        comm = ucomm.world()
        xs = [put(values(count), "cupy") for count in (SMALL, LARGE)]
        comm.allreduce(xs)
        # Results then come from CuPy's pool. The driver may not allocate while a stream waits.
        [put(values(count), "cupy") for count in (SMALL, LARGE) * 2]
        if rank == 1:
            use_device(0), Hold(0)
            for x in xs:
                comm.isend(x, 0), comm.iallreduce(x)
            comm.irecv(0, "late", out=xs[1])
            comm.recv(0, "now")
            os.kill(os.getpid(), signal.SIGKILL)
        requests = [comm.irecv(1), comm.irecv(1), *map(comm.iallreduce, xs)]
        requests.append(comm.isend(xs[1], 1, "late"))
        comm.send(None, 1, "now")
        for request in requests:
            with pytest.raises(ucomm.RankFailedError, match="rank 1"):
                request.wait()
        print("all have failed")
    """
    job = ranks(2, code, flags=["--keep-going"]).finish()
    assert "all have failed" in job.out, job.err


@pytest.mark.parametrize("devices", [(0, 0), pytest.param((0, 1), marks=pytest.mark.two_gpus)])
def test_ranks_that_are_threads_copy_each_others_arrays(python, unused_address, devices):
    code = f"""
        import cupy
        def be(rank, device):
            use_device(device)
            comm = ucomm.init(store=sys.argv[1], rank=rank, size=2)
            ring = dict(dest=1 - rank, source=1 - rank)
            for places in [("cupy", "cupy"), ("cupy", "strided"), ("strided", "managed")]:
                with side_stream("cupy"):
                    for stream in (None, cupy.cuda.get_current_stream()):
                        x = put(values(LARGE, rank), places[rank])
                        comm.sendrecv(x, **ring, out=x, stream=stream)
                        assert_holds(x, values(LARGE, 1 - rank))
                if places[0] == "cupy":
                    assert "cuda.staged_bytes" not in comm.counters()
                    comm.barrier()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(be, (0, 1), {devices}))
    """
    python(PRELUDE + textwrap.dedent(code), unused_address, env=environment()).succeed()


@pytest.mark.lengthy
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("place", ["cupy", "managed"])
def test_a_death_frees_the_streams_that_wait_for_messages(ranks, victim, place):
    code = f"""
        import cupy, pytest
        comm, victim = ucomm.world(), {victim}
        ring = dict(dest=1 - rank, source=1 - rank)
        x, out = (put(values(LARGE), {place!r}) for _ in range(2))
        stream = cupy.cuda.Stream(non_blocking=True)
        use_device(0), driver("cuCtxSynchronize")
        comm.sendrecv(x, **ring, out=out, stream=stream)
        stream.synchronize()
        comm.barrier()
        if rank == victim:
            Hold(stream.ptr)
        comm.sendrecv(x, **ring, out=out, stream=stream)
        if rank == victim:
            comm.recv(tag="now")
            os.kill(os.getpid(), signal.SIGKILL)
        assert not stream.done
        comm.send(None, victim, "now")
        stream.synchronize()
        for call in (comm.synchronize, lambda: comm.isend(x, rank, stream=stream)):
            with pytest.raises(ucomm.RankFailedError, match=f"rank {{victim}}"):
                call()
        print("the stream is free")
    """
    job = ranks(2, code, flags=["--keep-going"]).finish()
    assert "the stream is free" in job.out, job.err


@pytest.mark.lengthy
@pytest.mark.simulator
@pytest.mark.parametrize("victim", [0, 1])
def test_a_fault_during_a_message_is_blamed_on_the_rank_that_had_it(ranks, victim):
    code = f"""
        import cupy, pytest
        from support import simulator
        comm, victim = ucomm.world(), {victim}
        x, stream = put(values(LARGE), "cupy"), cupy.cuda.Stream(non_blocking=True)
        use_device(0), driver("cuCtxSynchronize")
        for held in (False, True):  # the first time maps and loads, which may wait
            comm.synchronize()
            if held and rank == victim:
                Hold(stream.ptr)
            comm.send(x, 0, stream=stream) if rank else comm.recv(out=x, stream=stream)
        comm.barrier()
        if rank == victim:
            simulator.ruin_context()
        cause = "ILLEGAL_ADDRESS" if rank == victim else f"has failed on rank {{victim}}"
        with pytest.raises(ucomm.TransportError, match=cause):
            comm.synchronize()
        comm.barrier()
        print("blamed")
    """
    job = ranks(2, code).finish()
    assert job.out.count("blamed") == 2, job.err


@pytest.mark.lengthy
@pytest.mark.parametrize("leaving", ["pass", "comm.free()", "comm._team.job.leave()"])
def test_messages_on_a_stream_are_delivered_when_their_sender_ends(ranks, leaving):
    code = f"""
        import cupy
        comm = ucomm.world().dup()
        xs = [put(values(count, rank), "cupy") for count in (SMALL, LARGE)]
        stream = cupy.cuda.Stream(non_blocking=True)
        use_device(0), driver("cuCtxSynchronize")
        if rank == 1:
            comm.send(xs[1], 0)  # the first message loads kernels, which waits for the device
            Hold(stream.ptr, 0.3)
            for x in xs:
                comm.send(x, 0, stream=stream)
        else:
            comm.recv()
            for x in xs:
                assert_holds(comm.recv(), values(x.size, 1))
        {leaving}
    """
    ranks(2, code).succeed()


@pytest.mark.lengthy
@pytest.mark.simulator
def test_ucx_prints_nothing_when_the_driver_has_shut_down_before_it(ranks):
    code = """
        from support import simulator
        comm = ucomm.world()
        use_device(rank)
        comm.sendrecv(put(values(LARGE), "cupy"), dest=1 - rank, source=1 - rank)
        for nth in range(1, 300):  # UCX asks this for each of its events
            simulator.fail("cuDevicePrimaryCtxGetState", 4, nth)
    """
    job = ranks(2, code).finish()
    assert (job.returncode, job.out, job.err) == (0, "", "")
