"""Asks the CUDA driver what its documentation leaves open, and prints a line for each answer.

It runs on two ranks that share a device. Rank 0 asks, and rank 1 lends it memory to map.
"""

import contextlib
import ctypes
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver

import ucomm
from bench.gpu.driver_answers import ASSUMED, UNASKED
from bench.gpu.machine import is_simulated

MIB = 1 << 20
STREAMS = 40  # more than a GPU has queues
SUCCESS = driver.CUresult.CUDA_SUCCESS
ATTRIBUTE, MODE = driver.CUpointer_attribute, driver.CUstreamCaptureMode

Answers = Iterator[tuple[str, object]]


def call(name: str, *arguments: object) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != SUCCESS:
        raise RuntimeError(f"{name}: {status.name}")
    return results[0] if results else None


def works(outcome: tuple[Any, ...]) -> bool:
    """Drivers differ in the status with which they refuse."""
    return bool(outcome[0] == SUCCESS)


def allocate(nbytes: int = 8 * MIB) -> int:
    return int(call("cuMemAlloc", nbytes))


def export(pointer: int) -> bytes:
    handle = call("cuIpcGetMemHandle", pointer)
    return ctypes.string_at(handle.getPtr(), 64)


def try_to_open(exported: bytes) -> tuple[Any, ...]:
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, 64)
    return driver.cuIpcOpenMemHandle(handle, 1)


def opened(exported: bytes) -> int:
    status, pointer = try_to_open(exported)
    if status != SUCCESS:
        raise RuntimeError(f"cuIpcOpenMemHandle: {status.name}")
    return int(pointer)


def lend() -> dict[str, Any]:
    """On rank 1: the handles of its memory."""
    whole, first, second, freed = allocate(), allocate(512), allocate(512), allocate()
    lent: dict[str, Any] = {"whole": export(whole), "inner": export(whole + 4096)}
    lent["small"] = export(first), export(second), second - first
    lent["spare"] = [export(allocate()) for _ in range(6)]
    lent["sizes"] = {mebibytes: export(allocate(mebibytes * MIB)) for mebibytes in (2, 64, 1024)}
    lent["stale"] = export(freed)
    call("cuMemFree", freed)
    return lent


def _mapped_by_hand() -> int:
    """As PyTorch's expandable segments are."""
    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    address = call("cuMemAddressReserve", 2 * MIB, 0, 0, 0)
    call("cuMemMap", address, 2 * MIB, 0, call("cuMemCreate", 2 * MIB, kind, 0), 0)
    return int(address)


def about_exporting(lent: dict[str, Any]) -> Answers:
    stream = call("cuStreamCreate", 1)
    memory = {
        "plain": allocate(),
        "inner": allocate() + 4096,
        "small": allocate(512),
        "pool": int(call("cuMemAllocAsync", 4 * MIB, stream)),
        "managed": int(call("cuMemAllocManaged", 4 * MIB, 1)),
        "pinned": int(call("cuMemAllocHost", 4096)),
    }
    call("cuStreamSynchronize", stream)
    try:
        memory["hand-mapped"] = _mapped_by_hand()
    except RuntimeError:  # as on the simulated driver
        yield "hand-mapped memory can be exported", UNASKED
        yield "hand-mapped memory's attribute agrees", UNASKED
    for kind, pointer in memory.items():
        is_exported = works(driver.cuIpcGetMemHandle(pointer))
        capable = ATTRIBUTE.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        status, claim = driver.cuPointerGetAttribute(capable, pointer)
        yield f"{kind} memory can be exported", is_exported
        yield f"{kind} memory's attribute agrees", bool(status == SUCCESS and claim) == is_exported


def about_opening(lent: dict[str, Any]) -> Answers:
    yield "a process can open its own handle", works(try_to_open(export(allocate())))
    mapping = opened(lent["whole"])
    again, inner = (try_to_open(lent[name]) for name in ("whole", "inner"))
    yield "a second open gives the same address", works(again) and int(again[1]) == mapping
    yield "an inner address's handle opens at the base", works(inner) and int(inner[1]) == mapping
    closes = sum(works(driver.cuIpcCloseMemHandle(mapping)) for _ in range(4))
    yield "closes that three opens allow", closes
    first, second, distance = lent["small"]
    yield "two small allocations share a mapping", opened(second) - opened(first) == distance
    yield "a freed allocation's handle opens", works(try_to_open(lent["stale"]))


def about_freeing(lent: dict[str, Any]) -> Answers:
    number, old = ATTRIBUTE.CU_POINTER_ATTRIBUTE_BUFFER_ID, allocate()
    old_number, old_handle = call("cuPointerGetAttribute", number, old), export(old)
    call("cuMemFree", old)
    yield "freed memory has a buffer id", works(driver.cuPointerGetAttribute(number, old))
    new = allocate()
    yield "the next allocation has the same address", new == old
    new_number = call("cuPointerGetAttribute", number, new)
    yield "the next allocation has the same buffer id", new_number == old_number
    yield "the next allocation has the same handle", export(new) == old_handle


def about_costs(lent: dict[str, Any]) -> Answers:
    for mebibytes, handle in lent["sizes"].items():
        start = time.perf_counter()
        mapping = opened(handle)
        middle = time.perf_counter()
        call("cuIpcCloseMemHandle", mapping)
        times = f"{1e6 * (middle - start):.0f} and {1e6 * (time.perf_counter() - middle):.0f} µs"
        yield f"opening and closing {mebibytes} MiB take", UNASKED if is_simulated() else times


def _started(function: Callable[[], object], is_relaxed: bool = False) -> threading.Thread:
    context = call("cuCtxGetCurrent")

    def run() -> None:
        call("cuCtxSetCurrent", context)
        if is_relaxed:
            call("cuThreadExchangeStreamCaptureMode", MODE.CU_STREAM_CAPTURE_MODE_RELAXED)
        function()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


@contextlib.contextmanager
def _waiting(stream: Any, flag: int, scratch: int) -> Iterator[None]:
    """The stream waits for a flag in host memory, with work behind that."""
    word = ctypes.c_uint32.from_address(flag)
    word.value = 0
    call("cuStreamWaitValue32", stream, flag, 1, 0)
    call("cuMemsetD8Async", scratch, 0, 64, stream)
    try:
        yield
    finally:
        word.value = 1
        call("cuStreamSynchronize", stream)


def _patience(question: str, answer: str) -> float:
    """Seconds. Waiting is what takes the time, so it is short where it is expected to be vain."""
    return 0.2 if ASSUMED.get(question) == answer else 3


def about_waiting_streams(lent: dict[str, Any]) -> Answers:
    from ucomm.core.cuda import nvrtc

    stream, *others = (call("cuStreamCreate", 1) for _ in range(1 + STREAMS))
    flag, scratch, spare = int(call("cuMemHostAlloc", 64, 3)), allocate(), allocate()
    mapping, pages = opened(lent["spare"][0]), mmap.mmap(-1, 1 << 16)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    kinds, device = driver.CUdevice_attribute, call("cuCtxGetDevice")
    major = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    source = 'extern "C" __global__ void nothing() {}'
    image = nvrtc.compile_source(source, nvrtc.architecture_for((major, minor)))
    for each in stream, *others:
        call("cuMemsetD8Async", scratch, 0, 64, each)
    call("cuCtxSynchronize")

    for name, function in {
        "an export": lambda: export(scratch),
        "an open": lambda: opened(lent["spare"][1]),
        "a close": lambda: call("cuIpcCloseMemHandle", mapping),
        "an allocation": allocate,
        "a free": lambda: call("cuMemFree", spare),
        "a registration": lambda: call("cuMemHostRegister", address, len(pages), 0),
        "ending a registration": lambda: call("cuMemHostUnregister", address),
        "loading a kernel": lambda: driver.cuModuleGetFunction(
            call("cuModuleLoadData", image), b"nothing"
        ),
    }.items():
        question = f"while a stream waits, {name} blocks"
        with _waiting(stream, flag, scratch):
            thread = _started(function)
            thread.join(_patience(question, "yes"))
            yield question, thread.is_alive()
        thread.join()

    question = "a waiting stream holds up others"
    with _waiting(stream, flag, scratch):
        for each in others:
            call("cuMemsetD8Async", scratch + 64, 0, 64, each)
        deadline = time.monotonic() + _patience(question, "yes")
        while others and time.monotonic() < deadline:
            others = [each for each in others if not works(driver.cuStreamQuery(each))]
        yield question, bool(others)
        yield f"of {STREAMS} others it holds up", len(others)
    call("cuCtxSynchronize")


def about_captures(lent: dict[str, Any]) -> Answers:
    stream, other, own = call("cuStreamCreate", 1), call("cuStreamCreate", 1), allocate()
    event = call("cuEventCreate", 2)
    call("cuEventRecord", event, other)
    for is_relaxed in False, True:
        fresh, mapping = lent["spare"][2 + is_relaxed], opened(lent["spare"][4 + is_relaxed])
        for name, function in {
            "export": lambda: driver.cuIpcGetMemHandle(own),
            "open": lambda fresh=fresh: try_to_open(fresh),
            "close": lambda mapping=mapping: driver.cuIpcCloseMemHandle(mapping),
            "event query": lambda: driver.cuEventQuery(event),
        }.items():
            call("cuStreamBeginCapture", stream, MODE.CU_STREAM_CAPTURE_MODE_GLOBAL)
            _started(function, is_relaxed).join()
            whose = "a relaxed thread's" if is_relaxed else "another thread's"
            yield f"{whose} {name} breaks a capture", not works(driver.cuStreamEndCapture(stream))


TOPICS = [
    about_exporting,
    about_opening,
    about_freeing,
    about_costs,
    about_waiting_streams,
    about_captures,
]


def main() -> None:
    comm = ucomm.world()
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
    lent = comm.bcast(lend() if comm.rank == 1 else None, root=1)
    for topic in TOPICS if comm.rank == 0 else ():
        try:
            for question, answer in topic(lent):
                text = {True: "yes", False: "no"}[answer] if isinstance(answer, bool) else answer
                print(f"? {question}: {text}", flush=True)
        except RuntimeError as error:  # itself an answer; the questions after it go without
            print(f"{topic.__name__} has ended early: {error}", flush=True)
    comm.barrier()


if __name__ == "__main__":
    main()
