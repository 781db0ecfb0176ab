"""Messages that are left on a freed communicator keep neither memory nor credit."""

import gc

import numpy as np
from support.ranks import FRAGMENTED, LARGE, PATIENCE, assert_same, front, noise, on_ranks

TURNS = 130  # of FRAGMENTED bytes, which is more than all the credit


def assert_has_credit(comm):
    other, x = 1 - comm.rank, noise(FRAGMENTED)
    comm.sendrecv(None, dest=other, source=other)
    comm.sendrecv(None, dest=other, source=other)  # which follows the credit for the first
    for _ in range(80):
        comm.send(x, other, timeout=PATIENCE)
    for _ in range(80):
        assert_same(comm.recv(other), x)


@on_ranks(2)
def test_those_that_have_arrived_are_dropped(comm):
    other, x = 1 - comm.rank, noise(FRAGMENTED)
    kept = comm.dup()
    kept.send("kept", other)
    for turn in range(TURNS):
        short_lived = comm.dup()
        short_lived.send(x, other, "key" if turn % 2 else turn)
        comm.sendrecv(None, dest=other, source=other)
        short_lived.free()
    assert_has_credit(comm)
    assert kept.recv(other) == "kept"


@on_ranks(2)
def test_those_that_arrive_later_are_dropped_and_their_sends_end(comm):
    short_lived = comm.dup()
    if comm.rank == 0:
        early = short_lived.isend(noise(LARGE), 1)
    comm.sendrecv(None, dest=1 - comm.rank, source=1 - comm.rank)
    if comm.rank == 1:
        short_lived.free()
    comm.barrier()
    if comm.rank == 0:
        early.wait(PATIENCE)
        for nbytes in [LARGE] + [FRAGMENTED] * TURNS:
            short_lived.send(noise(nbytes), 1, timeout=PATIENCE)
    assert_has_credit(comm)


@on_ranks(2, ["tcp"])
def test_so_are_those_of_a_collective_that_one_rank_never_called(comm):
    x = noise(4000)
    for _ in range(20):
        short_lived = comm.dup()
        short_lived.barrier()  # a communicator's first collective waits for all ranks
        for _ in range(150 if comm.rank == 0 else 0):
            short_lived.bcast(x, timeout=PATIENCE)
        comm.barrier()
        short_lived.free()
    assert_has_credit(comm)


@on_ranks(2, ["shm"])
def test_a_pending_receive_and_a_matched_probe_still_get_theirs(comm):
    _, world = front(comm)
    native, short_lived = comm.dup(), world.Dup()
    if comm.rank == 0:
        short_lived.send("probed", 1)
        comm.barrier()
        native.send(np.arange(3), 1)
        short_lived.Free()
    else:
        request, message = native.irecv(0), short_lived.mprobe(0)
        native.free()
        short_lived.Free()
        gc.collect()
        comm.barrier()
        assert message.recv() == "probed"
        assert_same(request.wait(PATIENCE), np.arange(3))
