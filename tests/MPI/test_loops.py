"""A call of ucomm.MPI that is repeated behaves like the first, although it reuses a task."""

import weakref

import numpy as np
import pytest
from support.ranks import front, on_ranks


@pytest.mark.lengthy
@on_ranks(3)
def test_nonblocking_turns_each_have_their_own_arrays(native):
    MPI, comm = front(native)
    for turn in range(6):
        xs = [np.full(3, comm.rank + turn + k) for k in range(1 + turn % 3)]
        totals, gathered = ([np.zeros(3, int) for _ in xs] for _ in range(2))
        requests = [comm.Iallreduce(x, y) for x, y in zip(xs, totals, strict=True)]
        requests += [comm.Ialltoall(x, y) for x, y in zip(xs, gathered, strict=True)]
        assert MPI.Request.waitall(requests) == [None] * len(requests)
        for k, (total, parts) in enumerate(zip(totals, gathered, strict=True)):
            assert total.tolist() == [3 + 3 * (turn + k)] * 3
            assert parts.tolist() == [turn + k + rank for rank in range(3)]
    kept = [weakref.ref(array) for array in (*xs, *totals, *gathered)]
    del xs, totals, gathered, total, parts
    assert not any(array() is not None for array in kept)


@on_ranks(2)
def test_a_copy_of_a_finished_request_stays_finished(native):
    MPI, comm = front(native)
    x, y = np.ones(2), np.zeros(2)
    comm.Iallreduce(x, y).Wait()
    request = comm.Iallreduce(x, y)
    twin = MPI.Request(request)
    request.Wait()
    if comm.rank == 1:
        comm.recv(source=0)
    request = comm.Iallreduce(2 * x, y)
    assert twin.Test()
    if comm.rank == 0:
        comm.send(None, 1)
    request.Wait()
    assert y.tolist() == [4, 4]


@on_ranks(2)
def test_datatypes_and_counts_count_as_they_are_now(native):
    MPI, comm = front(native)
    x, y, counts = np.arange(12) + 100 * comm.rank, np.zeros(4, int), [1, 1]
    for stride in 2, 2, 2, 3, 3, 4, 4:  # a new datatype may lie where the freed one did
        pair = MPI.LONG.Create_vector(2, 1, stride).Commit()
        for _ in range(2):
            comm.Alltoallw([x, counts, [0, 8], [pair] * 2], [y, [2, 2], [0, 16], [MPI.LONG] * 2])
            assert (y - comm.rank).tolist() == [0, stride, 100, 100 + stride]
        twin = MPI.Datatype(pair)
        pair.Free()
        with pytest.raises(MPI.Exception, match="freed"):
            comm.Alltoallw([x, counts, [0, 8], [twin] * 2], [y, [2, 2], [0, 16], [MPI.LONG] * 2])
    counts, share = [1, 1], np.zeros(1, int)
    for turn in range(3):
        comm.Reduce_scatter(x[:2] + turn, share, counts)
        assert share.tolist() == [100 + 2 * (comm.rank + turn)]
    counts[:] = 2, 1
    with pytest.raises(ValueError, match="add up"):
        comm.Reduce_scatter(x[:2], share, counts)


@on_ranks(2)
def test_a_later_turn_still_checks_types_and_bounds(native):
    MPI, comm = front(native)
    x, y = np.ones(1, "f"), np.zeros(2, "f")
    for _ in range(3):
        comm.Allgather(x, y)
    if comm.rank == 1:
        x, y = x.astype("i"), y.astype("i")
    with pytest.raises(MPI.Exception, match="but the buffer's datatype is"):
        comm.Allgather(x, y)

    x, roomy = np.ones(1), np.zeros(4)
    for _ in range(3):
        comm.Allgatherv(x, [roomy[:2], [1, 1], [0, 3], MPI.DOUBLE])
    assert roomy.tolist() == [1, 0, 0, 1]
    with pytest.raises(MPI.Exception, match="check the count"):
        comm.Allgatherv(x, [np.zeros(2), [1, 1], [0, 3], MPI.DOUBLE])


@on_ranks(3)
def test_sendrecv_of_every_size_around_the_limits_of_its_protocols(native):
    MPI, comm = front(native)
    left, right, status = (comm.rank - 1) % 3, (comm.rank + 1) % 3, MPI.Status()
    for length in 0, 1, 4095, 4096, 4097, 8100, 32_800, 32_900, 65_536, 65_537:
        x, expected = ((np.arange(length) % 251 + r).astype("B") for r in (comm.rank, left))
        ours, theirs = np.zeros(length, "B"), np.zeros(length + 1, "B")
        assert native.sendrecv(x, dest=right, source=left, out=ours) is not None
        comm.Sendrecv(x, right, 7, theirs, left, status=status)
        assert (status.source, status.tag, status.count) == (left, 7, length)
        assert np.array_equal(ours, expected) and np.array_equal(theirs[:-1], expected)
    with pytest.raises(MPI.Exception, match="source is 3"):
        comm.Sendrecv(np.ones(1), right, 0, np.ones(1), 3)
    with pytest.raises(ValueError, match="source"):
        native.sendrecv(np.ones(1), dest=right, source=3, out=np.ones(1))
    comm.Barrier()
    assert not comm.Iprobe()
    comm.Barrier()


@on_ranks(2)
def test_a_broadcast_that_is_too_short_is_an_error_on_any_turn(native):
    MPI, comm = front(native)
    for call in comm.Bcast, lambda x: comm.Ibcast(x).Wait():
        for sent in 2, 4, 4, 4, 2, 0:
            x = np.full(4 if comm.rank else sent, comm.rank)
            if comm.rank and sent < 4:
                with pytest.raises(MPI.Exception, match=f"root sent {8 * sent} bytes.*expects 32"):
                    call(x)
            else:
                call(x)
                assert not x.any()
