"""Collectives of ranks that share a GPU, and over NCCL: their results, and who takes part."""

import gc
import time

import numpy as np
import pytest
from support import nccl, simulator
from support.device_calls import CALLS, Caller, check_calls
from support.device_process import device_environment
from support.devices import (
    LARGE,
    SMALL,
    Hold,
    assert_holds,
    counted,
    get,
    on_device_ranks,
    put,
    side_stream,
    total,
    values,
)
from support.gpu_routes import (
    COLLECTIVES,
    PICKLED,
    ROUTES,
    WITHOUT_A_CLUE,
    on_gpus,
    stays_on_gpus,
    teams_for,
)
from support.jobs import TESTS
from support.ranks import PATIENCE, eventually

import ucomm

pytestmark = pytest.mark.gpu

ARENA = 64 << 20


@on_device_ranks(3, ROUTES, place=["cupy", "strided", "async", "offset"])
def test_every_collective_gives_the_hosts_result(comm, place):
    check_calls(comm, COLLECTIVES, place, 70, blocking=place != "strided")


@on_device_ranks(3, ROUTES)
def test_every_collective_on_plain_arrays_stays_on_the_gpus(comm):
    for name, team in teams_for(comm).items():
        caller = Caller(team, "cupy", 5)
        with counted(team) as growth:
            CALLS[name](caller)
        if name in PICKLED + WITHOUT_A_CLUE:
            assert not on_gpus(growth), name
        else:
            assert on_gpus(growth) and not growth["cuda.staged_bytes"], (name, growth)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("variables", "at_start"),
    [
        ({}, "=lo"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "lo"),
        ({"UCOMM_REACHABLE_AT": "127.0.0.1"}, "=lo"),
    ],
)
def test_nccl_starts_on_the_jobs_interface_unless_told_otherwise(launch, variables, at_start):
    code = f"""
        import os, sys
        sys.path.insert(0, {str(TESTS)!r})
        import numpy as np, ucomm
        from support import devices, nccl
        comm = ucomm.world()
        nccl.pose_as_host(comm.rank)
        devices.use_device(0)
        from ucomm.core.cuda.nccl import nccl as library

        def note(unique_id=library.unique_id):
            print(os.environ.get("NCCL_SOCKET_IFNAME"))
            return unique_id()

        library.unique_id, before = note, os.environ.get("NCCL_SOCKET_IFNAME")
        comm.allreduce(devices.put(np.ones(4), "cupy"))
        assert os.environ.get("NCCL_SOCKET_IFNAME") == before
    """
    environment = device_environment() | nccl.environment()
    environment.pop("NCCL_SOCKET_IFNAME", None)
    assert launch(2, code, env=environment | variables).succeed() == f"{at_start}\n"


@on_device_ranks(1, ["direct"])
def test_a_single_rank_stays_on_its_gpu(comm):
    check_calls(comm, COLLECTIVES, "cupy", 5)
    with stays_on_gpus(comm):
        comm.allreduce(put(values(SMALL), "cupy"))


@pytest.mark.lengthy
@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("hosts", ["aaa", "abb"])
def test_the_route_follows_from_where_the_gpus_are(device_job, path, hosts):
    def body(comm):
        x = put(values(SMALL, comm.rank), "cupy")
        assert_holds(comm.allreduce(x), total(comm, SMALL))
        return {key for key in comm.counters() if key.startswith("allreduce.")}

    routes = {"nccl": "nccl", "direct": "cuda_ipc" if hosts == "aaa" else "two_level"}
    assert device_job(3, path, hosts).run(body) == [{f"allreduce.{routes[path]}"}] * 3


def results_have_the_hosts_bits(comm):
    import ml_dtypes

    random = np.random.default_rng(comm.rank)
    floats = random.normal(size=2000) * 10.0 ** random.integers(-3, 4, 2000)
    floats[comm.rank], floats[5] = np.nan, [0.0, -0.0][comm.rank % 2]
    for dtype, ops, options in [
        (np.float16, ["sum", "mean"], {}),
        (ml_dtypes.bfloat16, ["sum", "mean"], {}),
        (np.float32, ["sum"], {"reproducible": True}),
        (np.float32, ["min", "max"], {}),
        (np.complex64, ["prod"], {"reproducible": True}),
        (np.int16, ["sum", "bxor"], {}),
        (np.int64, ["prod", "max"], {}),
        (np.bool_, ["lor"], {}),
    ]:
        host = (np.nan_to_num(floats) if np.dtype(dtype).kind in "bi" else floats).astype(dtype)
        for op in ops:
            for name in ("allreduce", "reduce_scatter", "scan"):
                call, x = getattr(comm, name), put(host, "torch")
                with stays_on_gpus(comm):
                    result = call(x, op, **options)
                assert get(result).tobytes() == call(host, op, **options).tobytes(), (dtype, op)


@pytest.mark.lengthy
@pytest.mark.parametrize("path", ROUTES)
def test_what_nccl_would_round_or_order_differently_has_the_hosts_bits(device_job, path):
    device_job(3, path).run(results_have_the_hosts_bits)


@on_device_ranks(2, ROUTES)
def test_a_function_as_op_gets_the_arrays_by_the_gpu_route(comm):
    with stays_on_gpus(comm):
        result = comm.allreduce(put(values(SMALL, comm.rank), "cupy"), lambda a, b: a + b)
    assert_holds(result, total(comm, SMALL))


@pytest.mark.slow
@on_device_ranks(2, ROUTES)
def test_data_beyond_the_staging_buffer_goes_through_it_in_rounds(comm):
    """Only rank 1 has to stage."""
    shape, place = (2, ARENA // 8 + 1001), ["cupy", "strided"][comm.rank]
    host, before = values(shape, comm.rank), comm.counters().get("cuda.scratch_bytes", 0)
    x = put(host, place)
    for name, options in [
        ("allreduce", {}),
        ("scan", {}),
        ("reduce_scatter", {"reproducible": True}),
        ("reduce_scatter", {}),
        ("alltoall", {}),
    ]:
        call = getattr(comm, name)
        expected = call(host, **options)
        out = put(np.zeros_like(expected), "async" if comm.rank else "cupy")
        with stays_on_gpus(comm):
            call(x, out=out, **options)
        assert_holds(out, expected)
    assert comm.counters().get("cuda.scratch_bytes", 0) - before <= 2 * ARENA


def mixed_calls(comm, on_host):
    """Ranks on the host go on at once where they can, and then make no call for a while."""
    place = "host" if comm.rank == on_host else "cupy"
    comm.allreduce(put(values(SMALL), "cupy"))
    for rows in (3, 20_000):
        check_calls(comm, COLLECTIVES, place, rows, libraries={"cupy", "numpy"})
        with stays_on_gpus(comm):
            comm.allreduce(put(values(SMALL), "cupy"))


@pytest.mark.lengthy
@pytest.mark.parametrize(("on_host", "hosts"), [(0, None), (2, None), (1, "abb")])
def test_one_rank_with_host_arrays_keeps_all_on_the_host_route(device_job, on_host, hosts):
    device_job(3, "nccl" if hosts else "direct", hosts).run(mixed_calls, on_host)


def leave_a_root_idle(comm, flag):
    comm.allreduce(put(values(SMALL), "cupy"))
    if comm.rank == 0:
        comm.bcast(values(8))
        eventually(flag.exists)
    else:
        time.sleep(0.05)
        assert_holds(comm.bcast(out=put(np.zeros(8, "f4"), "cupy")), values(8))
        flag.touch()


@pytest.mark.parametrize("hosts", [None, "abb"])
def test_nobody_waits_for_a_rank_that_has_finished_on_the_host(device_job, hosts, tmp_path):
    device_job(3, "nccl", hosts).run(leave_a_root_idle, tmp_path / "flag", limit=2 * PATIENCE)


@on_device_ranks(2, ROUTES)
def test_a_late_rank_on_the_host_is_no_mismatch(comm):
    """Ranks that wait long compare signatures, and one of these two has no algorithm yet."""
    comm.allreduce(put(values(SMALL), "cupy"))
    time.sleep(0.7 * comm.rank)
    x = put(values(SMALL, comm.rank), "host" if comm.rank else "cupy")
    assert_holds(comm.allreduce(x), total(comm, SMALL))


@on_device_ranks(2, ROUTES)
def test_a_forced_algorithm_is_used_for_device_arrays_too(comm):
    comm.set_algorithm("allreduce", "ring")
    assert_holds(comm.allreduce(put(values(LARGE, comm.rank), "cupy")), total(comm, LARGE))
    assert comm.counters()["allreduce.ring"] == 1


@on_device_ranks(3, ROUTES)
def test_a_timeout_names_the_rank_that_has_not_agreed_on_a_route(comm):
    x, aside = put(values(SMALL, comm.rank), "cupy"), comm.dup()
    comm.allreduce(x)
    if comm.rank == 2:
        aside.barrier()
        return assert_holds(comm.allreduce(x), total(comm, SMALL))
    with pytest.raises(ucomm.TimeoutError, match=r"waiting for rank.*2") as caught:
        comm.allreduce(x, timeout=0.05)
    aside.barrier()
    assert_holds(caught.value.request.wait(), total(comm, SMALL))


@on_device_ranks(2, ROUTES)
def test_calls_on_two_communicators_may_start_in_either_order(comm):
    teams, x = [comm, comm.dup()], put(values(SMALL, comm.rank), "cupy")
    for _ in range(3):
        requests = [team.iallreduce(x) for team in teams[:: 1 - 2 * comm.rank] for _ in range(3)]
        assert_holds(ucomm.wait_all(requests), [total(comm, SMALL)] * 6)


@on_device_ranks(2, ROUTES)
def test_a_nonblocking_call_does_not_wait_for_its_kernel_to_load(comm):
    """Loading waits for the whole device. No other test reduces with this kernel."""
    x = put(values(LARGE, comm.rank, np.uint16), "cupy")
    comm.allreduce(put(values(SMALL), "cupy"))
    with side_stream("cupy") as unrelated:
        pass
    with Hold(unrelated) as hold:
        time.sleep(0.05 * (comm.rank == 0))  # so that it could go on without another thread
        request = comm.iallreduce(x, "bor", out=x)
        assert not hold.is_over
    assert_holds(request.wait(), values(LARGE, 0, np.uint16) | values(LARGE, 1, np.uint16))


# Memory that a rank has freed


def free_bytes():
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.Device().mem_info[0]


@pytest.mark.lengthy
@on_device_ranks(2, ROUTES, on_stream=[False, True])
def test_freed_memory_is_free_again_within_a_second(comm, on_stream):
    import cupy

    comm.allreduce(put(values(SMALL), "cupy"))
    free_bytes()
    comm.barrier()
    free, nbytes = free_bytes(), 8 << 20
    comm.barrier()
    arrays = [cupy.zeros(nbytes, "u1") for _ in range(4)]
    for index in range(len(arrays)):
        stream = cupy.cuda.get_current_stream() if on_stream else None
        comm.bcast(arrays[index], out=arrays[index], stream=stream)
    arrays.clear()
    cupy.cuda.get_current_stream().synchronize()
    eventually(lambda: free_bytes() > free - nbytes, pause=0.05)  # with no call of ucomm's


@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_a_new_allocation_at_a_freed_address_is_mapped_anew(comm):
    for step in range(4):
        x = put(values(LARGE, comm.rank + step), "cupy")
        with stays_on_gpus(comm):
            comm.allreduce(x, out=x)
        assert_holds(x, values(LARGE, step) + values(LARGE, 1 + step))
        del x
        free_bytes()


@pytest.mark.slow
@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_idle_mappings_are_bounded(comm):
    """An eighth of the device's memory is 256 MiB here, and each rank has 8 x 100 MiB."""
    import cupy

    comm.allreduce(put(values(SMALL), "cupy"))
    arrays = [cupy.empty(100 << 20, "u1") for _ in range(8)] + [cupy.empty(300 << 20, "u1")]
    before = simulator.statistics().ipc_mappings
    for array in arrays:
        comm.bcast(array[:8], out=array[:8])
    for _ in range(200):  # sooner than they grow old
        comm.bcast(arrays[7][:8], out=arrays[7][:8])
        if comm.bcast(simulator.statistics().ipc_mappings - before <= 3):
            break
        time.sleep(0.001)
    else:
        raise AssertionError("the mappings are still open")
    del arrays, array
    free_bytes()


@pytest.mark.simulator
@on_device_ranks(2, ["nccl"])
def test_a_freed_communicator_destroys_nccls(comm):
    other = comm.dup()
    other.allreduce(put(values(SMALL), "cupy"))
    before = nccl.calls()
    other.free()
    eventually(lambda: "ncclCommDestroy" in nccl.calls() - before)


@pytest.mark.lengthy
@pytest.mark.two_gpus
@pytest.mark.parametrize("device", ["0", "rank"])
def test_ranks_that_share_a_gpu_by_accident_are_told(launch, device):
    code = f"""
        import ucomm
        from support.devices import *
        use_device({device})
        ucomm.world().allreduce(put(values(8), "cupy"))
    """
    environment = {"PYTHONPATH": str(TESTS)} | device_environment() | nccl.environment()
    job = launch(2, code, "--gpus", "0,1", env=environment).finish()
    told = "ranks 0 and 1 share one GPU, as their devices 0 and 1" in job.err
    assert job.returncode == 0 and told == (device == "rank"), job.err


@pytest.mark.lengthy
@pytest.mark.two_gpus
@pytest.mark.parametrize(
    ("code", "gpus", "told"),
    [
        ("use_device(rank); ucomm.world()", ["--gpus", "0,1"], "uses its device 1"),
        ("ucomm.world(); use_device(rank)", ["--gpus", "0,1"], "uses its device 1"),
        ("ucomm.world(); use_device(rank); end_abruptly()", ["--gpus", "0,1"], "uses its device 1"),
        ("ucomm.world(); use_device(0); use_device(1)", ["--gpus", "0,1"], None),
        ("ucomm.world(); use_device(rank)", [], None),
        ("ucomm.world(); rank and see_only(1); use_device(0)", [], "has changed CUDA_VISIBLE"),
        ("see_only(rank); ucomm.world(); use_device(0)", [], None),
    ],
)
def test_a_rank_on_another_gpu_than_it_meant_is_told_with_no_collective(launch, code, gpus, told):
    code = f"""
        import threading, ucomm
        from support.devices import *
        def see_only(gpu):
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpu)
        def end_abruptly():
            for thread in threading.enumerate():
                if thread.name == "ucomm-gpu-check":
                    thread.join()
            meet()
            os._exit(0)
        {code}
    """
    job = launch(2, code, *gpus, env={"PYTHONPATH": str(TESTS)} | device_environment()).finish()
    assert job.returncode == 0, job.err
    warnings = [line for line in job.err.splitlines() if line.startswith("ucomm:")]
    assert [line.startswith(f"ucomm: rank 1 {told}") for line in warnings] == [True] * bool(told)


@pytest.mark.simulator
@on_device_ranks(3, ["nccl"])
def test_nccl_launches_in_the_order_of_the_calls_on_all_communicators(comm):
    """The pair agrees on its call long before rank 2 makes the first."""
    pair, x = comm.split(comm.rank < 2), put(values(SMALL, 0, np.int16), "cupy")
    comm.allreduce(put(values(8), "cupy")), pair.allreduce(put(values(8), "cupy"))
    time.sleep(0.3 * (comm.rank == 2))
    first, second = comm.iallreduce(x, "bxor"), pair.iallreduce(x, "band")
    second.wait()
    assert comm.rank == 2 or comm.counters()["allreduce.nccl"] == 2
    assert_holds([first.wait(), second.wait()], [values(SMALL, 0, np.int16)] * 2)


@pytest.mark.lengthy
@on_device_ranks(2, ["nccl"])
def test_a_call_that_stays_pending_does_not_hold_up_other_communicators_for_ever(comm):
    other, x = comm.dup(), put(values(SMALL, comm.rank), "cupy")
    comm.allreduce(x), other.allreduce(x)
    pending = None if comm.rank else comm.iallreduce(x)
    for _ in range(20):
        other.allreduce(x, timeout=PATIENCE)
    assert_holds((pending or comm.iallreduce(x)).wait(), total(comm, SMALL))
