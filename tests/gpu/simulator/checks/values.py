"""Streams that wait for and write words. Each check runs in a process that has not used CUDA."""

import ctypes
import os
import time

from cuda.bindings import driver
from support import simulator

from .tools import OK, SIZE, comes_true, cu, mark, new_stream, pinned, status, use_device

AT_LEAST, EQUAL, AND, NOR = range(4)
PORTABLE_AND_MAPPED = 3


def halves(address):
    return (ctypes.c_uint32 * 16).from_address(address)


def shared_segment():
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    private, remove = 0, 0
    segment = libc.shmget(private, ctypes.c_size_t(SIZE), 0o600)
    address = libc.shmat(segment, None, 0)
    assert libc.shmctl(segment, remove, None) == 0
    return address


def check_a_write_happens_by_itself_and_hurries_only_earlier_work():
    use_device()
    stream, flags = new_stream(), pinned()
    unrelated = mark(new_stream())
    with simulator.Hold(stream):
        earlier = mark(stream)
        cu.StreamWriteValue32(stream, flags + 8, 7, 0)
        cu.StreamWriteValue64(stream, flags, 2 << 32 | 1, 0)
        later = mark(stream)
        time.sleep(0.02)
        assert not any(halves(flags))
    assert comes_true(lambda: halves(flags)[:4] == [1, 2, 7, 0])
    assert earlier() and not later() and not unrelated()


def check_comparisons_of_waits():
    use_device()
    for bits, comparison, value, blocking, releasing in [
        (32, AT_LEAST, 5, 1 << 32 | 4, 6),
        (32, AT_LEAST, 2**32 - 1, 2**32 - 2, 0),
        (64, AT_LEAST, 1, 0, 1 << 32),
        (64, AT_LEAST, 1, 2**64 - 1, 1),
        (32, EQUAL, 5, 6, 1 << 32 | 5),
        (64, EQUAL, 5, 1 << 32 | 5, 5),
        (32, AND, 6, 9, 2),
        (32, NOR, 1, 2**32 - 2, 2**32 - 4),
    ]:
        stream, flag = new_stream(), pinned()
        word = ctypes.c_uint64.from_address(flag)
        word.value = blocking
        getattr(cu, f"StreamWaitValue{bits}")(stream, flag, value, comparison)
        assert {status.StreamQuery(stream) for _ in range(5)} == {"NOT_READY"}
        word.value = releasing
        assert status.StreamQuery(stream) == OK


def check_words_must_be_aligned_and_known_to_the_driver():
    use_device()
    own, flag = ctypes.c_uint64(), pinned()
    assert {
        status.StreamWaitValue32(0, ctypes.addressof(own), 0, 0),
        status.StreamWriteValue32(0, cu.MemAllocManaged(8, 1), 0, 0),
        status.StreamWaitValue64(0, flag + 4, 0, 0),
        status.StreamWriteValue32(0, flag + SIZE, 0, 0),
        status.StreamWriteValue32(0, flag, 0, 2),
    } == {"INVALID_VALUE"}


def check_a_batch_runs_in_order():
    use_device()
    flags, kinds = pinned(), driver.CUstreamBatchMemOpType
    wait, write = driver.CUstreamBatchMemOpParams(), driver.CUstreamBatchMemOpParams()
    wait.waitValue.operation = kinds.CU_STREAM_MEM_OP_WAIT_VALUE_64
    wait.waitValue.address, wait.waitValue.value64 = flags, 1
    write.writeValue.operation = kinds.CU_STREAM_MEM_OP_WRITE_VALUE_32
    write.writeValue.address, write.writeValue.value = flags + 8, 9
    cu.StreamBatchMemOp(new_stream(), 2, [wait, write], 0)
    time.sleep(0.02)
    assert halves(flags)[2] == 0
    halves(flags)[1] = 1
    assert comes_true(lambda: halves(flags)[2] == 9)


def check_flags_order_the_streams_of_two_processes():
    address, rounds = shared_segment(), 200
    child = os.fork()
    use_device()
    cu.MemHostRegister(address, SIZE, PORTABLE_AND_MAPPED)
    flags, stream = int(cu.MemHostGetDevicePointer(address, 0)), new_stream()
    ours, theirs = (flags, flags + 8) if child else (flags + 8, flags)
    for turn in range(1, rounds + 1):
        cu.StreamWaitValue64(stream, theirs, turn, AT_LEAST)
        cu.StreamWriteValue32(stream, ours, turn + bool(child), 0)
    if not child:
        os._exit(not comes_true(lambda: halves(address)[2] == rounds))
    time.sleep(0.02)
    assert not any(halves(address))
    halves(address)[0] = 1
    assert comes_true(lambda: halves(address)[:3] == [rounds + 1, 0, rounds])
    assert os.waitpid(child, 0)[1] == 0


def check_a_ruined_context_runs_nothing_more():
    use_device()
    stream, event, flags = new_stream(), cu.EventCreate(0), pinned()
    cu.StreamWaitValue32(stream, flags, 1, AT_LEAST)
    cu.MemsetD8Async(flags + 8, 1, 1, stream)
    cu.StreamWriteValue32(stream, flags + 4, 1, 0)
    cu.EventRecord(event, stream)
    simulator.ruin_context()
    halves(flags)[0] = 1
    answers = status.EventQuery(event), status.StreamSynchronize(stream), status.MemAlloc(8)
    time.sleep(0.02)
    assert set(answers) == {"ILLEGAL_ADDRESS"} and halves(flags)[1:3] == [0, 0]


def check_calls_are_counted():
    use_device()
    flag = pinned()
    before = simulator.calls()
    simulator.Hold(0)
    for _ in range(2):
        cu.StreamWriteValue32(0, flag, 1, 0)
    status.MemAlloc(0)
    assert simulator.calls() - before == {"cuStreamWriteValue32": 2, "cuMemAlloc": 1}
