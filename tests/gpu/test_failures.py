"""Bad arrays, full devices and failing drivers: errors name their cause, and nobody hangs."""

import contextlib
import gc
import itertools
import types

import numpy as np
import pytest
from support import simulator
from support.devices import (
    LARGE,
    SMALL,
    assert_holds,
    on_device_ranks,
    pointer_of,
    put,
    total,
    use_device,
    values,
)
from support.ranks import PATIENCE, passed_on

import ucomm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unshared_jobs")]

UNKNOWN_ERROR = 999
FAILURES = ucomm.TransportError, RuntimeError  # the latter if the call was the library's own
DRIVER_CALLS = [
    "cuCtxPushCurrent",
    "cuEventCreate",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuLaunchKernel",
    "cuMemcpyAsync",
    "cuPointerGetAttributes",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuStreamWaitValue64",
    "cuStreamWriteValue32",
]


def claiming(array, **changes):
    interface = array.__cuda_array_interface__ | changes
    return types.SimpleNamespace(__cuda_array_interface__=interface, array=array)


@pytest.mark.lengthy
@on_device_ranks(2, ["direct"])
def test_bad_arrays_are_refused_before_anything_is_sent(comm):
    x = put(values(8, comm.rank), "cupy")
    for error, cause, arguments in [
        (BufferError, "past the end", {"x": claiming(x, shape=(1 << 40,))}),
        (BufferError, "does not know|past the end", {"x": claiming(x, strides=(-(1 << 36),))}),
        (BufferError, "does not know", {"x": claiming(x, data=(4096, False))}),
        (BufferError, "address space", {"x": claiming(x, strides=(1 << 62,))}),
        (ValueError, "read-only", {"x": x, "out": claiming(x, data=(pointer_of(x), True))}),
        (ValueError, "share memory", {"x": x, "out": claiming(x, strides=(0,))}),
        (ValueError, "overlap", {"x": x[1:], "out": x[:-1]}),
        (ValueError, "shape", {"x": x, "out": x[:2]}),
        (TypeError, "dtype", {"x": x, "out": put(np.zeros(8), "cupy")}),
        (TypeError, "does not suit", {"x": x, "op": "band"}),
    ]:
        with pytest.raises(error, match=cause):
            comm.allreduce(**arguments)
    assert_holds(comm.allreduce(x), total(comm, 8))


@on_device_ranks(2, ["direct"])
def test_host_memory_that_claims_to_be_on_a_device_is_still_read_rightly(comm):
    for count in (SMALL, LARGE):
        host = values(count, comm.rank)
        x = types.SimpleNamespace(__cuda_array_interface__=host.__array_interface__)
        assert_holds(passed_on(comm, x), values(count, 1 - comm.rank))
        comm.allreduce(x, out=x)
        assert_holds(host, total(comm, count))


@on_device_ranks(count=[SMALL, LARGE])
def test_a_message_that_does_not_fit_can_still_be_received(comm, count):
    sending = comm.isend(put(values(count), "cupy"), 1 - comm.rank)
    with pytest.raises(ucomm.MismatchError, match="still there"):
        comm.recv(out=put(values(count - 1), "cupy"))
    assert_holds(comm.recv(), values(count))
    sending.wait()
    with pytest.raises(ucomm.MismatchError) as caught:
        comm.bcast(put(values(count), "cupy"), out=put(values(count + 1), "cupy"))
    assert_holds(caught.value.payload, values(count))


@on_device_ranks(counts=[(SMALL, SMALL + 1), (LARGE, LARGE + 1), (SMALL, LARGE)])
def test_reductions_that_disagree_are_reported(comm, counts):
    with pytest.raises(ucomm.MismatchError, match="do not match"):
        comm.allreduce(put(values(counts[comm.rank]), "cupy"))


@on_device_ranks(2, ["direct"], library=["cupy", "torch"])
def test_a_result_that_no_device_can_hold_raises(comm, library):
    x = put(values((1, 1024)), library)
    with pytest.raises(MemoryError):
        comm.allgatherv(x, recv_counts=[1 << 30] * 2)
    assert_holds(comm.allreduce(x), 2 * values((1, 1024)))


def held(comm):
    """What this process holds beside ucomm's pool."""
    import stand_in

    gc.collect()
    stand_in.Block.empty_cache()
    now = simulator.statistics()
    return now.allocated_bytes - comm.counters().get("cuda.scratch_bytes", 0), now.events


@contextlib.contextmanager
def full_device(comm):
    held(comm)
    simulator.set_memory_limit(0)
    try:
        yield
    finally:
        simulator.set_memory_limit()


@pytest.mark.simulator
@on_device_ranks(count=[SMALL, LARGE])
def test_a_full_device_raises_and_loses_nothing(comm, count):
    x, theirs = put(values(count, comm.rank), "cupy"), values(count, 1 - comm.rank)
    before = held(comm)
    with full_device(comm):
        with pytest.raises(MemoryError):
            comm.allreduce(x)
        with pytest.raises(MemoryError):
            comm.allgather(x)
        for payload in (x, {"x": x}):
            sending = comm.isend(payload, 1 - comm.rank)
            with pytest.raises(MemoryError) as caught:
                comm.recv()
            sending.wait()
            assert_holds(caught.value.payload, theirs if payload is x else {"x": theirs})
    del caught, sending
    assert held(comm) == before


@pytest.mark.simulator
def test_calls_in_place_need_no_room_on_the_device(device_job):
    def body(comm):
        x = put(values((LARGE, 2), comm.rank), "cupy")
        with full_device(comm) if comm.rank else contextlib.nullcontext():
            comm.allreduce(x, out=x)
            passed_on(comm, x[:, 0], out=x[:, 1])
        assert_holds(x, total(comm, (LARGE, 2))[:, [0, 0]])
        assert ("cuda.scratch_bytes" in comm.counters()) == (comm.rank == 0)

    device_job(2, "direct", "aa").run(body)  # a job of its own, whose pool is empty


def operations(comm, x, out):
    """Each starts a request."""
    ring = {"dest": (comm.rank + 1) % comm.size, "source": (comm.rank - 1) % comm.size}
    return {
        "message": lambda: comm.isendrecv(x, **ring, out=out),
        "object": lambda: comm.isendrecv([x], **ring),
        "allgather": lambda: comm.iallgather(x),
        "allreduce": lambda: comm.iallreduce(x, out=out),
        "bcast": lambda: comm.ibcast(x, 1, out=out),
        "alltoall": lambda: comm.ialltoall(x, out=out),
    }


def is_about(error, call):
    return call in str(error) and "CUDA_ERROR_UNKNOWN" in str(error)


def attempt(comm, name, x, out, failing=None, nth=0):
    """The result or the error, and whether the failure that was planned for rank 0 came about."""
    request = None
    try:
        if failing and comm.rank == 0:
            simulator.fail(failing, UNKNOWN_ERROR, nth)
        try:
            request = operations(comm, x, out)[name]()
        except FAILURES as error:  # nothing has been sent, so a transfer can be repeated
            assert is_about(error, failing), error
            request = operations(comm, x, out)[name]()
            if name not in ("message", "object"):
                with pytest.raises(ucomm.MismatchError):
                    request.wait(PATIENCE)
        outcome = request.wait(PATIENCE)
    except ucomm.MismatchError as error:
        outcome = error
    except FAILURES as error:
        outcome = error
        if getattr(error, "request", None) not in (None, request):
            try:
                error.request.wait(PATIENCE)
            except FAILURES as other:  # a failure within UCX ends all that it has under way
                assert str(other) == str(error)
    return outcome, bool(failing) and comm.rank == 0 and simulator.cancel_failures() == 0


def every_failure(comm, name, places, count, calls=DRIVER_CALLS):
    host = values((count // 4, 4), comm.rank)
    expected, _ = attempt(comm, name, host, None)
    x, errors = put(host, places[comm.rank]), 0
    for failing in calls:
        for nth in itertools.count(1):
            team, out = comm.dup(), put(np.zeros_like(host), places[comm.rank])
            team.barrier()
            outcome, happened = attempt(team, name, x, out, failing, nth)
            if isinstance(outcome, ucomm.MismatchError):  # rank 0 alone has repeated a collective
                assert "refused the arguments of only one" in str(outcome), (failing, nth, outcome)
                assert happened or comm.rank
            elif isinstance(outcome, Exception):
                errors += 1
                named = (
                    "failed on rank" in str(outcome) if comm.rank else is_about(outcome, failing)
                )
                assert named, (failing, nth, outcome)
            else:
                try:
                    assert_holds(outcome, expected)
                except AssertionError as error:
                    error.add_note(f"after call {nth} of {failing} had failed")
                    raise
            if not comm.bcast(happened):
                break
    assert comm.allreduce(errors) > 0


@pytest.mark.lengthy
@pytest.mark.simulator
@pytest.mark.parametrize(
    "name", ["message", "object", "allreduce", "bcast", "alltoall", "allgather"]
)
@pytest.mark.parametrize(
    ("path", "places", "count"),
    [
        ("direct", ["cupy", "cupy"], SMALL),
        ("direct", ["cupy", "host", "host"], 72_000),
        ("direct", ["transposed", "cupy"], 140_000),
        ("staged", ["transposed", "cupy"], 140_000),
    ],
)
def test_a_failing_driver_call_raises_or_does_no_harm(device_job, name, path, places, count):
    """Each driver call fails in turn."""
    device_job(len(places), path).run(every_failure, name, places, count)


@pytest.mark.simulator
@pytest.mark.parametrize("place", ["cupy", "managed"])
def test_a_failing_driver_call_of_a_follower_does_likewise(device_job, place):
    def body(comm):
        every_failure(comm.split(0, -comm.rank), "message", [place, "cupy"], 140_000)

    device_job(2).run(body)


@pytest.mark.lengthy
@pytest.mark.simulator
@pytest.mark.parametrize("name", ["message", "object"])
@pytest.mark.parametrize("path", ["direct", "ucx"])
def test_a_failing_driver_call_between_gpus_names_the_rank_that_had_it(device_job, name, path):
    def body(comm):
        use_device(comm.rank)
        try:
            if path == "ucx":
                every_failure(comm, name, ["cupy", "cupy"], 140_000, ["cuMemcpyDtoDAsync"])
            every_failure(comm, name, ["cupy", "cupy"], 140_000)
        finally:
            use_device(0)

    device_job(2, path).run(body)
