"""What ucomm.MPI's calls promise beyond mpi4py's: errors that explain, and ucomm's own API."""

import threading
import tracemalloc

import numpy as np
import pytest
from support.ranks import LARGE, eventually, front, noise, on_ranks, on_ranks_at_once

import ucomm


def refused(code, match):
    from ucomm import MPI

    return pytest.raises(MPI.Exception, match=match, check=lambda e: e.error_class == code)


@on_ranks(2)
def test_a_synchronous_send_waits_for_its_receive(native):
    _, comm = front(native)
    for dest in comm.rank, 1 - comm.rank:
        for nbytes in 0, 8, LARGE:
            x, y = noise(nbytes), np.zeros(nbytes, "B")
            request = comm.Issend(x, dest)
            message = comm.Mprobe(dest)
            comm.Barrier()
            assert not request.Test()
            comm.Barrier()
            message.Recv(y)
            request.Wait()
            assert np.array_equal(x, y)


@on_ranks(2)
def test_a_matched_message_is_no_other_receives(native):
    MPI, comm = front(native)
    other, status = 1 - comm.rank, MPI.Status()
    requests = [comm.isend(noise(size), other, tag) for tag, size in enumerate([8, LARGE, 9])]
    first, second = comm.mprobe(), comm.mprobe()
    assert len(comm.recv(status=status)) == 9 and status.tag == 2 and not comm.iprobe()
    twin = MPI.Message(second)
    assert np.array_equal(second.recv(status), noise(LARGE))
    assert (status.source, status.tag) == (other, 1)
    with refused(MPI.ERR_REQUEST, "MESSAGE_NULL"):
        twin.recv()
    assert len(first.recv()) == 8
    MPI.Request.Waitall(requests)


@on_ranks(2)
def test_a_buffered_send_takes_a_copy_and_never_waits(native):
    _, comm = front(native)
    x, y = noise(LARGE), np.zeros(LARGE, "B")
    comm.Bsend(x, 1 - comm.rank)
    x[:] = 0
    comm.Barrier()
    comm.Recv(y)
    assert np.array_equal(y, noise(LARGE))


@on_ranks(2)
def test_a_message_that_is_too_long_names_both_sizes_and_overruns_nothing(native):
    MPI, comm = front(native)
    other = 1 - comm.rank
    for nbytes in 16, LARGE:
        y = np.zeros(nbytes, "B")
        with refused(MPI.ERR_TRUNCATE, f"rank {other} sent {nbytes} bytes.* room for 8"):
            comm.Sendrecv(noise(nbytes), other, 0, y[:8])
        assert np.array_equal(y[:8], noise(nbytes)[:8]) and not y[8:].any()
        comm.Barrier()
    y, statuses = np.zeros(2), []
    requests = [comm.Isend(np.ones(2), other), comm.Irecv(y[:1])]
    with refused(MPI.ERR_IN_STATUS, "room for 8"):
        MPI.Request.Waitall(requests, statuses)
    assert [status.error for status in statuses] == [MPI.SUCCESS, MPI.ERR_TRUNCATE]
    with refused(MPI.ERR_TRUNCATE, "sent 16 bytes.* room for 8"):
        comm.Allgather(np.ones(2), y)
    assert comm.allreduce(1) == 2 and not comm.Iprobe()


@on_ranks(2, ["shm"])
def test_a_count_beyond_the_array_is_refused_unless_the_message_is_short(native):
    MPI, comm = front(native)
    x, box = np.arange(4.0), MPI.DOUBLE.Create_subarray([3, 3], [2, 2], [1, 1]).Commit()
    for spec in [x, 5, MPI.DOUBLE], [x, 1, box], [bytearray(8), 9, "B"]:
        with refused(MPI.ERR_BUFFER, "check the count"):
            comm.Send(spec, 0)
    with refused(MPI.ERR_BUFFER, "take bytes 32 to 48 of a buffer of 32"):
        comm.Allgatherv(x[:2].copy(), [x, [2, 2], [0, 4], MPI.DOUBLE])
    with refused(MPI.ERR_BUFFER, "no absolute addresses"):
        comm.Send([MPI.BOTTOM, 1, MPI.INT], 0)
    with refused(MPI.ERR_COUNT, "more than any memory"):
        comm.Send([x, 2**62, MPI.DOUBLE], 0)
    comm.Sendrecv(np.ones(3), comm.rank, 0, [x, 100, MPI.DOUBLE], comm.rank)
    assert x.tolist() == [1, 1, 1, 3]


@on_ranks(3)
def test_buffers_that_overlap_send_what_they_held_before(native):
    MPI, comm = front(native)
    rank, after, before = comm.rank, (comm.rank + 1) % 3, (comm.rank - 1) % 3
    for count in 4, LARGE // 2:
        held = [noise(3 * count, seed).reshape(3, count) for seed in range(3)]
        x, counts = held[rank].copy(), [count] * 3
        comm.Alltoallv([x, counts, [2 * count, count, 0], MPI.BYTE], [x, counts, MPI.BYTE])
        assert np.array_equal(x, [each[2 - rank] for each in held])
        for rows in [0, 0, 0], [0, 1, 2]:
            x = held[rank].copy()
            comm.Allgather(x[rows[rank]], x)
            assert np.array_equal(x, [each[row] for each, row in zip(held, rows, strict=True)])
        x = held[rank].copy()
        comm.Scatter(x, x[2])
        assert np.array_equal(x[2], held[0][rank])
        x = held[rank].copy()
        comm.Sendrecv(x[:2], after, 0, x[1:], before)
        assert np.array_equal(x[1:], held[before][:2])


@on_ranks(2, ["shm"])
def test_integers_are_not_taken_for_floats(native):
    MPI, comm = front(native)
    other = 1 - comm.rank
    for _ in range(2):  # the second time, the ranks are connected already
        comm.Send(np.ones(2, "q"), other)
        with refused(MPI.ERR_TYPE, f"rank {other} sent int64, but .* float64"):
            comm.Recv(np.zeros(2), other)
    with refused(MPI.ERR_TYPE, "sent int64"):
        comm.Alltoall(np.ones(2, "q"), np.zeros(2))
    y = np.zeros(2)
    comm.Sendrecv(np.array([1 + 2j]), other, 0, y)
    assert y.tolist() == [1, 2]


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_a_hang_is_an_error_of_both_kinds(native):
    MPI, comm = front(native)
    with pytest.raises(ucomm.DeadlockError, match="Recv from rank") as caught:
        comm.Recv(np.zeros(1), 1 - comm.rank)
    assert isinstance(caught.value, MPI.Exception)
    with pytest.raises(ucomm.MismatchError, match=r"(?s)\(1,\).*\(2,\)") as caught:
        comm.Allreduce(MPI.IN_PLACE, np.zeros(1 + comm.rank))
    assert caught.value.Get_error_class() == MPI.ERR_NOT_SAME


@on_ranks(3)
def test_a_revocation_ends_what_the_others_wait_for(native):
    MPI, comm = front(native)
    if comm.rank == 0:
        comm.recv(source=1), comm.recv(source=2)
        comm.Revoke()
    else:
        comm.send(None, 0)
    with refused(MPI.ERR_REVOKED, "revoked"):
        [comm.Barrier, comm.probe, lambda: comm.Ssend(b"", 0)][comm.rank]()
    assert comm.Is_revoked() and comm.Agree(7 - comm.rank) == 4
    assert comm.Shrink().allgather(comm.rank) == [0, 1, 2]


@pytest.mark.lengthy
def test_survivors_acknowledge_agree_and_shrink(launch):
    code = """
        from ucomm import MPI
        comm = MPI.COMM_WORLD
        comm.Barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for call in comm.recv, lambda: comm.Agree(1):
            try:
                call()
            except MPI.Exception as error:
                print(error.Get_error_class() == MPI.ERR_PROC_FAILED, error.ranks)
        assert comm.Get_failed().Translate_ranks() == [1] and comm.Ack_failed() == 1
        assert comm.Agree(1) == 1
        if rank == 0:
            time.sleep(0.7)  # longer than a receive from anyone takes to look for the dead
        assert comm.sendrecv(rank, 2 - rank) == 2 - rank
        print(comm.Shrink().allgather(rank))
    """
    job = launch(3, code, "--keep-going").finish()
    assert sorted(job.out.splitlines()) == ["True (1,)"] * 4 + ["[0, 2]"] * 2, job.err


@pytest.mark.lengthy
@on_ranks(7, ["shm"])
def test_objects_are_reduced_in_rank_order_on_a_tree(native):
    _, comm = front(native)
    mine = [comm.rank]

    def extend(left, right):
        left += right
        return left

    assert comm.allreduce(mine, extend) == list(range(7))
    assert comm.scan(mine, extend) == list(range(comm.rank + 1))
    assert comm.exscan(mine, extend) == (list(range(comm.rank)) or None)
    for root in 0, 4:
        assert comm.reduce(mine, extend, root) == (list(range(7)) if comm.rank == root else None)
    assert mine == [comm.rank]


@on_ranks(2)
def test_an_objects_large_arrays_are_not_copied_into_a_pickle(native):
    _, comm = front(native)
    sent = {"x": noise(LARGE), "frozen": np.frombuffer(bytes(LARGE))}
    tracemalloc.start()
    arrived = comm.sendrecv(sent, 1 - comm.rank)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < LARGE // 10 and np.array_equal(arrived["x"], sent["x"])
    assert arrived["x"].flags.writeable and not arrived["frozen"].flags.writeable
    copy = comm.bcast(sent)
    assert np.array_equal(copy["x"], sent["x"]) and not np.shares_memory(copy["x"], sent["x"])


@on_ranks(2, ["shm"])
def test_either_api_receives_what_the_other_sent(native):
    MPI, comm = front(native)
    other, y = 1 - comm.rank, np.zeros(6)
    assert comm.Compare(MPI.Comm.from_ucomm(comm.to_ucomm())) == MPI.IDENT
    for obj in "text", {"x": list(range(3))}, [noise(50_000)]:
        comm.send(obj, other)
        assert repr(native.recv()) == repr(obj)
        native.send(obj, other)
        assert repr(comm.recv()) == repr(obj)
    comm.Send(np.arange(6.0).reshape(2, 3), other)
    assert native.recv().tolist() == list(range(6))
    native.send(np.arange(6.0).reshape(2, 3).T, other)
    comm.Recv(y)
    assert y.tolist() == [0, 3, 1, 4, 2, 5]
    comm.to_ucomm().free()
    assert comm.allreduce(1) == 2


@on_ranks(3, ["shm"])
def test_topologies_survive_conversion(native):
    MPI, comm = front(native)
    ring = comm.Create_cart([3], [True]).to_ucomm()
    assert ring.neighbor_allgather(comm.rank) == [(comm.rank - 1) % 3, (comm.rank + 1) % 3]
    line = MPI.Comm.from_ucomm(native.cart((3, 1)))
    assert type(line) is MPI.Cartcomm and line.Shift(1, 1) == (MPI.PROC_NULL,) * 2
    graph = MPI.Comm.from_ucomm(native.graph([(comm.rank - 1) % 3], [(comm.rank + 1) % 3]))
    assert graph.neighbor_alltoall([comm.rank]) == graph.inedges
    star = MPI.Comm.from_ucomm(comm.Create_graph([2, 3, 4], [1, 2, 0, 0]).to_ucomm().dup())
    assert star.Get_topo() == ([2, 3, 4], [1, 2, 0, 0])
    assert star.neighbor_allgather(comm.rank) == [[1, 2], [0], [0]][comm.rank]
    lopsided = comm.Create_dist_graph_adjacent([], [0])
    assert type(lopsided.to_ucomm()) is ucomm.Comm
    with refused(MPI.ERR_TOPOLOGY, "both ends must list"):
        lopsided.neighbor_allgather(None)
    with pytest.raises(ucomm.MismatchError, match="every rank must pass the same"):
        comm.Create_cart([3], [comm.rank == 1])


@pytest.mark.lengthy
@on_ranks(4)
def test_neighbours_on_short_periodic_axes_do_not_swap_their_parts(native):
    _, comm = front(native)
    grid = comm.Create_cart([2, 2, 1], True)
    x, y = np.arange(6) + 10 * grid.rank, np.zeros(6, int)
    grid.Neighbor_alltoall(x, y)
    assert y.tolist() == [10 * peer + (place ^ 1) for place, peer in enumerate(grid.inedges)]


@on_ranks(2, ["shm"])
def test_a_generalized_request_wakes_a_wait_among_others(native):
    MPI, comm = front(native)
    freed = []
    requests = [comm.irecv(), MPI.Grequest.Start(free_fn=lambda: freed.append(True))]
    threading.Timer(0.05, requests[1].complete, ["done"]).start()
    assert MPI.Request.waitany(requests) == (1, "done")
    eventually(lambda: freed)
    status = MPI.Status()
    requests[0].Cancel()
    assert requests[0].Wait(status) and status.Is_cancelled() and not any(requests)


def test_large_broadcasts_and_reductions_cross_hosts(job):
    def body(native):
        MPI, comm = front(native)
        for _ in range(2):
            x = noise(LARGE, comm.rank)
            comm.Bcast(x, 5)
            assert np.array_equal(x, noise(LARGE, 5))
            assert np.array_equal(comm.bcast([x] if comm.rank == 1 else None, 1)[0], x)
            y = np.arange(LARGE // 8) + comm.rank
            comm.Allreduce(MPI.IN_PLACE, y, MPI.MAX)
            assert np.array_equal(y, np.arange(LARGE // 8) + 6)
        return native.counters()

    assert "bcast.scatter_allgather" in job(7, "tcp").run(body)[0]


@on_ranks(2, ["shm"])
def test_logical_operations_on_objects_give_bools(native):
    MPI, comm = front(native)
    for values, truths in ([2, 3], "110"), (["", [1]], "011"), ([0, None], "000"):
        for op, truth in zip([MPI.LAND, MPI.LOR, MPI.LXOR], truths, strict=True):
            assert comm.allreduce(values[comm.rank], op) is (truth == "1")
