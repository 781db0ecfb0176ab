"""Partitioned messages, where mpi4py's suite is silent."""

import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.mpi_objects import refused
from support.ranks import eventually, front, interrupted, noise, on_ranks

import ucomm

on_one_rank = on_ranks(1, ["shm"])


def both_ways(comm, x, y, sent_in, received_in):
    """A send to the next rank, and a receive from the one before."""
    send = comm.Psend_init(x, sent_in, (comm.rank + 1) % comm.size)
    return send, comm.Precv_init(y, received_in, (comm.rank - 1) % comm.size, 0)


@on_ranks(2)
def test_any_cuts_and_any_order_deliver_the_bytes(native):
    MPI, comm = front(native)
    shapes = [(1, 1, 1), (3, 4, 5), (6, 1, 0), (2, 3, 200_000), (2500, 2, 3), (50, 7, 1000)]
    for (sent_in, received_in, factor), own in itertools.product(shapes, [comm, MPI.COMM_SELF]):
        nbytes, chance = sent_in * received_in * factor, random.Random(sent_in)
        x, y, status = np.zeros(nbytes, "B"), np.zeros(nbytes, "B"), MPI.Status()
        requests = send, _ = both_ways(own, x, y, sent_in, received_in)
        source = (own.rank - 1) % own.size
        for turn in range(4):
            parts = noise(nbytes, [turn, own.rank]).reshape(sent_in, nbytes // sent_in)
            MPI.Prequest.Startall(requests)
            for part in chance.sample(range(sent_in), sent_in):
                x.reshape(parts.shape)[part] = parts[part]
                send.Pready(part)
                if turn % 2 and chance.random() < 0.2:
                    send.Test()  # which splits chunks
            MPI.Request.Waitall(requests[::-1], [status])
            assert np.array_equal(y, noise(nbytes, [turn, source]))
            assert (status.source, status.tag, status.count) == (source, 0, nbytes)


@on_ranks(2)
def test_a_ready_partition_arrives_without_the_others_while_its_sender_makes_no_call(
    native, folder
):
    _, comm = front(native)
    for size in 1, 100_000:
        x = np.zeros((4, size))
        request = comm.Precv_init(x, 2, 0) if comm.rank else comm.Psend_init(x, 4, 1, 7)
        for turn in 1, 2:
            seen = folder / f"{size} {turn}"
            request.Start()
            if comm.rank:
                eventually(lambda request=request: request.Parrived(1))
                assert (x[2:] == turn).all() and not (request.Parrived(0) or request.Test())
                x[2:] = -1  # which must stay
                seen.touch()
            else:
                x[:] = turn
                request.Pready_list([3, 0, 2])
                eventually(seen.exists)
                request.Pready(1)
            request.Wait()
            assert not comm.rank or ([turn, turn, -1, -1] == x.T).all()


@on_ranks(2)
def test_small_partitions_travel_together(native):
    _, comm = front(native)

    def sent():
        return sum(n for name, n in native.counters().items() if name.startswith("messages."))

    x = np.zeros(4096)
    request = comm.Precv_init(x, 1, 0) if comm.rank else comm.Psend_init(x, len(x), 1)
    for _ in range(2):  # the first also matches them
        before = sent()
        request.Start()
        if not comm.rank:
            request.Pready_range(0, len(x) - 1)
        request.Wait()
    assert sent() - before == (0 if comm.rank else 4)


@on_ranks(2)
def test_partitions_may_end_inside_the_receivers_items(native):
    MPI, comm = front(native)
    every_other, pair = MPI.INT.Create_resized(0, 8).Commit(), MPI.INT.Create_vector(2, 1, 2)
    x, y = np.arange(24, dtype="i"), np.full((6, 3), -1, "i")
    send, receive = both_ways(comm, [x, 3, every_other], [y, 2, pair.Commit()], 4, 3)
    every_other.Free(), pair.Free()
    MPI.Prequest.Startall([send, receive])
    send.Pready_range(1, 3)
    eventually(lambda: receive.Parrived(2))
    assert y[4:].tolist() == [[16, -1, 18], [20, -1, 22]] and not receive.Parrived(0)
    comm.Barrier()
    send.Pready(0)
    MPI.Request.Waitall([send, receive])
    assert y[:, ::2].ravel().tolist() == x[::2].tolist() and (y[:, 1] == -1).all()


@on_ranks(3)
def test_they_match_in_the_order_of_their_making_and_nothing_else(native):
    MPI, comm = front(native)
    group = comm.Split(comm.rank == 0)
    across = group.Create_intercomm(0, comm, int(comm.rank == 0))
    x, status = np.zeros((4, 2), int), MPI.Status()
    stray = across.Irecv(np.zeros(99))
    if comm.rank == 2:
        x[:] = [[1], [2], [3], [4]]
        requests = [across.Psend_init(x[k], 2, 0, tag) for k, tag in enumerate([5, 6, 5, 9])]
    elif comm.rank == 0:
        wanted = [(1, 6), (1, 5), (MPI.ANY_SOURCE, 5), (MPI.ANY_SOURCE, MPI.ANY_TAG)]
        requests = [across.Precv_init(x[k], 1, *each) for k, each in enumerate(wanted)]
    else:
        requests = [across.Psend_init(x, 2, MPI.PROC_NULL), across.Precv_init(x, 2, MPI.PROC_NULL)]
    MPI.Prequest.Startall(requests[::-1])
    for request in requests[: (0, 1, 4)[comm.rank]]:
        request.Pready_range(0, 1)
    assert comm.rank != 1 or requests[1].Parrived(1)
    requests[-1].Wait(status)
    MPI.Request.Waitall(requests)
    if comm.rank == 0:
        assert x[:, 0].tolist() == [2, 1, 3, 4] and (status.source, status.tag) == (1, 9)
    assert comm.rank != 1 or status.source == MPI.PROC_NULL
    stray.Cancel()
    assert stray.Wait(status) and status.Is_cancelled()


@on_ranks(2)
def test_threads_mark_partitions_while_another_waits(native):
    MPI, comm = front(native)
    for size in 2, 20_000:
        x, y = np.zeros((2, 64, size), int)
        requests = send, _ = both_ways(comm, x, y, 64, 8)

        def fill(part, turn, x=x, send=send):
            x[part] = part + turn
            send.Pready(part)

        with ThreadPoolExecutor(4) as pool:
            for turn in range(5):
                MPI.Prequest.Startall(requests)
                filled = pool.map(fill, range(64), [turn] * 64)
                MPI.Request.Waitall(requests)
                assert len(list(filled)) == 64 and (np.arange(64) + turn == y.T).all()


@on_one_rank
def test_misuse_is_refused_and_loses_nothing(native):
    MPI, comm = front(native)
    x, y = np.arange(4), np.zeros(4, int)
    refused(MPI, MPI.ERR_ARG, "at least 1", comm.Psend_init, x, 0, 0)
    refused(MPI, MPI.ERR_RANK, "dest is 1", comm.Psend_init, x, 2, 1)
    refused(MPI, MPI.ERR_TAG, "negative", comm.Psend_init, x, 2, 0, MPI.ANY_TAG)
    refused(MPI, MPI.ERR_BUFFER, "check the count", comm.Precv_init, [y, 4, MPI.LONG], 2)
    refused(MPI, MPI.ERR_COUNT, "any memory", comm.Precv_init, [y, 2**62, MPI.LONG], 4)
    with pytest.raises(ValueError, match="4 items cannot be cut into 3"):
        comm.Psend_init(x, 3, 0)
    send, receive = both_ways(comm, x, y, 4, 2)
    refused(MPI, MPI.ERR_REQUEST, "has been started", send.Pready, 0)
    assert receive.Parrived(0) and MPI.Prequest().Parrived(0)
    MPI.Prequest.Startall([send, receive])
    send.Pready(2)
    for text, call, *arguments in [
        ("partition 2 is marked as ready already", send.Pready, 2),
        ("partition 2 is marked", send.Pready_range, 0, 3),
        ("partition 1 is marked", send.Pready_list, [0, 1, 1]),
        ("no partition 4, only 0 to 3", send.Pready_list, [3, 4]),
        ("no partition -1", send.Pready, -1),
        ("no partition 2147483647", send.Pready_range, 0, 2**31 - 1),
        ("runs backwards", send.Pready_range, 3, 0),
        ("no partition 2, only 0 to 1", receive.Parrived, 2),
    ]:
        refused(MPI, MPI.ERR_ARG, text, call, *arguments)
    for call in receive.Pready, send.Parrived, comm.Send_init(x, 0).Pready, MPI.Prequest().Pready:
        refused(MPI, MPI.ERR_REQUEST, "not a partitioned|REQUEST_NULL", call, 0)
    refused(MPI, MPI.ERR_REQUEST, "still active", send.Start)
    send.Pready_list(np.array([3, 1, 0]))
    MPI.Request.Waitall([send, receive])
    assert y.tolist() == [0, 1, 2, 3]


@on_one_rank
def test_requests_that_were_never_started_leave_nothing_behind(native):
    _, comm = front(native)
    copy = comm.Dup()
    team = weakref.ref(copy._state.team)
    for request in both_ways(copy, np.zeros(2), np.zeros(2), 2, 2):
        request.Free()
    copy.Free()
    comm.Barrier()
    assert team() is None


@on_ranks(2)
def test_both_ranks_hear_of_a_mismatch(native):
    MPI, comm = front(native)
    sizes = "the sender has 32 bytes in 2 partitions, but the receiver {} in 1"
    for y, code, text in [
        (np.zeros(3), MPI.ERR_NOT_SAME, sizes.format(24)),
        (np.zeros(5), MPI.ERR_NOT_SAME, sizes.format(40)),
        (np.zeros(4, int), MPI.ERR_TYPE, "the sender has float64, but the receiver int64"),
    ]:
        request = comm.Precv_init(y, 1, 0) if comm.rank else comm.Psend_init(np.ones(4), 2, 1)
        request.Start()
        if not comm.rank:
            request.Pready_range(0, 1)
        refused(MPI, code, text, request.Wait)
        refused(MPI, code, text, request.Start)
        assert not y.any()


@on_ranks(2)
def test_revoking_their_communicator_ends_them(native):
    MPI, comm = front(native)
    copy, x = comm.Dup(), np.zeros(2)
    request = copy.Precv_init(x, 2, 0) if comm.rank else copy.Psend_init(x, 2, 1)
    request.Start()
    comm.Barrier()
    if not comm.rank:
        copy.Revoke()
    call = (lambda: eventually(lambda: request.Parrived(0))) if comm.rank else request.Test
    refused(MPI, MPI.ERR_REVOKED, "revoked", call)


@on_one_rank
def test_a_wait_goes_on_after_ctrl_c(native):
    MPI, comm = front(native)
    y = np.zeros(2)
    send, receive = both_ways(comm, np.ones(2), y, 2, 2)
    MPI.Prequest.Startall([send, receive])
    send.Pready(0)
    with interrupted():
        receive.Wait()
    send.Pready(1)
    MPI.Request.Waitall([send, receive])
    assert y.all()


@pytest.mark.slow
@on_ranks(2, ["shm"])
def test_a_forgotten_pready_and_a_missing_match_are_deadlocks(native):
    MPI, comm = front(native)
    y = np.zeros(4)
    requests = send, receive = both_ways(comm, np.ones(4), y, 4, 1)
    MPI.Prequest.Startall(requests)
    send.Pready_list([0, 2])
    with pytest.raises(ucomm.DeadlockError, match=r"Psend_init to .* lacks Pready\(1, 3\)"):
        send.Wait()
    comm.Barrier()
    send.Pready_list([1, 3])
    MPI.Request.Waitall(requests)
    assert y.all()
    receive = comm.Precv_init(y, 1, 1 - comm.rank, 3)
    receive.Start()
    with pytest.raises(ucomm.DeadlockError, match="with tag 3, yet to be matched"):
        receive.Wait()
    comm.Barrier()
    send = comm.Psend_init(np.full(4, 2.0), 1, 1 - comm.rank, 3)
    send.Start()
    send.Pready(0)
    MPI.Request.Waitall([send, receive])
    assert y.tolist() == [2.0] * 4


@pytest.mark.lengthy
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "sys.exit()"])
def test_a_peer_that_is_gone_fails_them(by_hand, ending):
    code = f"""
        from ucomm import MPI
        world, x, y = MPI.COMM_WORLD, np.ones(10**6), np.zeros(10**6)
        send, receive = world.Psend_init(x, 2, 1 - rank), world.Precv_init(y, 2, 1 - rank)
        MPI.Prequest.Startall([send, receive])
        send.Pready_range(0, 1)
        MPI.Request.Waitall([send, receive])
        if rank:
            {ending}

        def poll():
            while not receive.Parrived(0):
                pass

        unmatched = [world.Precv_init(y, 2), world.Psend_init(x, 1, 1)]
        MPI.Prequest.Startall([send, receive, *unmatched])
        send.Pready_range(0, 1)
        for call in poll, send.Wait, receive.Wait, *(each.Wait for each in unmatched):
            try:
                call()
            except MPI.Exception as error:
                print(error.Get_error_class() == MPI.ERR_PROC_FAILED, error.ranks)
    """
    assert by_hand(2, code)[0].succeed().splitlines() == ["True (1,)"] * 5
