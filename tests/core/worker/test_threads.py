"""Calls from several threads of one rank."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ranks import FRAGMENTED, LARGE, TINY, assert_same, eventually, noise, on_ranks

import ucomm

THREADS = 4


def in_threads(function):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, range(THREADS)))


@on_ranks(3)
def test_threads_call_collectives_on_their_own_communicators(comm):
    comms = [comm.dup() for _ in range(THREADS)]

    def work(thread):
        own = comms[thread]
        for turn in range(30):
            x = np.arange((1, 700, 50_000)[turn % 3]) + thread
            assert_same(own.allreduce(x), 3 * x)
            assert_same(own.bcast(x * own.rank, turn % 3), x * (turn % 3))
            assert own.allreduce({"x": x, "n": turn})["n"] == 3 * turn
            assert own.allgather((thread, own.rank)) == [(thread, rank) for rank in range(3)]
        return own.split(0, -own.rank).allgather(own.rank)

    assert in_threads(work) == [[2, 1, 0]] * THREADS


@on_ranks(2)
def test_threads_converse_on_one_communicator_beside_its_collectives(comm):
    other = 1 - comm.rank

    def work(thread):
        for turn in range(60):
            x = noise((TINY, FRAGMENTED, LARGE // 4)[turn % 3], thread + turn)
            if thread == 0:
                assert_same(comm.allreduce(x, "max"), x)
            elif thread == 1:
                assert_same(comm.sendrecv(x, dest=other, source=other, tag="swap"), x)
            elif comm.rank == thread % 2:
                comm.send(x, other, thread)
                assert_same(comm.recv(other, thread), x[::-1])
            else:
                comm.send(comm.recv(other, thread)[::-1], other, thread)

    in_threads(work)


@on_ranks(2)
def test_threads_that_compete_for_messages_get_each_exactly_once(comm):
    count = 1000

    def send(thread):
        for index in range(count):
            comm.send((thread, index, bytes(20_000 * (index % 50 == 0))), 1)

    if comm.rank == 0:
        in_threads(send)
        return
    shares = in_threads(lambda _: [comm.recv()[:2] for _ in range(count)])
    assert sorted(itertools.chain(*shares)) == list(itertools.product(range(THREADS), range(count)))
    for share, sender in itertools.product(shares, range(THREADS)):
        indices = [index for thread, index in share if thread == sender]
        assert indices == sorted(indices)


@on_ranks(2)
def test_threads_that_wait_for_one_request_get_the_same_result(comm):
    if comm.rank == 0:
        time.sleep(0.05)
        comm.send([np.arange(length) for length in range(2000)], 1)
    else:
        request = comm.irecv(0)
        results = in_threads(lambda _: request.wait())
        assert len(results[0]) == 2000 and all(result is results[0] for result in results)


@on_ranks(2)
def test_a_sleeping_thread_is_woken_by_another_threads_send_or_cancel(comm):
    request = comm.irecv(comm.rank, "never")
    with ThreadPoolExecutor(3) as pool:
        received = pool.submit(comm.recv, comm.rank, "own")
        probed = pool.submit(comm.probe, comm.rank, "other")
        cancelled = pool.submit(ucomm.wait_any, [request])
        time.sleep(0.03)
        comm.send("hello", comm.rank, "own")
        comm.send(b"abc", comm.rank, "other")
        assert request.cancel()
    assert (received.result(), probed.result().nbytes) == ("hello", 3)
    assert cancelled.result() == (0, None)
    comm.recv(comm.rank, "other")


@on_ranks(2)
def test_a_request_advances_while_another_thread_comes_and_goes(comm):
    """The progress thread gives way to a waiting thread, and must take over when that returns."""
    with ThreadPoolExecutor(1) as pool:
        for turn in range(6):
            out = np.zeros(LARGE, np.uint8)
            if comm.rank == 0:
                comm.irecv(1, "data", out=out)
                pool.submit(comm.recv, 1, "pause").result()
                comm.send(None, 1)
                eventually(lambda out=out: out[-8:].any())
            else:
                time.sleep(0.01 * turn)
                comm.send(None, 0, "pause")
                comm.recv(0)
                comm.send(noise(LARGE), 0, "data")


@on_ranks(2)
def test_threads_that_wait_long_leave_the_wait_loop_and_still_get_their_messages(comm):
    from ucomm.core.worker import debug_state

    count, worker, other = 20, comm._team.worker, 1 - comm.rank
    outs = np.zeros((count, 3))

    def receive(tag):
        if tag % 3 == 0:
            return comm.recv(other, tag, out=outs[tag])
        return comm.recv(other, tag) if tag % 3 == 1 else comm.irecv(other, tag).wait()

    with ThreadPoolExecutor(count) as pool:
        received = pool.map(receive, range(count))
        try:
            eventually(lambda: len(worker.blocked_waits) == count)
            eventually(lambda: debug_state.waiter_count(worker) <= 2)
            with pytest.raises(ucomm.TimeoutError):
                comm.recv(other, count, timeout=0.25)
        finally:
            comm.barrier()
            for tag in range(count):
                comm.send(np.full(3, float(tag)), other, tag)
        assert [x.tolist() for x in received] == [[tag] * 3 for tag in range(count)]
    assert debug_state.pending_requests(worker) == []
