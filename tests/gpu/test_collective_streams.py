"""Collectives that a stream orders, and in CUDA graphs."""

import gc
import time
import weakref

import numpy as np
import pytest
from support.device_calls import CALLS, Caller
from support.devices import (
    SMALL,
    Hold,
    assert_holds,
    device_of,
    driver,
    on_device_ranks,
    put,
    queue_copy,
    total,
    values,
)
from support.gpu_routes import (
    COLLECTIVES,
    PICKLED,
    READ_BY_THE_HOST,
    ROUTES,
    WITHOUT_A_CLUE,
    Deferred,
    stays_on_gpus,
    teams_for,
)
from support.ranks import eventually

import ucomm

pytestmark = pytest.mark.gpu

ORDERED = [name for name in COLLECTIVES if name not in PICKLED + READ_BY_THE_HOST]


def new_stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def finished(*arrays):
    """The arrays, once the work on the current stream has finished."""
    import cupy

    cupy.cuda.get_current_stream().synchronize()
    return arrays


@pytest.mark.lengthy
@on_device_ranks(3, ROUTES, place=["cupy", "strided", "async"], form=["blocking", "wait"])
def test_with_a_stream_no_collective_waits_for_the_gpu(comm, place, form):
    """Rank 1's stream is busy, and so no rank's result can be there yet."""
    stream, later, aside = new_stream(), new_stream(), comm.dup()
    for name, team in teams_for(comm).items():
        if name not in ORDERED or name.startswith("allreduce tree"):  # see the next test
            continue
        model = Caller(team, "host", 5)
        expected = CALLS[name](model)
        for seconds in (0, 10):  # the first time loads kernels and maps memory, which may wait
            caller = Deferred(team, place, 5)
            (call,) = finished(CALLS[name](caller))
            with Hold(stream.ptr, seconds if comm.rank == 1 else 0) as hold:
                if form == "blocking":
                    result = call(stream=stream)
                else:
                    result = call("i", stream=stream).wait(stream=later)
                aside.barrier()
                assert not (seconds and comm.rank == 1 and hold.is_over), name
            with stream if form == "blocking" else later:
                assert_holds(result, expected)
                assert_holds(caller.made, model.made)
            del result, call, caller
            team.synchronize()


@on_device_ranks(3, ROUTES, place=["cupy", "strided", "async"], form=["blocking", "wait"])
def test_with_a_stream_a_container_does_not_wait_for_the_gpu(comm, place, form):
    """Its second dtype follows the first one's waits, behind which mapping new memory would block.

    So both rounds use the same arrays.
    """
    stream, later, aside = new_stream(), new_stream(), comm.dup()
    model, caller = Caller(comm, "host", 5), Caller(comm, place, 5)
    expected = comm.allreduce(model.tree(model.x))
    x, out = finished(caller.tree(caller.x), caller.tree(caller.out))
    for seconds in (0, 10):
        with Hold(stream.ptr, seconds if comm.rank == 1 else 0) as hold:
            if form == "blocking":
                result = comm.allreduce(x, out=out, stream=stream)
            else:
                request = comm.iallreduce(x, out=out, stream=stream)
                result = request.wait(stream=later)
            aside.barrier()
            assert not (seconds and comm.rank == 1 and hold.is_over)
        with stream if form == "blocking" else later:
            assert_holds(result, expected)
            for array in caller.made[-4:]:
                array.fill(0)
        comm.synchronize()
        stream.synchronize()
        later.synchronize()


@pytest.mark.lengthy
@on_device_ranks(2, ROUTES, kind=["cupy", "torch", "protocol", "per thread", "default"])
def test_calls_follow_each_other_on_any_kind_of_stream(comm, kind):
    import cupy
    import torch

    stream = {"torch": torch.cuda.Stream, "per thread": lambda: cupy.cuda.Stream.ptds}.get(
        kind, new_stream if kind != "default" else lambda: cupy.cuda.Stream.null
    )()
    handle = stream.cuda_stream if kind == "torch" else stream.ptr
    named = stream
    if kind == "protocol":
        named = type("Foreign", (), {"__cuda_stream__": lambda _: (0, handle)})()
    final, x, y = finished(*(put(values(SMALL, seed), "cupy") for seed in (comm.rank, 7, 8)))
    comm.allreduce(x, out=y)
    with Hold(handle, 0.05), stays_on_gpus(comm, 5):
        queue_copy(x, final, handle)
        for _ in range(5):
            comm.allreduce(x, out=x, stream=named)
        queue_copy(y, x, handle)
    stream.synchronize()
    with new_stream():
        assert_holds(y, 16 * total(comm, SMALL))


@on_device_ranks(2, ROUTES)
def test_a_stream_that_waits_for_one_request_does_not_wait_for_the_next(comm):
    stream, busy = new_stream(), new_stream()
    x, y = finished(*(put(values(SMALL, comm.rank), "cupy") for _ in range(2)))
    comm.allreduce(x), comm.allreduce(y)
    with Hold(busy.ptr) as hold:
        first, second = comm.iallreduce(x, out=x), comm.iallreduce(y, out=y, stream=busy)
        assert second.wait(stream=busy) is y and first.wait(stream=stream) is x
        with stream:
            assert_holds(x, total(comm, SMALL))
        assert not second.test() and not hold.is_over
    assert_holds(second.wait(), total(comm, SMALL))


@on_device_ranks(2, ROUTES)
def test_a_barrier_on_a_stream_holds_it_until_all_have_come(comm):
    stream, aside = new_stream(), comm.dup()
    comm.barrier(stream=stream)
    comm.synchronize()
    with Hold(stream.ptr, 10 * comm.rank):
        comm.barrier(stream=stream)
        with pytest.raises(ucomm.TimeoutError, match="synchronize"):
            comm.synchronize(timeout=0.05)
        assert not stream.done
        aside.barrier()
    comm.synchronize()
    stream.synchronize()


@on_device_ranks(2, ROUTES)
def test_a_call_keeps_its_arrays_until_the_gpu_has_finished(comm):
    stream = new_stream()
    x, out = finished(*(put(values(SMALL, comm.rank), "cupy") for _ in range(2)))
    comm.allreduce(x, out=out)
    with Hold(stream.ptr):
        comm.allreduce(x, out=out, stream=stream)
        x = weakref.ref(x)
        gc.collect()
        assert x() is not None
    eventually(lambda: x() is None)  # with no call of ucomm's
    assert_holds(out, total(comm, SMALL))


@on_device_ranks(2, ["direct"])
def test_what_the_host_must_see_is_complete_on_return_and_follows_the_stream(comm):
    stream = new_stream()
    final, x = finished(put(values(SMALL, comm.rank), "cupy"), put(values(SMALL, 9), "cupy"))
    with Hold(stream.ptr, 0.05):
        queue_copy(x, final, stream.ptr)
        assert_holds(comm.bcast({"x": x}, stream=stream), {"x": values(SMALL, 0)})
    mixed = values(SMALL, 0) if comm.rank == 0 else x
    assert_holds(comm.allreduce(mixed, stream=stream), total(comm, SMALL))
    assert comm.allreduce(1, stream=stream) == 2
    assert_holds(comm.allreduce(values(8, comm.rank), stream=stream), total(comm, 8))


@on_device_ranks(2, ["direct"])
def test_what_is_no_stream_is_refused(comm):
    x = put(values(SMALL, comm.rank), "cupy")
    for call in (comm.allreduce, comm.ialltoall, lambda _, stream: comm.ibarrier().wait(stream=5)):
        with pytest.raises(TypeError, match="stream must be"):
            call(x, stream=5)
    assert_holds(comm.allreduce(x), total(comm, SMALL))


@on_device_ranks(2, ROUTES)
def test_synchronize_waits_for_a_call_that_is_not_enqueued_yet(comm):
    stream, (x,) = new_stream(), finished(put(values(SMALL, comm.rank), "cupy"))
    comm.allreduce(x)
    time.sleep(0.1 * comm.rank)
    comm.iallreduce(x, out=x, stream=stream)
    comm.synchronize()
    assert_holds(x, total(comm, SMALL))


@pytest.mark.two_gpus
@on_device_ranks(2, ["direct"])
def test_a_call_without_arrays_takes_the_device_of_its_stream(comm):
    import cupy

    with cupy.cuda.Device(1):
        stream, (x,) = new_stream(), finished(put(values(SMALL), "cupy"))
    with stays_on_gpus(comm, 2):
        comm.barrier(stream=stream)
        result = comm.bcast(None if comm.rank else x, stream=stream)
    comm.synchronize()
    assert device_of(result) == 1
    assert_holds(result, values(SMALL))


# Graphs


def captured(stream, function):
    with stream:
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return graph, result


@on_device_ranks(3, ROUTES, place=["cupy", "strided"], prefix=["", "i"])
def test_every_collective_can_be_captured_and_replayed(comm, place, prefix):
    stream = new_stream()
    for name, team in teams_for(comm).items():
        if name not in ORDERED:
            continue
        model, caller = Caller(team, "host", 5), Deferred(team, place, 5)
        expected = CALLS[name](model)
        options = {"stream": stream} if name in WITHOUT_A_CLUE else {}
        with stream:  # so that the pool has memory for the results
            CALLS[name](Deferred(team, place, 5))(**options)
            team.synchronize()
            (call,) = finished(CALLS[name](caller))
        graph, result = captured(stream, lambda: call(prefix, **options))  # noqa: B023
        with stream:
            graph.launch(stream)
            assert_holds(result.wait() if prefix else result, expected)
            assert_holds(caller.made, model.made)
        team.barrier()


@on_device_ranks(2, ROUTES, place=["cupy", "async"], per_thread=[False, True])
def test_a_graph_works_on_new_data_each_time_between_other_calls(comm, place, per_thread):
    import cupy

    stream = cupy.cuda.Stream.ptds if per_thread else new_stream()
    x, y = finished(*(put(values(SMALL), place) for _ in range(2)))
    comm.allreduce(x, out=y)
    graph, _ = captured(stream, lambda: [comm.allreduce(x, out=y), comm.allreduce(y, out=y)])
    for step in range(4):
        (new,) = finished(put(values(SMALL, step + comm.rank), "cupy"))
        queue_copy(x, new, stream.ptr)
        graph.launch(stream)
        with stream:
            assert_holds(y, 2 * (values(SMALL, step) + values(SMALL, step + 1)))
        assert_holds(comm.allreduce(new), values(SMALL, step) + values(SMALL, step + 1))
    comm.synchronize()


@on_device_ranks(2, ROUTES, holder=["graph", "stream"], per_thread=[False, True])
def test_an_array_that_only_ucomm_holds_is_not_freed_during_a_capture(comm, holder, per_thread):
    """Its allocator would free it on the stream that is captured, or on one that waits for that."""
    import cupy

    stream = cupy.cuda.Stream.ptds if per_thread else new_stream()
    other, (y,) = new_stream(), finished(put(values(SMALL, comm.rank), "cupy"))
    with cupy.cuda.Stream.null if per_thread else stream:
        (x,) = finished(put(values(SMALL), "async"))
    comm.allreduce(x, out=x)
    holders = []
    with Hold(other.ptr):
        if holder == "graph":
            holders.append(captured(stream, lambda: comm.allreduce(x, out=x))[0])  # noqa: F821
        else:
            comm.allreduce(x, out=x, stream=other)
        kept = weakref.ref(x)
        del x
        stream.begin_capture()
    with stream:
        holders.clear()
        time.sleep(0.3)  # for finished work to be released
        comm.allreduce(y, out=y)
        was_kept, graph = kept() is not None, stream.end_capture()
        assert was_kept
        graph.launch(stream)
        assert_holds(y, total(comm, SMALL))
    eventually(lambda: kept() is None)


@on_device_ranks(2, ROUTES)
def test_a_later_call_lets_go_of_an_array_in_relaxed_capture_mode(comm):
    """In any other mode, its allocator's cuMemFree would invalidate another thread's capture."""
    from cuda.bindings.driver import CUstreamCaptureMode

    relaxed, modes = CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED, []

    def record_mode():
        modes.append(driver("cuThreadExchangeStreamCaptureMode", relaxed))
        driver("cuThreadExchangeStreamCaptureMode", modes[-1])

    stream = new_stream()
    x, y = finished(put(values(SMALL), "cupy"), put(values(SMALL), "cupy"))
    comm.allreduce(x, out=x)
    with Hold(stream.ptr):
        comm.allreduce(x, out=x, stream=stream)
        weakref.finalize(x, record_mode)
        del x
    stream.synchronize()
    comm.allreduce(y, out=y)
    eventually(lambda: modes)
    assert modes == [relaxed]


@pytest.mark.simulator
@on_device_ranks(2, ["direct"])
def test_a_graph_keeps_its_mappings_for_as_long_as_it_exists(comm):
    stream, (x,) = new_stream(), finished(put(values(SMALL, comm.rank), "cupy"))
    graph, _ = captured(stream, lambda: comm.allreduce(x, out=x))  # noqa: F821
    kept = weakref.ref(x)
    del x, _
    with Hold(stream.ptr, 0.8):  # longer than idle mappings last
        graph.launch(stream)
        with stream:
            assert_holds(kept(), total(comm, SMALL))
    del graph
    eventually(lambda: kept() is None)


@on_device_ranks(2, ["direct"])
def test_one_graph_does_not_set_the_flags_of_another(comm):
    """The gather takes two agreements, since at the first its root has no receive buffers."""
    first, second = new_stream(), new_stream()
    final, x, y = finished(*(put(values(SMALL, seed), "cupy") for seed in (comm.rank, 7, 8)))
    with first:
        comm.gather(x)
    gathering, _ = captured(first, lambda: comm.gather(x))
    reducing, _ = captured(second, lambda: comm.allreduce(y, out=y))
    gathering.launch(first)
    first.synchronize()
    with Hold(second.ptr, 0.1 * comm.rank), second:
        queue_copy(y, final, second.ptr)
        reducing.launch(second)
        assert_holds(y, total(comm, SMALL))


@on_device_ranks(2, ["direct"])
def test_a_graph_leaves_pytorchs_tensors_to_pytorch(comm):
    import torch

    stream, x = torch.cuda.Stream(), put(values(SMALL, comm.rank), "torch")
    comm.allreduce(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = weakref.ref(comm.allreduce(x))
        assert result() is None, "PyTorch could not use a dropped result's memory again"


@on_device_ranks(2, ROUTES)
def test_a_capture_cannot_wait_for_a_call_from_outside(comm):
    stream, busy = new_stream(), new_stream()
    (x,) = finished(put(values(SMALL, comm.rank), "cupy"))
    comm.allreduce(x)
    with Hold(busy.ptr):
        request = comm.iallreduce(x, out=x, stream=busy)
        with pytest.raises(BufferError, match="before the capture"):
            captured(stream, lambda: request.wait(stream=stream))
    comm.synchronize()
    assert captured(stream, lambda: request.wait(stream=stream))[1] is x


@on_device_ranks(2, ROUTES)
def test_ranks_must_agree_on_capturing(comm):
    stream, (x,) = new_stream(), finished(put(values(SMALL, comm.rank), "cupy"))
    comm.allreduce(x)
    with pytest.raises(ucomm.MismatchError, match="some ranks are capturing"):
        captured(stream, lambda: comm.allreduce(x, out=x)) if comm.rank else comm.allreduce(x)
    assert_holds(comm.allreduce(x), total(comm, SMALL))


@on_device_ranks(2, ["direct"])
def test_what_the_host_must_see_cannot_be_captured(comm):
    stream, (x,) = new_stream(), finished(put(values(SMALL, comm.rank), "cupy"))
    for call in [
        lambda: comm.allgather({"x": x}),
        lambda: comm.allreduce(x, np.add),
        lambda: comm.sendrecv(x, dest=1 - comm.rank, source=1 - comm.rank),
    ]:
        with pytest.raises(BufferError, match="cannot be captured"):
            captured(stream, call)
    assert_holds(comm.allreduce(x), total(comm, SMALL))


@on_device_ranks(2, ROUTES, algorithm=[None, "ring"])
def test_a_pending_call_leaves_an_unrelated_capture_valid(comm, algorithm):
    """The progress thread does all of rank 0's work while the capture goes on."""
    comm.set_algorithm("allreduce", algorithm)
    aside, stream = comm.dup(), new_stream()
    x, y, first, second = finished(*(put(values(300_000, comm.rank), "cupy") for _ in range(4)))
    comm.allreduce(x, out=y), aside.barrier()
    if comm.rank:
        aside.barrier()
        return assert_holds(comm.allreduce(x, out=y), total(comm, 300_000))
    request = comm.iallreduce(x, out=y)

    def meanwhile():
        queue_copy(first, second, stream.ptr)
        aside.barrier()
        eventually(lambda: "finished" in repr(request))

    graph, _ = captured(stream, meanwhile)
    graph.launch(stream)
    stream.synchronize()
    assert_holds(request.wait(), total(comm, 300_000))
