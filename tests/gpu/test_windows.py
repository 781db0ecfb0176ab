"""Device memory in windows, in buffer regions, and from ``alloc``."""

import numpy as np
import pytest
from support import simulator
from support.devices import (
    LARGE,
    SMALL,
    DLPack,
    Hold,
    assert_holds,
    library_of,
    on_device_ranks,
    pointer_of,
    put,
    queue_copy,
    side_stream,
    values,
)
from support.ranks import passed_on

import ucomm

pytestmark = pytest.mark.gpu


@pytest.mark.lengthy
@on_device_ranks(2, ["direct", "tcp-staged"], place=["cupy", "torch", "strided"])
def test_a_window_over_a_device_array(comm, place):
    other = 1 - comm.rank
    with comm.window(put(values(LARGE, comm.rank), place)) as window:
        window.fence()
        assert_holds(window.get(put(np.zeros(LARGE, "f4"), place), other), values(LARGE, other))
        window.put(put(values(LARGE, 7), place), other)
        window.accumulate(values(20, 8), other, np.s_[5:45:2])
        assert window.fetch_and_op(1, other) == values(LARGE, 7)[0]
        window.fence()
        expected = values(LARGE, 7)
        expected[5:45:2] += values(20, 8)
        expected[0] += 1
        assert_holds(window.array, expected)


@on_device_ranks(2, ["direct", "tcp-staged"])
def test_device_arrays_at_the_origin_of_a_host_window(comm):
    other, x = 1 - comm.rank, values(LARGE)
    with comm.allocate_window(LARGE, "f4") as window, window.lock(other):
        window.put(put(x, "strided"), other)
        old = window.get_accumulate(put(x, "cupy"), other)
        assert library_of(old) == "cupy"
        assert_holds(old, x)
        assert_holds(window.get(put(x, "strided"), other), 2 * x)


@on_device_ranks(2, ["direct"])
def test_a_put_and_a_fence_wait_for_the_callers_stream(comm):
    source, x, exposed = (put(values(SMALL, seed), "cupy") for seed in range(3))
    with comm.window(exposed) as window:
        for array in source, x:
            array.get()
        with side_stream("cupy") as stream:
            with Hold(stream, 0.1):
                queue_copy(exposed, source, stream)
                window.fence()
            assert_holds(window.get(np.empty(SMALL, "f4"), 1 - comm.rank), values(SMALL, 0))
            window.put(values(SMALL, 5), 1 - comm.rank)
            with Hold(stream, 0.1):
                queue_copy(x, source, stream)
                window.put(x, 1 - comm.rank)
                window.fence()
        assert_holds(exposed, values(SMALL, 0))


@on_device_ranks(2, ["direct"], place=["cupy", "torch", "strided"])
def test_a_region_gives_back_the_same_device_memory(comm, place):
    import cupy

    array, region = put(values((5, 4)), place), ucomm.BufferRegion()
    region.populate_cuda_ptr(array)
    assert (region.is_cuda, region.shape, len(region), region.dtype) == (True, (5, 4), 5, "f4")
    assert pointer_of(cupy.asarray(region)) == pointer_of(array) == region.ptr
    assert_holds(cupy.asarray(region), values((5, 4)))
    assert_holds(passed_on(comm, region), values((5, 4)))
    assert_holds(passed_on(comm, DLPack(region)), values((5, 4)))
    with pytest.raises(BufferError, match="device memory"):
        np.asarray(region)
    with pytest.raises(TypeError, match="populate_cuda_ptr"):
        region.populate_ptr(array)
    region.populate_cuda_ptr(cupy.empty((0, 3)))
    assert (len(region), region.ptr, pointer_of(region)) == (0, 0, 0)


@on_device_ranks(2, ["direct"])
def test_a_region_owns_device_memory(comm):
    import cupy

    region, x = ucomm.BufferRegion(), values(LARGE, dtype=np.uint8)
    region.alloc_cuda(LARGE)
    view = cupy.asarray(region)
    assert_holds(view, np.zeros_like(x))
    assert passed_on(comm, x, out=region) is region
    capsule = region.__dlpack__()
    with pytest.raises(BufferError, match="still in use"):
        region.free_cuda()
    del capsule
    region.free_cuda()
    assert (region.is_cuda, len(region)) == (False, 0)
    assert_holds(view, x)


@pytest.mark.simulator
@on_device_ranks(1, ["direct"])
def test_freeing_a_region_frees_the_device_memory(comm):
    region = ucomm.BufferRegion()
    region.alloc_cuda(1)
    region.free_cuda()
    before = simulator.statistics().allocated_bytes
    region.alloc_cuda(1 << 20)
    assert simulator.statistics().allocated_bytes > before
    region.free_cuda()
    assert simulator.statistics().allocated_bytes == before


@on_device_ranks(2, ["direct"])
def test_alloc_on_a_device_and_what_refuses_it(comm):
    x = ucomm.alloc((3, 5), "f4", device="cuda")
    assert library_of(x) == "cupy" and pointer_of(x) % 256 == 0
    assert_holds(comm.allreduce(x), np.zeros((3, 5), "f4"))
    with pytest.raises(ValueError, match="host memory"):
        ucomm.core.MemoryHandle(x)
