"""Messages that are left on a freed communicator keep neither memory nor credit."""

import gc
import weakref

import numpy as np
import pytest
from support.ranks import (
    FRAGMENTED,
    LARGE,
    PATIENCE,
    assert_same,
    eventually,
    front,
    noise,
    on_ranks,
)

import ucomm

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


@on_ranks(2)
def test_sends_that_neither_rank_receives_do_not_keep_each_other(comm):
    _, world = front(comm)
    other, arrays = 1 - comm.rank, []

    def watched():
        x = noise(LARGE)
        arrays.append(weakref.ref(x))
        return x

    for _ in range(10):
        native, short_lived = comm.dup(), world.Dup()
        native.isend(watched(), other)
        with pytest.raises(ucomm.TimeoutError):
            native.send(watched(), other, timeout=0)
        short_lived.Isend(watched(), other).Free()
        short_lived.Issend(watched(), comm.rank).Free()
        native.barrier()
        native.free()
        short_lived.Free()
    gc.collect()  # the errors' tracebacks
    comm.barrier()
    eventually(
        lambda: (
            comm.probe(tag="none", block=False) or not any(array() is not None for array in arrays)
        )
    )
    comm.barrier()


@on_ranks(2)
def test_finished_sends_that_are_kept_do_not_keep_them(comm):
    _, world = front(comm)
    other, x, kept = 1 - comm.rank, noise(FRAGMENTED), []
    for _ in range(TURNS):
        native, short_lived = comm.dup(), world.Dup()
        for payload in x, x[:8]:
            kept += native.isend(payload, other), short_lived.Isend(payload, other)
        comm.sendrecv(None, dest=other, source=other)
        native.free()
        short_lived.Free()
    assert_has_credit(comm)


def kept_receive(native, short_lived, other):
    requests = [native.irecv(other, 1), native.irecv(other, 1, out=np.empty(1))]
    cancelled, handle = native.irecv(other, 2), short_lived.Irecv(np.empty(1), other, 1)
    for _ in requests:
        native.send(np.ones(1), other, 1)
    short_lived.Send(np.ones(1), other, 1)
    eventually(lambda: all(request.test() for request in requests) and cancelled.cancel())
    eventually(lambda: handle._state.test())  # any call on the handle would take the result
    return requests, cancelled, handle


def kept_sendrecv(native, short_lived, other):
    request = native.isendrecv(np.ones(1), dest=other, source=other, tag=1)
    handle = short_lived.Isendrecv(np.ones(1), other, 1, np.empty(1), other, 1)
    eventually(lambda: request.test() and handle.Get_status())
    return request, handle


def kept_sendrecv_whose_send_is_pending(native, short_lived, other):
    """Each rank receives from itself, and sends what the other never receives."""
    native.send(None, native.rank, 1)
    short_lived.Send(np.ones(1), native.rank, 1)
    return (
        native.isendrecv(noise(LARGE), dest=other, source=native.rank, tag=1),
        short_lived.Isendrecv(noise(LARGE), other, 1, np.empty(1), native.rank, 1),
    )


def outlive_their_communicators(comm, start):
    _, world = front(comm)
    native, short_lived = comm.dup(), world.Dup()
    teams = [weakref.ref(each._state.team) for each in (front(native)[1], short_lived)]
    kept = start(native, short_lived, 1 - comm.rank)
    comm.barrier()
    native.free()
    short_lived.Free()
    gc.collect()
    assert kept and [team() for team in teams] == [None, None]
    comm.barrier()


@pytest.mark.parametrize(
    "start", [kept_receive, kept_sendrecv, kept_sendrecv_whose_send_is_pending]
)
def test_requests_that_await_no_message_do_not_keep_the_communicator(job, start):
    job(2, "shm").run(outlive_their_communicators, start, limit=2 * PATIENCE)


@on_ranks(2)
def test_a_pending_send_is_still_delivered(comm):
    _, world = front(comm)
    native, short_lived, x = comm.dup(), world.Dup(), noise(LARGE)
    if comm.rank == 0:
        first, second = native.isend(x, 1), short_lived.Isend(x, 1)
        native.free()
        short_lived.Free()
        gc.collect()
        assert not (first.test() or second.Test())
        with pytest.raises(ucomm.TimeoutError, match="isend to rank 1"):
            first.wait(0.7)  # long enough to be reported as a stall
        comm.barrier()
        assert first.wait(PATIENCE) is None and second.Wait()
    else:
        comm.barrier()
        room = np.empty_like(x)
        assert_same(native.recv(0), x)
        short_lived.Recv(room, 0)
        assert_same(room, x)


@on_ranks(2, ["shm"])
def test_a_pending_send_still_hears_of_a_revocation(comm):
    mpi, world = front(comm)
    short_lived = world.Dup()
    if comm.rank == 0:
        request = short_lived.Isend(noise(LARGE), 1)
        short_lived.Free()
        comm.barrier()
        with pytest.raises(mpi.Exception) as caught:
            request.Wait()
        assert caught.value.Get_error_class() == mpi.ERR_REVOKED
    else:
        comm.barrier()
        short_lived.Revoke()
    comm.barrier()


@pytest.mark.lengthy
@on_ranks(2, ["shm"])
def test_a_pending_send_still_shows_in_a_deadlock(comm):
    short_lived = comm.dup()
    if comm.rank == 0:
        request = short_lived.isend(noise(LARGE), 1)
        short_lived.free()
    with pytest.raises(ucomm.DeadlockError, match="isend to rank 1"):
        request.wait() if comm.rank == 0 else comm.recv(0)
    comm.barrier()
