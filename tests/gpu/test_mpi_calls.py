"""Device arrays in ucomm.MPI's upper-case calls."""

import numpy as np
import pytest
from support.devices import (
    LARGE,
    LIBRARIES,
    SMALL,
    Hold,
    get,
    on_device_ranks,
    pointer_of,
    put,
    queue_copy,
    side_stream,
)
from support.ranks import eventually, front

pytestmark = pytest.mark.gpu


def numbers(count, rank):
    return np.arange(count, dtype="f") % 1000 + rank


@on_device_ranks(count=[SMALL, LARGE])
def test_messages_and_collectives(native, count):
    MPI, comm = front(native)
    rank, other = comm.rank, 1 - comm.rank
    x, y = put(numbers(count, rank), "cupy"), put(np.zeros(count, "f"), "cupy")
    for dest in other, rank:
        request = comm.Issend(x, dest)
        comm.Recv(y, dest)
        request.Wait()
        assert np.array_equal(get(y), numbers(count, dest))
    comm.Allreduce(x, y)
    assert np.array_equal(get(y), 2 * numbers(count, 0) + 1)
    comm.Reduce_scatter_block(MPI.IN_PLACE, y, MPI.MAX)
    assert np.array_equal(get(y)[: count // 2], np.split(2 * numbers(count, 0) + 1, 2)[rank])
    comm.Ialltoall(x, y).Wait()
    halves = [np.split(numbers(count, source), 2)[rank] for source in range(2)]
    assert np.array_equal(get(y), np.concatenate(halves))
    comm.Allreduce(x, y, MPI.Op.Create(lambda left, right, _: right.__setitem__(slice(None), left)))
    assert np.array_equal(get(y), numbers(count, 0))
    host = np.zeros(count, "f")
    comm.Bcast(x if rank else host, 1)
    assert rank or np.array_equal(host, numbers(count, 1))
    with pytest.raises(MPI.Exception, match="has room for 8"):
        comm.Sendrecv(x, other, 0, [y, 2])


@on_device_ranks(paths=["direct"], place=[*LIBRARIES[1:], "interface", "dlpack", "managed"])
def test_every_exporter(native, place):
    _, comm = front(native)
    y = put(np.zeros(SMALL, "f"), "cupy" if place == "jax" else place)
    comm.Allreduce(put(numbers(SMALL, comm.rank), place), y)
    assert np.array_equal(get(y), 2 * numbers(SMALL, 0) + 1)


@on_device_ranks()
def test_datatypes_and_absolute_addresses(native):
    MPI, comm = front(native)
    regular = MPI.FLOAT.Create_vector(3, 2, 4).Commit()
    irregular = MPI.FLOAT.Create_indexed([1, 3, 2], [9, 0, 5]).Commit()
    x = put(numbers(12, comm.rank), "cupy")
    for peer in comm.rank, 1 - comm.rank:
        y = put(np.zeros(12, "f"), "cupy")
        comm.Sendrecv([x, 1, regular], peer, 0, [MPI.buffer.frombuffer(y), 1, irregular], peer)
        assert get(y)[[9, 0, 1, 2, 5, 6]].tolist() == numbers(12, peer)[[0, 1, 4, 5, 8, 9]].tolist()

    def at_bottom(pairs):
        addresses = [[MPI.Get_address(array) for array in pair] for pair in pairs]
        types = [MPI.FLOAT.Create_hindexed([3, 5], each).Commit() for each in addresses]
        return [MPI.BOTTOM, [1, 1], [0, 0], types]

    sent = [[put(numbers(n, 2 * comm.rank + to), "cupy") for n in (3, 5)] for to in range(2)]
    rooms = [[put(np.zeros(n, "f"), "cupy") for n in (3, 5)] for _ in range(2)]
    comm.Alltoallw(at_bottom(sent), at_bottom(rooms))
    for source, pair in enumerate(get(rooms)):
        assert all(np.array_equal(a, numbers(len(a), 2 * source + comm.rank)) for a in pair)


@on_device_ranks(paths=["direct"])
def test_a_persistent_request_waits_for_the_work_queued_before_each_start(native):
    _, comm = front(native)
    x, y = put(np.zeros(LARGE, "f"), "cupy"), put(np.zeros(LARGE, "f"), "cupy")
    request = comm.Allreduce_init(x, y)
    for turn in range(3):
        x.set(numbers(LARGE, turn))
        request.Start()
        request.Wait()
        assert np.array_equal(get(y), 2 * numbers(LARGE, turn))


@on_device_ranks(count=[SMALL, LARGE])
def test_each_partition_waits_for_the_work_queued_before_its_pready(native, count):
    MPI, comm = front(native)
    for peer in 1 - comm.rank, comm.rank:
        x, y = put(np.zeros(count, "f"), "cupy"), put(np.zeros(count, "f"), "cupy")
        send, receive = requests = comm.Psend_init(x, 4, peer), comm.Precv_init(y, 2, peer)
        for turn in range(3):
            final, half = put(numbers(count, turn + comm.rank), "cupy"), count // 2
            MPI.Prequest.Startall(requests)
            queue_copy(x[half:], final[half:], 0)
            send.Pready_list([3, 2])
            if turn:  # so that the copy cannot hold up what a first call loads
                eventually(lambda receive=receive: receive.Parrived(1))
                comm.Barrier()
            with side_stream("cupy") as stream, Hold(stream) as hold:
                queue_copy(x[:half], final[:half], stream)
                send.Pready_range(0, 1)
                assert not (turn and (send.Test() or hold.is_over))
            MPI.Request.Waitall(requests)
            assert np.array_equal(get(y), numbers(count, turn + peer))


@on_device_ranks(places=["cupy cupy", "host cupy", "torch host"])
def test_partitions_with_datatypes_and_on_either_side(native, places):
    MPI, comm = front(native)
    irregular = MPI.FLOAT.Create_indexed([1, 2], [3, 0]).Commit()
    x, y = map(put, [numbers(12, comm.rank), np.zeros(16, "f")], places.split())
    other = 1 - comm.rank
    requests = [comm.Psend_init(x, 6, other), comm.Precv_init([y, 1, irregular], 4, other)]
    for _ in range(2):
        MPI.Prequest.Startall(requests)
        requests[0].Pready_range(0, 2)
        eventually(lambda: requests[1].Parrived(1))
        requests[0].Pready_range(3, 5)
        MPI.Request.Waitall(requests)
        assert np.array_equal(get(y).reshape(4, 4)[:, [3, 0, 1]].ravel(), numbers(12, other))


@on_device_ranks(paths=["direct"], place=["cupy", "torch"])
def test_a_device_array_is_an_mpi_buffer_but_no_python_buffer(native, place):
    MPI, _ = front(native)
    x = put(numbers(12, 0), place)
    with pytest.raises(TypeError):
        memoryview(x)
    for made in MPI.buffer(x), MPI.buffer.frombuffer(x):
        assert (made.address, made.nbytes) == (pointer_of(x), 48)
    with pytest.raises(BufferError, match="not contiguous"):
        MPI.buffer(x[::2])


@on_device_ranks(paths=["direct"])
def test_a_device_array_is_not_assigned_to_host_bytes(native):
    MPI, _ = front(native)
    with pytest.raises(BufferError, match="device memory"):
        MPI.buffer.allocate(48)[:] = put(numbers(12, 0), "cupy")
