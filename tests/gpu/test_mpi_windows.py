"""Device memory in MPI.Win, and in the calls of datatypes and operations."""

import numpy as np
import pytest
from support.devices import LARGE, assert_holds, get, on_device_ranks, pointer_of, put, values

pytestmark = pytest.mark.gpu


@on_device_ranks(2, ["direct"], place=["cupy", "dlpack"], flavor=["create", "dynamic"])
def test_a_window_over_a_device_array(comm, place, flavor):
    from ucomm import MPI

    other, exposed = 1 - comm.rank, put(values(LARGE, comm.rank), place)
    if flavor == "create":
        win, start = MPI.Win.Create(exposed, comm=MPI.COMM_WORLD), 0
    else:
        win, start = MPI.Win.Create_dynamic(comm=MPI.COMM_WORLD), MPI.Get_address(exposed)
        win.Attach(exposed)
    start = comm.allgather(start)[other]
    odd = MPI.FLOAT.Create_vector(20, 1, 2).Commit()
    got, old = put(np.zeros(LARGE, "f4"), place), put(np.zeros(1, "f4"), place)
    win.Fence()
    win.Get(got, other, start)
    win.Fence()
    win.Put(put(values(LARGE, 7), place), other, start)
    win.Fence()
    win.Accumulate([put(values(40, 8), place), 1, odd], other, (start + 4, 1, odd))
    win.Fetch_and_op(put(np.ones(1, "f4"), place), old, other, start)
    win.Fence()
    expected = values(LARGE, 7)
    assert get(old) == expected[0]
    expected[1:41:2] += values(40, 8)[::2]
    expected[0] += 1
    assert_holds(exposed, expected)
    assert_holds(got, values(LARGE, other))
    win.Free()


@on_device_ranks(2, ["direct", "tcp-staged"])
def test_device_arrays_at_the_origin_of_a_host_window(comm):
    from ucomm import MPI

    other, x = 1 - comm.rank, values(LARGE)
    old, got = (put(np.zeros(LARGE, "f4"), "cupy") for _ in range(2))
    swapped, compared, found = (put(np.array([bits], "i4"), "cupy") for bits in (5, 0, -1))
    win = MPI.Win.Allocate(4 * LARGE + 4, 4, comm=MPI.COMM_WORLD)
    win.Lock(other)
    win.Rput(put(x, "cupy"), other).Wait()
    win.Flush(other)
    win.Get_accumulate(put(x, "cupy"), old, other)
    win.Compare_and_swap(swapped, compared, found, other, LARGE)
    win.Flush(other)
    win.Rget(got, other).Wait()
    assert_holds(got, 2 * x)
    win.Unlock(other)
    assert_holds(old, x)
    comm.barrier()
    assert (get(found)[0], np.frombuffer(win, "i4")[-1]) == (0, 5)
    win.Free()


@on_device_ranks(2, ["direct"])
def test_local_calls_take_device_arrays(comm):
    from ucomm import MPI

    x, y, packed = (put(host, "cupy") for host in (values(10), values(10, 1), np.zeros(10, "f4")))
    MPI.SUM.Reduce_local(x, y)
    assert_holds(y, values(10) + values(10, 1))
    even = MPI.FLOAT.Create_resized(0, 8).Commit()
    assert even.Pack(x, packed, 20, MPI.COMM_SELF) == 40
    assert_holds(packed[5:], values(10)[::2])
    assert MPI.Get_address(x) == pointer_of(x)
    with pytest.raises(BufferError, match="device memory"):
        MPI.buffer(x)[0]
