"""``alloc``, buffer regions, and memory handles."""

import array
import gc
import os
import pickle
import signal
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support.ranks import assert_same, on_ranks, passed_on

import ucomm
from ucomm import BufferRegion


@on_ranks(2)
def test_alloc_gives_aligned_zeros_that_calls_take(comm):
    for shape, dtype in (5, "i1"), ((2, 300_000), np.float64), ((), "c8"), ((0, 3), bool):
        x = ucomm.alloc(shape, dtype)
        assert_same(x, np.zeros(shape, dtype))
        assert x.ctypes.data % 4096 == 0
        x[...] = 1
        assert_same(passed_on(comm, x, out=ucomm.alloc(shape, dtype)), np.ones(shape, dtype))


def test_allocated_memory_cannot_be_unmapped_under_its_array():
    owner = x = ucomm.alloc(5)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    with pytest.raises(BufferError):
        getattr(owner, "obj", owner).close()
    assert not x.any()


def test_allocated_memory_outlives_the_job_and_needs_none(python, unused_address):
    code = f"""
        import time, threading, ucomm
        before = ucomm.alloc(10**6)
        comm = ucomm.init(store="{unused_address}", rank=0, size=1)
        view = ucomm.alloc(10**6)[5:]
        comm.free()
        while threading.active_count() > 1:
            time.sleep(0.01)
        view += 1 + before[5:]
        print(view.sum())
    """
    assert python(code).succeed() == "999995.0\n"


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ((-1,), ValueError),
        (("3",), TypeError),
        ((1, object), TypeError),
        ((1, float, "gpu"), ValueError),
        ((2**52,), MemoryError),
    ],
)
def test_alloc_refuses(arguments, kind):
    with pytest.raises(kind):
        ucomm.alloc(*arguments)


GRID = np.arange(12.0).reshape(3, 4)
VIEWED = {
    "plain": GRID,
    "strided": GRID[::-1, ::2],
    "0-d": np.array(3, "i2"),
    "empty": np.empty((0, 2), "f4"),
    "swapped": GRID.astype(">f8"),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "dates": np.arange(3).astype("M8[s]"),
    "records": np.ones(2, "i4,f8"),
    "bytes": b"abc",
    "array": array.array("h", [1, 2]),
}


@pytest.mark.parametrize("name", VIEWED)
def test_a_region_gives_back_the_same_memory(name):
    obj = VIEWED[name]
    expected = obj if isinstance(obj, np.ndarray) else np.asarray(memoryview(obj))
    region = BufferRegion()
    region.populate_ptr(obj)
    view = np.asarray(region)
    assert_same(view, expected)
    assert (region.shape, region.dtype, region.is_cuda) == (view.shape, view.dtype, False)
    assert len(region) == (len(view) if view.ndim else 1)
    assert view.flags.writeable == (name != "bytes")
    assert region.ptr == (expected.ctypes.data if view.size else 0)
    assert np.shares_memory(view, expected) or not view.size
    assert not hasattr(region, "__cuda_array_interface__")
    assert_same(np.asarray(pickle.loads(pickle.dumps(region, 5))), expected)
    if name in ("swapped", "dates", "records"):
        with pytest.raises(BufferError, match="DLPack cannot"):
            np.from_dlpack(region)
    elif name != "bfloat16":
        assert_same(np.from_dlpack(region), expected)
        assert np.shares_memory(np.from_dlpack(region), expected) or not view.size


@pytest.mark.parametrize(
    "export",
    [np.asarray, memoryview, np.from_dlpack, BufferRegion, lambda region: region.__dlpack__()],
)
def test_exported_memory_cannot_be_freed_or_replaced(export):
    region = BufferRegion()
    region.alloc_host(10)
    assert (len(region), bytes(region)) == (10, bytes(10))
    exported = export(region)
    for call in region.free_host, lambda: region.alloc_host(1), lambda: region.populate_ptr(b""):
        with pytest.raises(BufferError, match="still in use"):
            call()
    del exported
    region.free_host()
    assert (len(region), region.ptr, region.shape) == (0, 0, (0,))


def test_a_view_keeps_what_its_region_looks_at():
    original = np.arange(3)
    gone, view = weakref.ref(original), np.from_dlpack(BufferRegion(original))
    del original
    gc.collect()
    assert view.tolist() == [0, 1, 2] and gone() is not None
    del view
    assert gone() is None


def test_a_region_refuses():
    region = BufferRegion(b"abc")
    for kind, call in [
        (TypeError, lambda: region.populate_ptr([1])),
        (TypeError, lambda: region.populate_cuda_ptr(b"")),
        (ValueError, lambda: region.alloc_host(-1)),
        (TypeError, lambda: region.alloc_host(1.0)),
        (BufferError, region.__dlpack__),
        (BufferError, lambda: region.__dlpack__(max_version=(1, 0), copy=True)),
    ]:
        with pytest.raises(kind):
            call()
    assert bytes(region) == b"abc"


def test_without_cuda_a_region_says_so(python):
    code = """
        import ucomm
        region = ucomm.BufferRegion()
        for call in lambda: region.alloc_cuda(4), region.free_cuda:
            try:
                call()
            except ValueError as error:
                print("no CUDA" in str(error))
    """
    assert python(code, env={"CUDA_VISIBLE_DEVICES": ""}).succeed() == "True\n" * 2


@on_ranks(2)
def test_calls_take_regions_and_count_as_using_them(comm):
    out = BufferRegion(np.zeros((3, 2)))
    request = comm.irecv(1 - comm.rank, out=out)
    comm.barrier()
    with pytest.raises(BufferError, match="still in use"):
        out.free_host()
    comm.barrier()
    comm.send(BufferRegion(GRID[:, ::2]), 1 - comm.rank)
    assert request.wait() is out
    assert_same(comm.allreduce(out), 2 * GRID[:, ::2])
    assert_same(np.asarray(passed_on(comm, {"nested": out})["nested"]), GRID[:, ::2])
    with pytest.raises(ValueError, match="read-only"):
        comm.recv(out=BufferRegion(b"abc"))
    out.free_host()


OWNER = """
    import numpy as np, ucomm.core
    array = np.arange(500_000)
    with ucomm.core.MemoryHandle(array) as handle:
        print(handle.pack().hex(), flush=True)
        input()
    print(array[:4], array[-1])
"""
USER = """
    import os, signal, sys, numpy as np, ucomm.core
    key = ucomm.core.RemoteKey(bytes.fromhex(sys.argv[1]))
    x = np.arange(500_000)
"""


def test_a_remote_key_works_with_no_communicator(python, transport):
    owner = python(OWNER, env=transport)
    code = """
    assert key.nbytes == x.nbytes and np.array_equal(key.get(np.empty_like(x)), x)
    key.iput(-x).wait()
    key.put(x[10:14:2], 8)
    spaced = np.zeros(6, int)
    assert key.iget(spaced[::2]).wait().tolist() == [0, 10, 12] and not spaced[1::2].any()
    for offset in -1, key.nbytes - 7:
        try:
            key.put(x[:1], offset)
        except ValueError as error:
            print("outside" in str(error))
    """
    packed = owner.read_until(b"\n").decode()
    assert python(USER + code, packed, env=transport).succeed() == "True\n" * 2
    assert owner.finish(b"\n").out == "[ 0 10 12 -3] -499999\n" and owner.err == ""


def test_a_key_whose_owner_dies_raises(python, transport):
    owner = python(OWNER, env=transport)
    code = """
    print(key.get(x)[1], flush=True)
    while True:
        key.put(x)
        key.get(x)
    """
    user = python(USER + code, owner.read_until(b"\n").decode(), env=transport)
    user.read_until(b"1\n")
    owner.kill()
    owner.wait()
    assert "TransportError" in user.finish().err.splitlines()[-1]


def test_a_closed_handle_refuses_its_keys(python, transport):
    code = """
        import numpy as np, ucomm.core
        array = np.zeros(100_000)
        with ucomm.core.MemoryHandle(array) as handle:
            print(handle.pack().hex(), flush=True)
            input()
        ucomm.core.MemoryHandle(array).pack()  # the same memory, but another handle
        print("closed", flush=True)
        input()
        print(array.min(), array.max())
    """
    owner = python(code, env=transport)
    code = """
    ones, out = np.ones(100_000), np.full(100_000, 5.0)
    key.put(ones)
    print("put", flush=True)
    input()
    for call in lambda: key.put(7 * ones), lambda: key.put(x[:1]), key.iget(out).wait:
        try:
            call()
        except ucomm.ClosedError as error:
            print("has been closed" in str(error))
    print(out.min(), out.max())
    """
    user = python(USER + code, owner.read_until(b"\n").decode(), env=transport)
    user.read_until(b"put\n")
    os.write(owner.stdin.fileno(), b"\n")
    owner.read_until(b"closed\n")
    assert (user.finish(b"\n").out, user.err) == ("True\n" * 3 + "5.0 5.0\n", "")
    assert (owner.finish(b"\n").out, owner.err) == ("1.0 1.0\n", "")


@pytest.mark.lengthy
@pytest.mark.parametrize("call", ["iput", "iget"])
def test_an_owner_outlives_a_user_that_dies_amid_an_access(python, transport, call):
    owner = python(OWNER, env=transport)
    packed = owner.read_until(b"\n").decode()
    code = f"""
    key.get(x)
    os.kill({owner.pid}, signal.SIGSTOP)
    pending = [key.{call}(x) for _ in range(4)]
    os.kill(os.getpid(), signal.SIGKILL)
    """
    assert python(USER + code, packed, env=transport).wait() == -signal.SIGKILL
    owner.send_signal(signal.SIGCONT)
    assert python(USER + "    print(key.get(x)[-1])", packed, env=transport).succeed() == "499999\n"
    assert (owner.finish(b"\n").out, owner.err) == ("[0 1 2 3] 499999\n", "")


def test_handles_and_keys_take_the_memory_of_a_subclass(python):
    code = """
        import numpy as np, ucomm.core
        class Metres(np.ndarray):
            def __array_ufunc__(self, *arguments, **options):
                return NotImplemented
        array, out = np.zeros(3).view(Metres), np.zeros(3).view(Metres)
        key = ucomm.core.RemoteKey(ucomm.core.MemoryHandle(array).pack())
        key.put(np.arange(3.0).view(Metres))
        key.put(np.empty(0), 24)
        print(key.get(out) is out, out.tolist(), array.tolist())
    """
    assert python(code).succeed() == "True [0.0, 1.0, 2.0] [0.0, 1.0, 2.0]\n"


def test_handles_and_keys_refuse(python):
    code = """
        import numpy as np, pytest
        from ucomm import ClosedError, core
        array = np.arange(4)
        handle = core.MemoryHandle(array)
        packed = handle.pack()
        assert core.RemoteKey(packed).get(np.empty(2, int), 8).tolist() == [1, 2]
        for damaged in b"", packed[:-1], packed[:40] + bytes([packed[40] ^ 1]) + packed[41:]:
            with pytest.raises(ValueError, match="unchanged"):
                core.RemoteKey(damaged)
        for unfit in array[::2], array[:0], b"abc":
            with pytest.raises(ValueError):
                core.MemoryHandle(unfit)
        handle.close()
        with pytest.raises(ClosedError):
            handle.pack()
    """
    python(code).succeed()


@on_ranks(1, ["shm"])
def test_alloc_does_without_a_registration_that_fails(comm):
    failing = mock.patch("ucomm.runtime.alloc.Registration", side_effect=ucomm.TransportError)
    with failing as registration:
        assert_same(passed_on(comm, ucomm.alloc(5)), np.zeros(5))
    assert registration.called
