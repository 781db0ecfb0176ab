"""Messages between ranks that share a GPU, and messages on a CUDA stream."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import simulator
from support.devices import (
    LARGE,
    SMALL,
    THROUGH_HOST,
    Hold,
    assert_holds,
    counted,
    driver,
    on_device_ranks,
    put,
    queue_copy,
    use_device,
    values,
)
from support.ranks import PATIENCE, eventually, passed_on

import ucomm

pytestmark = pytest.mark.gpu

DIRECT = ["direct"]
SIZES = [SMALL, LARGE]
PLACES = ["cupy", "torch", "strided", "transposed", "offset", "managed", "pinned"]
DEVICES = ["one GPU", pytest.param("two GPUs", marks=pytest.mark.two_gpus)]
# How often these are made depends on how long a rank waits, or on other threads.
UNCOUNTED = {
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuEventQuery",
    "cuIpcCloseMemHandle",  # of an earlier test's idle mapping, in the background
    "cuStreamQuery",
    "cuThreadExchangeStreamCaptureMode",
}


@contextlib.contextmanager
def new_stream(comm=None, devices="one GPU"):
    """A stream that is not current, so that nothing follows it unless it is passed."""
    import cupy

    use_device(comm.rank if devices == "two GPUs" else 0)
    try:
        yield cupy.cuda.Stream(non_blocking=True)
    finally:
        use_device(0)


def ready(host, place="cupy"):
    array = put(host, place)
    driver("cuCtxSynchronize")
    return array


def one_way(comm, sender, x, out=None, **options):
    """What the receiver gets; the sender has None."""
    if comm.rank == sender:
        return comm.send(x, 1 - sender, **options)
    return comm.recv(sender, out=out, **options)


@pytest.mark.lengthy
@on_device_ranks(2, DIRECT, source=PLACES)
def test_any_memory_goes_to_any_other_without_the_host(comm, source):
    shape = (LARGE // 100, 100)
    for seed, target in enumerate(PLACES):
        for sender in (0, 1):
            x, out = put(values(shape, seed), source), put(np.zeros(shape, "f4"), target)
            with counted(comm) as growth:
                one_way(comm, sender, x, out)
            assert growth["cuda.staged_bytes"] == 0
            assert growth["cuda.direct_bytes"] == (comm.rank == sender) * 4 * LARGE
            if comm.rank != sender:
                assert_holds(out, values(shape, seed))


@on_device_ranks(2, DIRECT, sender=[0, 1])
def test_memory_that_cannot_be_exported_passes_through_one_block_in_turns(comm, sender):
    host = values(9_000_000)  # more than a block takes
    x = put(host if comm.rank == sender else np.zeros_like(host), "managed")
    with counted(comm) as growth:
        one_way(comm, sender, x, x)
    assert_holds(x, host)
    assert growth.get("cuda.scratch_bytes", 0) <= (32 << 20) * comm.rank


@pytest.mark.simulator
@on_device_ranks(2, DIRECT, sender=[0, 1], place=["cupy", "strided"], on_stream=[False, True])
def test_the_driver_calls_of_a_warm_message(comm, sender, place, on_stream):
    """A mapping is closed after half a second of disuse, so the cheapest of a few rounds counts."""
    x, rounds = ready(values(LARGE, comm.rank), place), []
    gc.collect()  # not between the rounds, where it may take that long
    with new_stream() as stream:
        options = {"stream": stream} if on_stream else {}
        for _ in range(6):
            with Hold(stream.ptr) if on_stream else contextlib.nullcontext():
                comm.barrier()
                before = simulator.calls()
                one_way(comm, sender, x, x, **options)
                made = simulator.calls() - before
                rounds.append({name: made[name] for name in made.keys() - UNCOUNTED})
                comm.barrier()
            comm.synchronize()
            gc.collect(1)
    expected = {
        "cuPointerGetAttributes": 1,
        "cuStreamIsCapturing": 3 * on_stream,
        "cuEventCreate": 1 + on_stream,
        "cuEventRecord": 1 + on_stream,
        "cuEventDestroy": 1,
        "cuStreamWaitEvent": 2 * on_stream,
        "cuStreamWaitValue64": comm.rank == 0 or on_stream,
        "cuStreamWriteValue32": 2 - comm.rank,
        # Only the leader has work for the GPU itself.
        "cuMemcpyAsync" if place == "cupy" else "cuLaunchKernel": comm.rank == 0,
    }
    counts = min(rounds[2:], key=lambda calls: sum(calls.values()))
    assert counts == {name: count for name, count in expected.items() if count}, str(counts)


@pytest.mark.simulator
@on_device_ranks(2, DIRECT, kind=["object", "bcast", "forced algorithm", "MPI"])
def test_other_calls_that_send_device_arrays_take_the_handoff_too(comm, kind):
    x, expected = ready(values(LARGE, comm.rank)), values(LARGE, 1 - comm.rank)
    result, before = ready(np.zeros(LARGE, "f4")), simulator.calls()
    if kind == "object":
        result = passed_on(comm, {"x": x, "name": "weights"})["x"]
    elif kind == "bcast":
        result, expected = comm.bcast(None if comm.rank else x), values(LARGE, 0)
    elif kind == "forced algorithm":
        comm.set_algorithm("allreduce", "ring")
        result, expected = comm.allreduce(x), expected + values(LARGE, comm.rank)
    else:
        from ucomm import MPI

        MPI.COMM_WORLD.Sendrecv(x, 1 - comm.rank, recvbuf=result)
    made = simulator.calls() - before
    assert made["cuStreamWriteValue32"] and not made["cuMemcpyDtoDAsync"], made  # that is UCX's
    assert_holds(result, expected)


@pytest.mark.simulator
@on_device_ranks(2, DIRECT, sender=[0, 1], on_stream=[False, True])
def test_a_refused_mapping_leaves_the_message_to_ucx(comm, sender, on_stream):
    host = values(LARGE + 1000 * (1 + sender + 2 * on_stream))
    with new_stream() as stream, never_mapped():
        x = ready(host if comm.rank == sender else np.zeros_like(host))
        if comm.rank == 0:
            simulator.fail("cuIpcOpenMemHandle", 1)
        one_way(comm, sender, x, x, stream=stream if on_stream else None)
        stream.synchronize()
    assert simulator.cancel_failures() == 0
    assert_holds(x, host)


def never_mapped():
    """Arrays then lie in new allocations."""
    import cupy

    return cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc)


@pytest.mark.simulator
@on_device_ranks(2, DIRECT)
def test_a_peer_soon_unmaps_the_arrays_of_messages(comm):
    with never_mapped():
        arrays = [put(values(LARGE + index), "cupy") for index in range(8)]
    before = simulator.calls()
    for x in arrays:
        one_way(comm, 1, x, x)
    assert bool((simulator.calls() - before)["cuIpcOpenMemHandle"]) == (comm.rank == 0)

    def are_unmapped():
        made = simulator.calls() - before
        return made["cuIpcCloseMemHandle"] >= made["cuIpcOpenMemHandle"]

    eventually(are_unmapped)


@on_device_ranks(2, DIRECT, devices=DEVICES, count=SIZES, sender=[0, 1], place=["cupy", "managed"])
def test_with_streams_neither_host_waits_for_a_gpu(comm, devices, count, sender, place):
    old, new = values(count, 1), values(count, 2)
    with new_stream(comm, devices) as stream:
        original, blank = ready(old), ready(np.zeros_like(old))
        final, x, seen = ready(new), ready(old, place), ready(np.zeros_like(old))
        for held in (False, True):  # the first time maps and allocates, which may wait
            with Hold(stream.ptr) if held else contextlib.nullcontext() as hold:
                queue_copy(x, final if comm.rank == sender else original, stream.ptr)
                if comm.rank == sender:
                    comm.send(x, 1 - sender, stream=stream)
                else:
                    assert comm.recv(sender, out=x, stream=stream) is x
                    queue_copy(seen, x, stream.ptr)
                queue_copy(x, blank, stream.ptr)
                comm.barrier()
                assert not (held and hold.is_over)
            stream.synchronize()
            comm.synchronize()
            if comm.rank != sender:
                assert_holds(seen, new)
            queue_copy(seen, blank, stream.ptr)
            stream.synchronize()
            comm.barrier()


@pytest.mark.lengthy
@on_device_ranks(
    2, ["direct", "tcp-staged"], source=["host", "cupy"], count=[0, SMALL, THROUGH_HOST // 4]
)
def test_a_receive_on_a_stream_does_not_wait_for_it_with_data_from_the_host(comm, source, count):
    old, new = values(count, 1), values(count, 2)
    with new_stream() as stream:
        x, original, out = ready(new, source), ready(old), ready(old)
        for held in (False, True):
            with Hold(stream.ptr) if held else contextlib.nullcontext() as hold:
                if count:
                    queue_copy(out, original, stream.ptr)
                sending = comm.isend(x, 1 - comm.rank)
                comm.recv(1 - comm.rank, out=out, stream=stream)
                sending.wait()
                assert not (held and hold.is_over)
            stream.synchronize()
            assert_holds(out, new)


@on_device_ranks(2, DIRECT, count=SIZES, sends_on_stream=[False, True], library=["cupy", "torch"])
def test_a_new_array_is_ready_for_the_stream(comm, count, sends_on_stream, library):
    with new_stream() as stream:
        x, seen = ready(values(count, comm.rank), library), ready(np.zeros(count, "f4"))
        status, other = ucomm.Status(), 1 - comm.rank
        sending = comm.isend(x, other, "key", stream=stream if sends_on_stream else None)
        result = comm.recv(status=status, stream=stream)
        queue_copy(seen, result, stream.ptr)
        assert type(result) is type(x)
        assert (status.source, status.tag, status.nbytes) == (other, "key", 4 * count)
        stream.synchronize()
        assert_holds(seen, values(count, other))
        sending.wait()


@on_device_ranks(2, DIRECT, count=SIZES, blocking=[False, True])
def test_sendrecv_in_place_on_a_stream(comm, count, blocking):
    ring = {"dest": 1 - comm.rank, "source": 1 - comm.rank}
    with new_stream() as stream:
        x = ready(values(count, comm.rank))
        for _ in range(5):
            if blocking:
                assert comm.sendrecv(x, **ring, out=x, stream=stream) is x
            else:
                assert comm.isendrecv(x, **ring, out=x, stream=stream).wait(stream=stream) is x
        stream.synchronize()
        assert_holds(x, values(count, 1 - comm.rank))


@on_device_ranks(2, DIRECT, count=SIZES)
def test_another_stream_can_wait_for_a_request_that_is_still_pending(comm, count):
    other, theirs = 1 - comm.rank, values(count, 1 - comm.rank)
    with new_stream() as first, new_stream() as second:
        x, blank = ready(values(count, comm.rank)), ready(np.zeros(count, "f4"))
        out, seen = ready(np.zeros(count, "f4")), ready(np.zeros(count, "f4"))
        for held in (False, True):
            with Hold(first.ptr) if held else contextlib.nullcontext() as hold:
                queue_copy(out, blank, first.ptr)
                receiving = comm.irecv(other, out=out, stream=first)
                sending = comm.isend(x, other, stream=first)
                assert receiving.wait(stream=second) is out
                sending.wait(stream=second)
                queue_copy(seen, out, second.ptr)
                if held:
                    assert not (receiving.test() or sending.test() or second.done or hold.is_over)
                    with pytest.raises(ucomm.TimeoutError):
                        comm.synchronize(timeout=0.01)
            assert receiving.wait() is out
            sending.wait()
            second.synchronize()
            assert_holds(seen, theirs)
            queue_copy(seen, blank, second.ptr)
            second.synchronize()
            comm.barrier()


@on_device_ranks(2, ["direct", "tcp-staged"])
def test_small_sends_on_a_stream_wait_for_no_receive_and_keep_their_order(comm):
    other = 1 - comm.rank
    with new_stream() as stream:
        versions = [ready(values(SMALL, seed)) for seed in range(6)]
        x = ready(np.zeros(SMALL, "f4"))
        for version in versions:
            queue_copy(x, version, stream.ptr)
            comm.send(x, other, stream=stream, timeout=PATIENCE)
            comm.send("between", other)
        comm.barrier()
        for seed in range(6):
            assert_holds(comm.recv(other), values(SMALL, seed))
            assert comm.recv(other) == "between"


@on_device_ranks(2, DIRECT)
def test_the_snapshots_of_small_sends_are_bounded_by_the_credit(comm):
    with new_stream() as stream:
        x = ready(values(THROUGH_HOST // 4))
        if comm.rank == 0:
            sent = 0
            with pytest.raises(ucomm.TimeoutError) as caught:
                for sent in range(1, 100):
                    comm.send(x, 1, stream=stream, timeout=0.2 if sent > 16 else PATIENCE)
            assert 16 < sent <= 45  # 11.25 MiB
            comm.send(sent, 1, "count")
            caught.value.request.wait()
        else:
            for _ in range(comm.recv(0, "count")):
                comm.recv(0, 0, out=x)
        comm.barrier()


@on_device_ranks(2, DIRECT, count=SIZES)
def test_misfits_prefixes_timeouts_and_cancelling_on_a_stream(comm, count):
    other = 1 - comm.rank
    with new_stream() as stream:
        x, short, long = (ready(values(count + more, more + 1)) for more in (0, -1, 1))
        assert comm.irecv(other, out=x, stream=stream).cancel()
        with pytest.raises(ucomm.TimeoutError) as caught:
            comm.recv(other, out=x, stream=stream, timeout=0.01)
        assert caught.value.request is None
        comm.barrier()
        sending = comm.isend(x, other, stream=stream)
        with pytest.raises(ucomm.MismatchError, match="still there"):
            comm.recv(other, out=short, stream=stream)
        prefix = comm.recv(other, out=long, stream=stream)
        sending.wait()
        stream.synchronize()
        assert_holds(prefix, values(count, 1))


@pytest.mark.lengthy
@on_device_ranks(paths=["direct", "staged", "tcp"], count=SIZES)
def test_what_passes_through_the_host_still_follows_the_stream(comm, count):
    other, theirs = 1 - comm.rank, values(count, 1 - comm.rank)
    with new_stream() as stream:
        final, blank = ready(values(count, comm.rank)), ready(np.zeros(count, "f4"))
        x = ready(np.zeros(count, "f4"))
        for payload, out, peer, expected in [
            (x, None, other, theirs),
            (x, np.zeros(count, "f4"), other, theirs),
            ({"x": x}, None, other, {"x": theirs}),
            ([x], [ready(np.zeros(count, "f4"))], other, [theirs]),
            (x, None, comm.rank, values(count, comm.rank)),
        ]:
            queue_copy(x, blank, stream.ptr)
            stream.synchronize()
            with Hold(stream.ptr, 0.02):
                queue_copy(x, final, stream.ptr)
                result = comm.sendrecv(payload, dest=peer, source=peer, out=out, stream=stream)
            stream.synchronize()
            assert_holds(result, expected)


@pytest.mark.lengthy
@on_device_ranks(3, DIRECT)
def test_threads_mix_every_kind_of_message(comm):
    def work(tag):
        shared, own = np.random.default_rng(tag), np.random.default_rng([tag, comm.rank])
        with new_stream() as stream, stream:
            for step in range(25):
                count, shift = shared.choice([3, SMALL, 70_000]), int(shared.integers(1, 3))
                source, dest = (comm.rank - shift) % 3, (comm.rank + shift) % 3
                places = own.choice(["cupy", "strided", "managed", "host"], 2)
                streams = [stream if choice else None for choice in own.integers(2, size=4)]
                x = put(values(count, 3 * step + comm.rank), places[0])
                out = put(np.zeros(count, "f4"), places[1]) if own.integers(3) else None
                receiving = comm.irecv(source, tag, out=out, stream=streams[0])
                sending = comm.isend(x, dest, tag, stream=streams[1])
                result = receiving.wait(PATIENCE, stream=streams[2])
                assert_holds(result, values(count, 3 * step + source))
                sending.wait(PATIENCE, stream=streams[3])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    comm.synchronize()


@on_device_ranks(2, DIRECT)
def test_a_message_cannot_be_captured(comm):
    with new_stream() as stream:
        x = ready(values(SMALL))
        stream.begin_capture()
        try:
            for call in (comm.isend, lambda _, peer, stream: comm.irecv(peer, stream=stream)):
                with pytest.raises(BufferError, match="captured"):
                    call(x, 1 - comm.rank, stream=stream)
            with stream, pytest.raises(BufferError, match="captured"):
                comm.isend(x, 1 - comm.rank)
        finally:
            stream.end_capture()
    assert_holds(passed_on(comm, x), values(SMALL))


@on_device_ranks(2, DIRECT, devices=DEVICES)
def test_a_message_does_not_invalidate_another_threads_capture(comm, devices):
    with new_stream(comm, devices) as stream:
        x, out = ready(values(LARGE, comm.rank)), ready(np.zeros(LARGE, "f4"))
        passed_on(comm, x, out=out)
        begun, may_end, ended = threading.Event(), threading.Event(), []

        def capture():
            use_device(stream.device_id)
            driver("cuStreamBeginCapture", stream.ptr, global_mode())
            begun.set()
            may_end.wait(PATIENCE)
            ended.append(driver("cuStreamEndCapture", stream.ptr))

        thread = threading.Thread(target=capture)
        thread.start()
        begun.wait(PATIENCE)
        try:
            passed_on(comm, x, out=out)
        finally:
            may_end.set()
            thread.join()
        assert ended, "the capture was invalidated"
        driver("cuGraphDestroy", ended[0])
        assert_holds(out, values(LARGE, 1 - comm.rank))


def global_mode():
    from cuda.bindings.driver import CUstreamCaptureMode

    return CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


@on_device_ranks(2, DIRECT, arrived=[True, False])
def test_small_messages_on_a_freed_communicator_give_their_credit_back(comm, arrived):
    x, short_lived = put(values(THROUGH_HOST // 4), "cupy"), comm.dup()
    if comm.rank == 1 and not arrived:
        short_lived.free()
    comm.barrier()
    for _ in range(30 if comm.rank == 0 else 0):
        short_lived.send(x, 1)
    comm.sendrecv(None, dest=1 - comm.rank, source=1 - comm.rank)
    short_lived.free()
    comm.sendrecv(None, dest=1 - comm.rank, source=1 - comm.rank)
    for _ in range(30 if comm.rank == 0 else 0):
        comm.send(bytes(THROUGH_HOST), 1, timeout=PATIENCE)
    comm.barrier()
    for _ in range(30 if comm.rank == 1 else 0):
        comm.recv(0)


@on_device_ranks(2, arrived=[True, False])
def test_a_large_send_to_a_freed_communicator_succeeds(comm, arrived):
    x, short_lived = put(values(LARGE), "cupy"), comm.dup()
    if comm.rank == 1 and not arrived:
        short_lived.free()
    comm.barrier()
    request = short_lived.isend(x, 1) if comm.rank == 0 else None
    comm.sendrecv(None, dest=1 - comm.rank, source=1 - comm.rank)
    short_lived.free()
    assert comm.rank == 1 or request.wait(PATIENCE) is None
    comm.barrier()


@on_device_ranks(2, DIRECT)
def test_a_send_of_a_snapshot_does_not_keep_its_freed_communicator(comm):
    x, short_lived = ready(values(SMALL)), comm.dup()
    team = weakref.ref(short_lived._team)
    with new_stream() as stream:
        short_lived.send(x, 1 - comm.rank, stream=stream)  # which nobody receives
        short_lived.free()
        gc.collect()
        assert team() is None
        stream.synchronize()
    comm.barrier()
