"""Which sends wait for their receives, and how many may."""

import numpy as np
import pytest
from support.ranks import LARGE, PATIENCE, assert_same, eventually, front, noise, on_ranks

import ucomm

ALLOWANCE, OVERHEAD, EAGER_LIMIT = 8 << 20, 384, 256 << 10


@on_ranks(2)
def test_the_whole_allowance_is_there_whatever_was_received_before(comm):
    other, earlier = 1 - comm.rank, noise(64 << 10)
    for nbytes, tag in [(EAGER_LIMIT, 0)] * 8 + [(2000, "k" * 1024)]:
        for _ in range(7):
            comm.sendrecv(earlier, dest=other, source=other)
        x, count = noise(nbytes), (ALLOWANCE - 1) // (nbytes + OVERHEAD) + 1
        for _ in range(count):
            comm.send(x, other, tag, timeout=PATIENCE)
        for _ in range(count):
            assert_same(comm.recv(other, tag), x)
        comm.barrier()


@on_ranks(2)
def test_credit_returns_although_the_receiver_makes_no_further_call(comm, folder):
    x, count = noise(1000), 5000
    if comm.rank == 0:
        for _ in range(count):
            comm.send(x, 1)
        comm.send(None, 1, "last")
        eventually((folder / "taken").exists)
        sends = [comm.isend(x, 1) for _ in range(count)]
        (folder / "sent").touch()
        ucomm.wait_all(sends, timeout=PATIENCE)
        comm.send(None, 1, "last")
    else:
        for _ in range(2):
            comm.recv(0, "last")
            for _ in range(count):
                comm.recv(0, out=x)
            (folder / "taken").touch()
            eventually((folder / "sent").exists)


@on_ranks(2)
def test_any_number_of_sends_may_wait_and_a_later_one_is_received_first(comm):
    MPI, world = front(comm)
    count = 27_000
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(count + 256), 257)  # of over 2 KiB
    if comm.rank == 0:
        sends = [world.Isend(row, 1, 1) for row in rows]
        world.Send(np.ones(1), 1, 2)
        MPI.Request.Waitall(sends)
    else:
        world.Recv(np.empty(1), 0, 2)
        out = np.zeros(rows.shape, int)
        MPI.Request.Waitall([world.Irecv(row, 0, 1) for row in out])
        assert_same(out, rows)


def test_only_a_send_that_would_wait_fails_once_its_receiver_has_finished(ranks):
    code = f"""
        from ucomm import MPI
        world = MPI.COMM_WORLD
        def fails(call, *arguments):
            try:
                call(*arguments)
            except (ucomm.RankFailedError, MPI.Exception):
                return True
        comm.sendrecv(None, dest=1 - rank, source=1 - rank)
        if rank == 0:
            assert fails(comm.recv, 1)
            x = np.zeros({EAGER_LIMIT}, np.uint8)
            for send in comm.send, world.send, world.Send:
                send(x[:8], 1)
            comm.isend("stop", 1, "key").wait()
            assert world.Isend(x, 1).Test()
            assert fails(world.Ssend, x[:8], 1) and fails(comm.send, bytes({LARGE}), 1)
            print([fails(comm.send, x, 1) for _ in range(50)].index(True))
    """
    assert int(ranks(2, code).succeed()) >= ALLOWANCE // EAGER_LIMIT - 1


@pytest.mark.parametrize("segment", [512, 1024])
def test_long_keys_travel_where_ucx_allows_only_short_headers(launch, segment):
    code = f"""
        import numpy as np, ucomm
        comm = ucomm.world()
        other, status = 1 - rank, ucomm.Status()
        messages = [(("%d" % length).ljust(length, "k"), np.arange(items))
                    for length in range(24, 1025, 50) for items in (0, 3, 999, {LARGE // 32})]
        sends = [comm.isend(x, other, key) for key, x in messages]
        for key, x in messages:
            assert np.array_equal(comm.recv(other, status=status, timeout={PATIENCE}), x)
            assert status.tag == key
        ucomm.wait_all(sends)
    """
    launch(2, code, env={"UCX_TLS": "tcp,self", "UCX_TCP_TX_SEG_SIZE": str(segment)}).succeed()
