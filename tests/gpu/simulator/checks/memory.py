"""Devices, contexts, memory and IPC. Each check runs in a process that has not yet used CUDA."""

import ctypes
import errno
import multiprocessing
import os
import uuid

from cuda.bindings import driver
from support import simulator

from .tools import (
    OK,
    SIZE,
    allocate,
    cu,
    download,
    exit_code,
    faults,
    mark,
    new_stream,
    peek,
    pinned,
    status,
    upload,
    use_device,
)


def attributes(address, *names):
    keys = [getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
    return [int(value) for value in cu.PointerGetAttributes(len(keys), keys, address)]


def check_visible_devices():
    def shows(setting, expected):
        os.environ["CUDA_VISIBLE_DEVICES"] = setting
        if not expected:
            return (status.Init(0), status.DeviceGetCount()) == ("NO_DEVICE", "NOT_INITIALIZED")
        cu.Init(0)
        found = [cu.DeviceGetUuid(device).bytes for device in range(cu.DeviceGetCount())]
        names = [f"GPU-{uuid.UUID(bytes=raw)}" for raw in found]
        return names == [simulator.UUIDS[board] for board in expected]

    first, second = simulator.UUIDS
    cases = {"": [], "-1": [], "1": [1], "1,0": [1, 0], "0,7,1": [0], second: [1]}
    for case in (cases | {f"{second[:8]},{first}": [1, 0]}).items():
        assert exit_code(lambda case=case: shows(*case)) == 0, case
    cu.Init(0)
    assert cu.DeviceGetCount() == 2 and status.DeviceGet(2) == "INVALID_DEVICE"
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
    keys = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}") for name in names]
    assert [cu.DeviceGetAttribute(key, 1) for key in keys] == [9, 0, 2]


def check_there_can_be_four_devices():
    os.environ |= {"SIMULATED_GPUS": "4", "CUDA_VISIBLE_DEVICES": "3,1,2,0"}
    for device, board in enumerate([3, 1, 2, 0]):
        use_device(device)
        name = f"GPU-{uuid.UUID(bytes=cu.DeviceGetUuid(device).bytes)}"
        assert name == simulator.ALL_UUIDS[board] and download(upload(b"4"), 1) == b"4"
    assert cu.DeviceGetCount() == 4


def check_an_address_is_reused_but_its_id_is_not():
    use_device()
    address = allocate()
    first_id = attributes(address, "BUFFER_ID")
    cu.MemFree(address)
    assert attributes(address, "BUFFER_ID") == [0]
    assert allocate() == address and attributes(address, "BUFFER_ID") not in ([0], first_id)


def check_calls_fail_once_the_driver_has_shut_down():
    libc, reports = ctypes.CDLL(None), os.pipe()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def report(_):
        os.write(reports[1], status.DevicePrimaryCtxGetState(0).encode() + b" ")

    def run_exit_handlers():
        libc["__cxa_atexit"](report, None, None)
        use_device()
        libc["__cxa_atexit"](report, None, None)
        libc.exit(0)

    assert exit_code(run_exit_handlers) == 0
    assert os.read(reports[0], 99).decode().split() == [OK, "DEINITIALIZED"]


def check_contexts():
    assert status.MemAlloc(8) == "NOT_INITIALIZED"
    cu.Init(0)
    assert cu.DevicePrimaryCtxGetState(0)[1] == 0 == simulator.statistics().contexts_created
    assert status.MemAlloc(8) == status.StreamQuery(0) == "INVALID_CONTEXT"
    assert status.CtxPopCurrent() == status.DevicePrimaryCtxRelease(0) == "INVALID_CONTEXT"
    first = use_device(0)
    address, stream = allocate(), new_stream()
    cu.CtxPushCurrent(cu.DevicePrimaryCtxRetain(1))
    assert int(cu.CtxGetDevice()) == 1
    assert status.EventRecord(cu.EventCreate(0), stream) == "INVALID_HANDLE"
    cu.CtxPopCurrent()
    assert int(cu.CtxGetCurrent()) == int(first)
    cu.DevicePrimaryCtxRelease(0)
    assert status.MemAlloc(8) == "CONTEXT_IS_DESTROYED"
    use_device(0)
    assert (status.MemFree(address), status.StreamQuery(stream)) == (
        "INVALID_VALUE",
        "INVALID_HANDLE",
    )
    assert simulator.statistics().contexts_created == 3


def check_forked_children_are_refused():
    use_device()
    assert exit_code(lambda: status.Init(0) == status.MemAlloc(8) == "NOT_INITIALIZED") == 0
    assert status.MemAlloc(8) == OK


def check_device_memory_is_out_of_the_cpus_reach():
    use_device()
    address = upload(b"data")
    assert faults(address)
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.write(os.pipe()[1], ctypes.c_void_p(address), 4) == -1
    assert ctypes.get_errno() == errno.EFAULT
    assert download(address, 4) == b"data"


def check_fresh_memory_is_garbage():
    use_device()
    cu.MemFree(upload(bytes(SIZE)))
    first, second = download(allocate()), download(allocate())
    assert 0 not in first and first != second


def check_pointer_attributes():
    use_device(0)
    context = int(use_device(1))
    names = "MEMORY_TYPE", "IS_MANAGED", "IS_LEGACY_CUDA_IPC_CAPABLE", "CONTEXT"
    own = ctypes.create_string_buffer(SIZE)
    registered = ctypes.addressof(own)
    assert attributes(registered, *names) == [0, 0, 0, 0]
    cu.MemHostRegister(registered, SIZE, 0)
    assert status.MemHostRegister(registered + 8, 8, 0) == "HOST_MEMORY_ALREADY_REGISTERED"
    for address, expected, is_hidden in [
        (allocate(), [2, 0, 1, context], True),
        (int(cu.MemAllocAsync(SIZE, 0)), [2, 0, 0, 0], True),
        (int(cu.MemAllocManaged(SIZE, 1)), [2, 1, 0, context], False),
        (pinned(), [1, 0, 0, context], False),
        (registered, [1, 0, 0, context], False),
    ]:
        assert attributes(address + 9, *names) == expected
        place = "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE", "DEVICE_POINTER"
        assert attributes(address + 9, *place) == [1, address, SIZE, address + 9]
        assert faults(address) == is_hidden
    cu.MemHostUnregister(registered)
    memory_type = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    assert status.PointerGetAttribute(memory_type, registered) == "INVALID_VALUE"


def check_bounds_and_frees():
    use_device()
    address, host, larger = allocate(), pinned(), allocate(2 * SIZE)
    refused = [
        status.MemAlloc(0),
        status.MemcpyAsync(address + 1, host, SIZE, 0),
        status.MemcpyAsync(larger, host, SIZE + 1, 0),
        status.MemsetD8Async(address + SIZE, 0, 1, 0),
        status.MemFree(address + 8),
        status.MemFree(host),
        status.MemFreeHost(address),
    ]
    cu.MemFree(address)
    cu.MemFreeHost(host)
    assert faults(host)
    refused += [status.MemFree(address), status.MemFreeHost(host)]
    refused += [status.MemcpyAsync(larger, address, 1, 0)]
    assert refused == ["INVALID_VALUE"] * len(refused)


def check_pooled_memory_lives_in_stream_order():
    use_device()
    owner, other = new_stream(), new_stream()
    address = cu.MemAllocAsync(SIZE, owner)
    cu.StreamSynchronize(owner)
    cu.MemsetD8Async(address, 1, SIZE, other)
    cu.MemFreeAsync(address, owner)
    assert status.MemFreeAsync(address, owner) == "INVALID_VALUE"
    cu.StreamSynchronize(owner)
    assert status.StreamSynchronize(other) == status.MemAlloc(8) == "ILLEGAL_ADDRESS"


def check_ipc_crosses_processes_and_leaves_nothing_behind():
    ours, theirs = multiprocessing.Pipe()

    def export():
        use_device(1)
        addresses = upload(b"theirs"), allocate()
        handles = [cu.IpcGetMemHandle(address) for address in addresses]
        assert status.IpcOpenMemHandle(handles[0], 1) == "INVALID_CONTEXT"
        assert status.IpcGetMemHandle(cu.MemAllocAsync(8, 0)) == "INVALID_VALUE"
        cu.MemFree(addresses[1])
        theirs.send([ctypes.string_at(handle.getPtr(), 64) for handle in handles])
        theirs.recv()
        theirs.send(download(addresses[0], 6))
        theirs.recv()

    owner = multiprocessing.get_context("fork").Process(target=export, daemon=True)
    owner.start()
    theirs.close()
    live, freed = driver.CUipcMemHandle(), driver.CUipcMemHandle()
    for handle, raw in zip((live, freed), ours.recv(), strict=True):
        ctypes.memmove(handle.getPtr(), raw, 64)
    use_device(0)
    assert status.IpcOpenMemHandle(freed, 1) == "INVALID_HANDLE"
    address = int(cu.IpcOpenMemHandle(live, 1))
    assert faults(address) and download(address, 6) == b"theirs"
    cu.MemcpyHtoD(address, b"ours  ", 6)
    cu.CtxSynchronize()
    ours.send(None)
    assert ours.recv() == b"ours  "
    with open(f"/proc/{owner.pid}/maps") as maps:
        shared = [line for line in maps if line.split()[1] == "rw-s"]
    assert shared and all("/memfd:" in line for line in shared)
    owner.kill()
    owner.join()
    cu.IpcCloseMemHandle(address)
    assert status.IpcOpenMemHandle(live, 1) == "INVALID_HANDLE"


def check_statistics():
    use_device()
    stream, first, second, host = new_stream(), allocate(), allocate(100), pinned(7)
    cu.EventCreate(0)
    cu.MemcpyAsync(first, host, 30, stream)
    cu.MemcpyAsync(second, first, 20, stream)
    cu.MemcpyAsync(host + 100, second, 10, stream)
    before = simulator.statistics()
    assert before == simulator.Statistics(
        30, 10, 20, 0, 2, SIZE + 100, SIZE + 100, 1, SIZE, 0, 0, 1, 1, 1, 0
    )
    has_run = mark(stream)
    cu.MemFree(first)
    assert has_run() and peek(host + 100) == 7
    cu.MemFreeHost(host)
    cu.CtxSynchronize()
    download(second, 1)
    change = simulator.statistics() - before
    assert (change.device_synchronizations, change.allocations, change.peak_bytes) == (4, -1, 0)
    simulator.reset_peak()
    assert simulator.statistics().peak_bytes == 100


def check_memory_limit_and_planned_failures():
    use_device()
    simulator.set_memory_limit(1000)
    address = allocate(600)
    assert cu.MemGetInfo() == [400, 1000] and status.MemAlloc(401) == "OUT_OF_MEMORY"
    cu.MemFree(address)
    simulator.fail("cuMemAlloc", driver.CUresult.CUDA_ERROR_UNKNOWN, nth=2)
    simulator.fail("cuMem", driver.CUresult.CUDA_ERROR_UNKNOWN)
    assert status.MemAllocManaged(8, 1) == OK
    assert [status.MemAlloc(500) for _ in range(3)] == [OK, "UNKNOWN", OK]
    assert simulator.cancel_failures() == 1
    assert cu.GetErrorName(driver.CUresult(2)) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert cu.GetErrorString(driver.CUresult(2)) == b"out of memory"
