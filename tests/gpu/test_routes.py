"""Which way the data goes, and what that takes."""

import contextlib
import gc

import numpy as np
import pytest
from support import simulator
from support.device_calls import CALLS, NEIGHBORS, Caller, check_calls
from support.devices import (
    CHUNK,
    LARGE,
    THROUGH_HOST,
    Hold,
    assert_holds,
    counted,
    driver,
    on_device_ranks,
    put,
    total,
    use_device,
    values,
)
from support.ranks import passed_on

import ucomm

pytestmark = pytest.mark.gpu

ROWS = THROUGH_HOST // 16 + 3
DESCRIPTIONS = 4096  # bytes: of pickles, and of the small arrays beside the large ones
DETECTING_AND_MAPPING = {
    "cuCtxSetFlags",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle",
    "cuMemAlloc",
    "cuMemGetAddressRange",
    "cuMemGetHandleForAddressRange",
    "cuMemRetainAllocationHandle",
    "cuPointerSetAttribute",
}


@contextlib.contextmanager
def own_device(comm):
    """Messages between different GPUs go in chunks."""
    use_device(comm.rank)
    try:
        yield
    finally:
        use_device(0)


def reduce_by_messages(comm):
    """A collective with a forced algorithm takes no route of the GPUs' own."""
    comm.set_algorithm("allreduce", "ring")


def staged_by_call(comm, place, count_staged):
    grid, staged = comm.cart((comm.size, 1), (True, False)), {}
    for name, call in CALLS.items():
        if name == "sendrecv with itself":
            continue  # that cannot wait for its receive to get a new array
        caller = Caller(grid if name in NEIGHBORS else comm, place, ROWS)
        before = count_staged()
        call(caller)
        staged[name] = count_staged() - before
    return {name: nbytes for name, nbytes in staged.items() if nbytes > DESCRIPTIONS}


@pytest.mark.lengthy
@on_device_ranks(3, ["direct"], place=["cupy", "strided"])
def test_the_direct_path_stages_nothing_large(comm, place):
    staged = staged_by_call(comm, place, lambda: comm.counters().get("cuda.staged_bytes", 0))
    assert not staged, staged


@pytest.mark.simulator
@on_device_ranks(3, ["direct"])
def test_the_driver_sees_no_large_copy_to_the_host_either(comm):
    staged = staged_by_call(comm, "cupy", lambda: simulator.statistics().device_to_host_bytes)
    assert not staged, staged


@on_device_ranks(2, ["direct"], gpus=[1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_the_counters_of_the_direct_path(comm, gpus):
    reduce_by_messages(comm)
    with own_device(comm) if gpus == 2 else contextlib.nullcontext():
        x = put(values(LARGE), "cupy")
        for times, call in enumerate([lambda: passed_on(comm, x), lambda: comm.allreduce(x)], 1):
            with counted(comm) as growth:
                result = call()
            assert (growth["cuda.direct_bytes"], growth["cuda.staged_bytes"]) == (4 * LARGE, 0)
            assert_holds(result, times * values(LARGE))


@pytest.mark.lengthy
@pytest.mark.simulator
@on_device_ranks(2, ["direct", "ucx"])
def test_a_warm_chunk_costs_one_copy_and_maps_nothing(comm):
    """The callers' arrays are new each time, and would never be unmapped."""
    chunks, arrays = 6, []

    def message():
        host = values(chunks * CHUNK // 4, len(arrays))
        arrays.append(put(host if comm.rank == 0 else np.zeros_like(host), "cupy"))
        before = simulator.calls()
        comm.send(arrays[-1], 1) if comm.rank == 0 else comm.recv(0, out=arrays[-1])
        made = simulator.calls() - before
        assert_holds(arrays[-1], host)
        return made

    with own_device(comm), counted(comm) as growth:
        for _ in range(3):
            made = message()
    assert growth["cuda.direct_bytes"] == (comm.rank == 0) * 3 * chunks * CHUNK
    by_ucx = comm.allreduce(made["cuMemcpyDtoDAsync"])
    assert by_ucx == chunks * ("endpoints.tcp" in comm.counters())
    # Into one pool, over to the other, and out of that.
    assert comm.allreduce(made["cuMemcpyAsync"]) + by_ucx == 3 * chunks
    assert made["cuPointerGetAttributes"] <= 1 + chunks  # UCX finds its buffer's context so
    assert not DETECTING_AND_MAPPING & made.keys(), made


@pytest.mark.lengthy
@pytest.mark.simulator
@pytest.mark.parametrize("refused", ["cuIpcGetMemHandle", "cuIpcOpenMemHandle"])
def test_chunks_that_cannot_be_mapped_go_through_the_ring(device_job, refused):
    def body(comm):
        with own_device(comm):
            x = put(values(LARGE, comm.rank), "cupy")
            for nth in range(1, 20):
                simulator.fail(refused, 1, nth)
            with counted(comm) as growth:
                arrived = passed_on(comm, x)
            simulator.cancel_failures()
            assert_holds(arrived, values(LARGE, 1 - comm.rank))
            assert growth["cuda.staged_bytes"] == 2 * 4 * LARGE

    device_job(2, "direct", "bb" if "Get" in refused else "cc").run(body)  # with empty pools


@on_device_ranks(2, ["tcp"])
def test_ucx_gets_no_device_memory_that_it_would_have_to_stage(comm):
    with counted(comm) as growth:
        passed_on(comm, put(values(LARGE), "cupy"))
    assert (growth["cuda.direct_bytes"], growth["cuda.staged_bytes"]) == (0, 2 * 4 * LARGE)


@on_device_ranks(2, ["staged"])
def test_the_counters_of_the_staged_path(comm):
    reduce_by_messages(comm)
    x = put(values(LARGE), "cupy")
    for call in (lambda: passed_on(comm, x), lambda: comm.allreduce(x)):
        with counted(comm) as growth:
            call()
        assert (growth["cuda.direct_bytes"], growth["cuda.staged_bytes"]) == (0, 2 * 4 * LARGE)
    assert comm.counters()["cuda.pinned_bytes"] >= 4 * LARGE


@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_a_large_reduction_runs_on_the_device_in_few_launches(comm):
    reduce_by_messages(comm)
    arrays = [put(values(1000, comm.rank), "cupy") for _ in range(300)]
    before = simulator.statistics()
    comm.allreduce(arrays, out=arrays)
    used = simulator.statistics() - before
    assert 0 < used.launches < 12 and used.device_to_host_bytes == 0
    assert_holds(arrays, [total(comm, 1000)] * 300)


@on_device_ranks(2, ["staged"])
def test_the_pool_is_bounded_and_nobody_waits_for_it(comm):
    """Each of these messages would like a block of 4 MiB, and all are under way at once."""
    host = values(2_100_000, 0, np.uint8)
    x, outs = put(host, "cupy"), [put(np.zeros_like(host), "cupy") for _ in range(40)]
    with counted(comm) as growth, Hold(0) as hold:
        requests = [comm.irecv(out=out) for out in outs]
        requests += [comm.isend(x, 1 - comm.rank) for _ in outs]
        comm.barrier()
        hold.release()
        ucomm.wait_all(requests)
    assert_holds(outs, [host] * len(outs))
    assert comm.counters()["cuda.pinned_bytes"] > 120 << 20
    assert growth["cuda.pinned_bytes"] <= 128 << 20


@pytest.mark.lengthy
@pytest.mark.simulator
@on_device_ranks()
def test_calls_leak_nothing(comm):
    import stand_in

    def held():
        check_calls(comm, CALLS, "cupy", ROWS)
        comm.barrier()
        gc.collect()
        stand_in.Block.empty_cache()
        now, pool = simulator.statistics(), comm.counters().get("cuda.scratch_bytes", 0)
        return now.allocated_bytes - pool, now.events

    assert held() == held()


@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_mapped_host_memory_is_not_pinned_since_any_thread_may_release_it(comm):
    passed_on(comm, values(LARGE))  # UCX pins its own buffers on first use
    use_device(0)
    context, before = int(driver("cuCtxGetCurrent")), simulator.statistics().registrations
    other, memory = comm.dup(), ucomm.alloc(LARGE)
    other.barrier()
    with other.window(memory):
        assert simulator.statistics().registrations <= before
    assert int(driver("cuCtxGetCurrent")) == context != 0
