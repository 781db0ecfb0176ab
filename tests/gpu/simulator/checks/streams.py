"""When work runs. Each check runs in a process that has not yet used CUDA."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from support import simulator

from .tools import (
    LEGACY,
    OK,
    PER_THREAD,
    SIZE,
    allocate,
    cu,
    download,
    mark,
    new_stream,
    peek,
    pinned,
    status,
    upload,
    use_device,
)


def check_work_waits_for_a_synchronisation_of_its_own_stream():
    use_device()
    source, target, first, second = upload(b"\7"), pinned(), new_stream(), new_stream()
    cu.MemcpyAsync(target, source, 1, first)
    cu.StreamSynchronize(second)
    cu.StreamSynchronize(LEGACY)
    assert peek(target) == 0
    cu.StreamSynchronize(first)
    assert peek(target) == 7


def check_the_first_queries_are_not_ready():
    use_device()
    stream, event = new_stream(), cu.EventCreate(0)
    assert status.StreamQuery(stream) == status.EventQuery(event) == OK
    for query in [lambda: status.StreamQuery(stream), lambda: status.EventQuery(event)] * 2:
        has_run = mark(stream)
        cu.EventRecord(event, stream)
        answers = [(query(), has_run()) for _ in range(3)]
        assert answers == [("NOT_READY", False), ("NOT_READY", False), (OK, True)]


def check_an_event_captures_only_earlier_work():
    use_device(1)
    producer, event = new_stream(), cu.EventCreate(0)
    earlier = mark(producer)
    cu.EventRecord(event, producer)
    later = mark(producer)
    use_device(0)
    consumer = new_stream()
    cu.StreamWaitEvent(consumer, event, 0)
    cu.EventRecord(event, producer)
    assert not earlier()
    cu.StreamSynchronize(consumer)
    assert earlier() and not later()
    cu.EventSynchronize(event)
    assert later()


def check_default_streams():
    context = use_device()
    blocking, other, independent = new_stream(True), new_stream(True), new_stream()
    for first, second, is_ordered in [
        (0, LEGACY, True),
        (LEGACY, blocking, True),
        (blocking, 0, True),
        (PER_THREAD, LEGACY, True),
        (LEGACY, PER_THREAD, True),
        (PER_THREAD, blocking, False),
        (blocking, other, False),
        (LEGACY, independent, False),
        (independent, LEGACY, False),
    ]:
        has_run = mark(first)
        mark(second)
        cu.StreamSynchronize(second)
        assert has_run() == is_ordered, (first, second)
        cu.CtxSynchronize()
        assert has_run()

    has_run = mark(PER_THREAD)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(status.StreamSynchronize, PER_THREAD).result() == "INVALID_CONTEXT"
        thread.submit(cu.CtxSetCurrent, context)
        thread.submit(cu.StreamSynchronize, PER_THREAD).result()
    assert not has_run()


def check_pageable_and_pinned_copies():
    use_device()
    stream, address, locked = new_stream(), allocate(2), pinned(1)
    own = ctypes.create_string_buffer(b"\1\1")
    pageable = ctypes.addressof(own)
    cu.MemcpyAsync(address, pageable, 1, stream)
    cu.MemcpyAsync(address + 1, locked, 1, stream)
    ctypes.memset(pageable, 2, 1)
    ctypes.memset(locked, 2, 1)
    earlier = mark(stream)
    cu.MemcpyAsync(pageable, address, 2, stream)
    assert earlier() and own.value == b"\2\1"
    cu.StreamSynchronize(stream)
    assert own.value == b"\1\2"
    cu.MemcpyAsync(locked, pageable, 1, stream)
    assert peek(locked) == 1


def check_destroyed_handles():
    use_device()
    stream, event = new_stream(), cu.EventCreate(0)
    has_run = mark(stream)
    cu.EventRecord(event, stream)
    cu.StreamDestroy(stream)
    cu.EventSynchronize(event)
    assert has_run()
    cu.EventDestroy(event)
    assert {
        status.StreamQuery(stream),
        status.StreamDestroy(stream),
        status.StreamDestroy(LEGACY),
        status.StreamQuery(12345),
        status.EventQuery(event),
        status.EventDestroy(event),
        status.StreamWaitEvent(0, event, 0),
    } == {"INVALID_HANDLE"}


def check_a_host_function_wakes_a_sleeper():
    use_device()
    stream, called, seen = new_stream(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def function(_):
        seen.extend([earlier(), later(), status.StreamQuery(stream)])
        called.set()

    launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(
        int(cu.GetProcAddress(b"cuLaunchHostFunc", 12000, 0)[0])
    )
    with simulator.Hold(stream):
        earlier = mark(stream)
        assert launch(int(stream), function, None) == 0
        later = mark(stream)
        assert not called.wait(0.02)
    assert called.wait(20) and seen == [True, False, "NOT_PERMITTED"]
    cu.StreamSynchronize(stream)
    assert later()


def check_holds():
    use_device()
    held, follower, free, event = new_stream(), new_stream(), new_stream(), cu.EventCreate(0)
    hold = simulator.Hold(held)
    has_run = mark(held)
    cu.EventRecord(event, held)
    cu.StreamWaitEvent(follower, event, 0)
    assert {status.StreamQuery(follower) for _ in range(10)} == {"NOT_READY"}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(cu.StreamSynchronize, follower)
        mark(free)
        cu.StreamSynchronize(free)
        time.sleep(0.02)
        assert not waiting.done() and not has_run()
        hold.release()
    assert has_run()
    start = time.monotonic()
    simulator.Hold(held, seconds=0.03)
    cu.StreamSynchronize(held)
    assert time.monotonic() - start >= 0.03


def check_many_threads():
    def work(value):
        use_device(value % 2)
        for _ in range(100):
            stream, first, second = new_stream(blocking=True), allocate(), allocate()
            cu.MemsetD8Async(first, value, SIZE, stream)
            cu.MemcpyAsync(second, first, SIZE, stream)
            cu.StreamDestroy(stream)
            assert download(second) == bytes([value]) * SIZE
            cu.MemFree(first)
            cu.MemFree(second)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert simulator.statistics().allocations == simulator.statistics().streams == 0
