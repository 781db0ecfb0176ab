"""Captures, graphs and user objects. Each check runs in a process that has not yet used CUDA."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver
from support import simulator

from .launches import images, kernel, launch, reduction
from .tools import (
    LEGACY,
    OK,
    SIZE,
    allocate,
    comes_true,
    cu,
    mark,
    new_stream,
    peek,
    pinned,
    status,
    use_device,
)

GLOBAL, THREAD_LOCAL, RELAXED = map(driver.CUstreamCaptureMode, range(3))
NONE, ACTIVE, INVALID = map(driver.CUstreamCaptureStatus, range(3))
UNSUPPORTED, INVALIDATED = "STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED"
EXTERNAL = MOVE = NO_DESTRUCTOR_SYNC = 1
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def call(name, *arguments):
    """Call a function as it was in CUDA 12.0, with arguments as C takes them."""
    address = int(cu.GetProcAddress(name.encode(), 12000, 0)[0])
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))(address)(*arguments)


def capturing(mode=RELAXED, blocking=False):
    stream = new_stream(blocking)
    cu.StreamBeginCapture(stream, mode)
    return stream


def instantiate(stream):
    graph = cu.StreamEndCapture(stream)
    executable = cu.GraphInstantiate(graph, 0)
    cu.GraphDestroy(graph)
    return executable


def recorded(stream):
    event = cu.EventCreate(0)
    cu.EventRecord(event, stream)
    return event


def follow(follower, leader):
    cu.StreamWaitEvent(follower, recorded(leader), 0)


def check_a_graph_replays_every_kind_of_work():
    use_device()
    function, on_device, host, seen = kernel("reduce_sum_float32"), allocate(), pinned(), []
    pageable, value = np.zeros(1, "f4"), ctypes.c_float.from_address(host)
    note = HostFunction(lambda _: seen.append(value.value))
    stream = capturing(GLOBAL)
    cu.StreamWaitValue32(stream, host + 8, 1, 0)
    cu.MemsetD8Async(host + 8, 0, 4, stream)
    cu.MemcpyAsync(on_device, pageable.ctypes.data, 4, stream)
    assert launch(function, reduction(host, 1, host, on_device), stream) == OK
    assert call("cuLaunchHostFunc", int(stream), note, None) == 0
    cu.StreamWriteValue32(stream, host + 12, 1, 0)
    executable = instantiate(stream)
    cu.StreamSynchronize(stream)
    for pageable[0] in 3, 4:
        ctypes.memset(host + 12, 0, 1)
        cu.GraphLaunch(executable, stream)
        time.sleep(0.02)
        assert peek(host + 12) == 0
        ctypes.memset(host + 8, 1, 1)
        assert comes_true(lambda: peek(host + 12))
    assert seen == [3, 7]


def check_launches_are_lazy_and_follow_each_other():
    use_device()
    stream, first, second = capturing(), new_stream(), new_stream()
    has_run = mark(stream)
    executable = instantiate(stream)
    earlier = mark(first)
    cu.GraphLaunch(executable, first)
    cu.GraphLaunch(executable, second)
    cu.GraphExecDestroy(executable)
    time.sleep(0.02)
    assert not has_run()
    cu.StreamSynchronize(second)
    assert has_run() and earlier()
    assert status.GraphLaunch(executable, first) == "INVALID_VALUE"


def check_branches_are_independent_until_joined():
    use_device()
    flags, origin, branch = pinned(), capturing(), new_stream()
    before_fork = mark(origin)
    follow(branch, origin)
    assert cu.StreamIsCapturing(branch) == ACTIVE
    cu.StreamWaitValue32(origin, flags, 1, 0)
    cu.StreamWriteValue32(branch, flags + 4, 1, 0)
    late = mark(branch)
    follow(origin, branch)
    executable = instantiate(origin)
    assert cu.StreamIsCapturing(branch) == NONE
    cu.GraphLaunch(executable, origin)
    assert comes_true(lambda: peek(flags + 4)) and before_fork() and not late()
    ctypes.memset(flags, 1, 1)
    cu.StreamSynchronize(origin)
    assert late()


def check_external_events_cross_a_graphs_edge():
    use_device()
    outside, stream = new_stream(), capturing()
    before, after = cu.EventCreate(0), cu.EventCreate(0)
    cu.StreamWaitEvent(stream, before, EXTERNAL)
    cu.EventRecordWithFlags(after, stream, EXTERNAL)
    executable = instantiate(stream)
    has_run = mark(outside)
    cu.EventRecord(before, outside)
    cu.GraphLaunch(executable, stream)
    cu.EventSynchronize(after)
    assert has_run()


def check_capture_information():
    use_device()
    first, second, branch = capturing(), capturing(), new_stream()
    follow(branch, first)
    follow(first, branch)
    ids = [int(cu.StreamGetCaptureInfo(stream)[1]) for stream in (first, branch, second)]
    assert ids[0] == ids[1] != ids[2]
    results = [ctypes.c_uint64() for _ in range(5)]
    assert call("cuStreamGetCaptureInfo", int(first), *map(ctypes.byref, results)) == 0
    graph = cu.StreamEndCapture(first)
    assert [result.value for result in results[:3]] == [ACTIVE, ids[0], int(graph)]


def check_capture_modes_say_who_may_make_unsafe_calls():
    context = use_device()
    event = recorded(new_stream())

    def query(mode):
        cu.CtxSetCurrent(context)
        previous = cu.ThreadExchangeStreamCaptureMode(mode)
        outcome = status.EventSynchronize(event)
        assert cu.ThreadExchangeStreamCaptureMode(previous) == mode
        return outcome

    forbidden = {(GLOBAL, GLOBAL, False)} | {
        (capture, thread, True)
        for capture in (GLOBAL, THREAD_LOCAL)
        for thread in (GLOBAL, THREAD_LOCAL)
    }
    with ThreadPoolExecutor(1) as other:
        for capture, thread, is_own in np.ndindex(3, 3, 2):
            stream, mode = capturing(type(GLOBAL)(capture)), type(GLOBAL)(thread)
            outcome = query(mode) if is_own else other.submit(query, mode).result()
            fails = (capture, thread, is_own) in forbidden
            expected = (UNSUPPORTED, INVALIDATED) if fails else (OK, OK)
            assert (outcome, status.StreamEndCapture(stream)) == expected


def check_unsafe_calls_invalidate_a_capture():
    use_device()
    other, address, host, own = new_stream(), allocate(), pinned(), np.zeros(SIZE)
    event, handle = recorded(other), cu.IpcGetMemHandle(address)
    for name, *arguments in [
        ("EventQuery", event),
        ("StreamQuery", other),
        ("StreamSynchronize", other),
        ("MemAlloc", 8),
        ("MemAllocAsync", 8, other),
        ("MemFree", address),
        ("MemHostAlloc", 8, 0),
        ("MemFreeHost", host),
        ("MemHostRegister", own.ctypes.data, SIZE, 0),
        ("MemcpyDtoH", host, address, 8),
        ("IpcGetMemHandle", address),
        ("IpcOpenMemHandle", handle, 1),
        ("IpcCloseMemHandle", address),
        ("ModuleLoadData", images["sm_90"]),
    ]:
        stream = capturing(GLOBAL)
        assert getattr(status, name)(*arguments) == UNSUPPORTED, name
        assert cu.StreamIsCapturing(stream) == INVALID
        assert status.MemsetD8Async(address, 0, 1, stream) == INVALIDATED
        assert status.StreamEndCapture(stream) == INVALIDATED
        cu.MemsetD8Async(address, 0, 1, stream)


def check_what_even_a_relaxed_capture_forbids():
    use_device()

    def wait_for(leader):
        return lambda stream: status.StreamWaitEvent(stream, recorded(leader), 0)

    def end_on_a_branch(stream):
        follow(branch := new_stream(), stream)
        return status.StreamEndCapture(branch)

    for action, expected in [
        (status.StreamQuery, UNSUPPORTED),
        (status.StreamSynchronize, UNSUPPORTED),
        (lambda _: status.CtxSynchronize(), UNSUPPORTED),
        (lambda stream: status.EventQuery(recorded(stream)), "CAPTURED_EVENT"),
        (lambda stream: status.EventSynchronize(recorded(stream)), "CAPTURED_EVENT"),
        (wait_for(new_stream()), "STREAM_CAPTURE_ISOLATION"),
        (lambda stream: wait_for(capturing())(stream), "STREAM_CAPTURE_MERGE"),
        (lambda stream: wait_for(stream)(LEGACY), "STREAM_CAPTURE_IMPLICIT"),
        (end_on_a_branch, "STREAM_CAPTURE_UNMATCHED"),
    ]:
        stream = capturing()
        assert (action(stream), status.StreamEndCapture(stream)) == (expected, INVALIDATED)


def check_a_capture_must_end_joined_and_on_its_thread():
    use_device()
    origin, branch = capturing(), new_stream()
    follow(branch, origin)
    follow(origin, branch)
    mark(branch)
    assert status.StreamBeginCapture(origin, GLOBAL) == "ILLEGAL_STATE"
    assert status.StreamEndCapture(origin) == "STREAM_CAPTURE_UNJOINED"
    assert status.StreamEndCapture(origin) == "ILLEGAL_STATE"
    with ThreadPoolExecutor(1) as thread:
        streams = [capturing(RELAXED), capturing(THREAD_LOCAL)]
        outcomes = list(thread.map(status.StreamEndCapture, streams))
    assert outcomes == [OK, "STREAM_CAPTURE_WRONG_THREAD"]


def check_a_blocking_streams_capture_shuts_the_legacy_stream():
    use_device()
    address = allocate()
    assert status.StreamBeginCapture(LEGACY, GLOBAL) == UNSUPPORTED
    capturing()
    cu.MemsetD8Async(address, 0, 1, LEGACY)
    stream = capturing(blocking=True)
    assert status.StreamIsCapturing(LEGACY) == "STREAM_CAPTURE_IMPLICIT"
    assert cu.StreamIsCapturing(stream) == ACTIVE
    assert status.MemsetD8Async(address, 0, 1, LEGACY) == "STREAM_CAPTURE_IMPLICIT"
    assert status.StreamEndCapture(stream) == INVALIDATED
    cu.MemsetD8Async(address, 0, 1, LEGACY)


def check_a_user_object_outlives_its_graph_executables_and_launches():
    use_device()
    seen, created = [], ctypes.c_void_p()
    destroy = HostFunction(lambda data: seen.append((data, status.MemAlloc(8))))

    def attach(stream, data):
        arguments = ctypes.byref(created), data, destroy, 2, NO_DESTRUCTOR_SYNC
        assert call("cuUserObjectCreate", *arguments) == 0
        cu.GraphRetainUserObject(cu.StreamGetCaptureInfo(stream)[2], created.value, 1, MOVE)
        cu.UserObjectRelease(created.value, 1)
        assert status.UserObjectRelease(created.value, 1) == "INVALID_VALUE"

    attach(stream := capturing(), 1)
    executable = instantiate(stream)
    with simulator.Hold(stream):
        cu.GraphLaunch(executable, stream)
        time.sleep(0.02)
        cu.GraphExecDestroy(executable)
        time.sleep(0.02)
        assert not seen
    assert comes_true(lambda: seen == [(1, "NOT_PERMITTED")])
    attach(stream := capturing(), 2)
    status.StreamQuery(stream)
    assert status.StreamEndCapture(stream) == INVALIDATED
    assert comes_true(lambda: seen[1:] == [(2, "NOT_PERMITTED")])
