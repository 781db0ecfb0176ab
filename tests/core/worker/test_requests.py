"""Waiting for, testing, cancelling and dropping requests."""

import copy
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ranks import FRAGMENTED, LARGE, TINY, assert_same, eventually, noise, on_ranks

import ucomm


@on_ranks(2)
def test_wait_can_be_repeated_and_test_alone_makes_progress(comm):
    other = 1 - comm.rank
    receive = comm.irecv(other, "key")
    assert receive.test() is False
    assert f"irecv from rank {other} with tag 'key', pending" in repr(receive)
    comm.barrier()
    send = comm.isend(noise(LARGE), other, "key")
    while not (receive.test() and send.test()):
        pass
    assert receive.wait(timeout=0) is receive.wait()
    assert_same(receive.wait(), noise(LARGE))
    assert send.wait() is send.wait() is None


@on_ranks(2)
def test_a_cancelled_receive_takes_nothing(comm):
    out = np.zeros(3, int)
    cancelled, kept = comm.irecv(out=out), comm.irecv()
    assert cancelled.cancel() and cancelled.cancel() and cancelled.test()
    assert cancelled.wait() is None
    comm.barrier()
    comm.send(np.arange(1, 4), 1 - comm.rank)
    assert_same(kept.wait(), np.arange(1, 4))
    assert not out.any()


@on_ranks(2)
def test_only_an_unmatched_receive_can_be_cancelled(comm):
    other = 1 - comm.rank
    send = comm.isend(noise(LARGE), other)
    barrier = comm.ibarrier()
    assert not send.cancel() and not barrier.cancel()
    comm.probe(other)
    receive = comm.irecv(other)
    assert not receive.cancel()
    assert_same(ucomm.wait_all([receive, send, barrier])[0], noise(LARGE))


@on_ranks(2)
def test_cancelling_in_a_race_with_arrival_loses_and_repeats_nothing(comm):
    for index in range(2000):
        x = np.arange(index, index + (1, 3000, 1, 40_000)[index % 4])
        if comm.rank == 0:
            comm.send(x, 1)
            continue
        while (receive := comm.irecv(0)).test() is False and receive.cancel():
            pass
        assert_same(receive.wait(), x)


@on_ranks(2)
def test_wait_all_gives_results_in_order(comm):
    other = 1 - comm.rank
    requests = [comm.irecv(other, 1), comm.iallreduce(comm.rank + 1), comm.irecv(other, 0)]
    requests += [comm.isend("zero", other, 0), comm.isend("one", other, 1), requests[0]]
    assert ucomm.wait_all(iter(requests)) == ["one", 3, "zero", None, None, "one"]
    assert ucomm.wait_all([]) == []


@on_ranks(2)
def test_wait_all_finishes_the_rest_before_it_raises(comm):
    other, out = 1 - comm.rank, np.zeros(LARGE, np.uint8)
    requests = [comm.irecv(other, 0, out=np.zeros(1)), comm.irecv(other, 1, out=out)]
    requests += [comm.isend(np.zeros(2), other, 0), comm.isend(noise(LARGE), other, 1)]
    for _ in range(2):
        with pytest.raises(ucomm.MismatchError):
            ucomm.wait_all(requests)
    assert_same(out, noise(LARGE))
    comm.recv(other, 0)


@on_ranks(2)
def test_wait_any_gives_the_request_that_has_finished(comm):
    order = [2, 0, 3, 1]
    if comm.rank == 0:
        for tag in order:
            comm.send(f"message {tag}", 1, tag)
            comm.recv(1)
        return
    pending = {tag: comm.irecv(0, tag) for tag in range(4)}
    for tag in order:
        assert ucomm.wait_any(pending.values()) == (list(pending).index(tag), f"message {tag}")
        del pending[tag]
        comm.send(None, 0)


@on_ranks(2, ["shm"])
def test_misuse_of_requests_is_refused(comm):
    request = comm.isend(1, comm.rank)
    with pytest.raises(ValueError, match="at least one"):
        ucomm.wait_any([])
    for wait in ucomm.wait_all, ucomm.wait_any:
        with pytest.raises(TypeError, match="item 1 is None"):
            wait([request, None])
    with pytest.raises(TypeError, match="come from calls"):
        ucomm.Request()
    with pytest.raises(TypeError, match="pickled or copied"):
        copy.copy(request)
    assert comm.recv() == 1


@on_ranks(2)
def test_a_dropped_send_keeps_its_array_until_it_is_delivered(comm, folder):
    sizes = (TINY, FRAGMENTED, LARGE)
    if comm.rank == 0:
        references = []
        for nbytes in sizes:
            for wrap in np.asarray, lambda x: [x]:
                x = noise(nbytes)
                references.append(weakref.ref(x))
                comm.isend(wrap(x), 1)
        del x
        gc.collect()
        assert references[-1]() is not None and references[-2]() is not None
        (folder / "dropped").touch()
        eventually(lambda: all(reference() is None for reference in references))
    else:
        eventually((folder / "dropped").exists)
        for nbytes in sizes:
            assert_same(comm.recv(0), noise(nbytes))
            assert_same(comm.recv(0)[0], noise(nbytes))


@on_ranks(2)
def test_a_dropped_receive_still_fills_out_and_status(comm):
    x = noise(LARGE).view("i4")
    plain, swapped, leaf = np.zeros_like(x), np.zeros(x.shape, ">i4"), np.zeros_like(x)
    status = ucomm.Status()
    if comm.rank == 1:
        comm.irecv(0)
        comm.irecv(0, out=np.empty_like(x))
        comm.irecv(0, out=plain, status=status)
        comm.irecv(0, out=swapped)
        comm.irecv(0, out=[leaf])
        gc.collect()
    comm.barrier()
    if comm.rank == 0:
        for tag, payload in enumerate([x, x, x, x, [x], "last"]):
            comm.send(payload, 1, tag)
    else:
        eventually(lambda: status.tag == 2 and all((a == x).all() for a in (plain, swapped, leaf)))
        assert comm.recv(0) == "last"


@on_ranks(2)
def test_a_dropped_sendrecv_completes(comm):
    other, x = 1 - comm.rank, noise(LARGE, comm.rank)
    comm.isendrecv(x, dest=other, source=other, out=x)
    gc.collect()
    expected = noise(LARGE, other)
    eventually(lambda: np.array_equal(x, expected))


@on_ranks(2)
def test_requests_outlive_their_communicator(comm):
    other, brief = 1 - comm.rank, comm.dup()
    requests = [brief.irecv(other), brief.isend(noise(LARGE), other), brief.iallreduce(1)]
    brief.free()
    with pytest.raises(ucomm.ClosedError):
        brief.send(1, other)
    del brief
    gc.collect()
    received, _, total = ucomm.wait_all(requests)
    assert_same(received, noise(LARGE))
    assert total == 2


@on_ranks(2, ["shm"])
def test_a_bytearray_cannot_be_resized_while_a_request_uses_it_but_can_afterwards(comm):
    held = bytearray(LARGE)
    request = comm.isend(held, 1, 0) if comm.rank == 0 else comm.irecv(0, 1, out=held)
    with pytest.raises(BufferError):
        held.clear()
    comm.barrier()
    if comm.rank == 0:
        comm.send(bytes(LARGE), 1, 1)
    else:
        comm.recv(0, 0)
    request.wait()
    held.clear()


@on_ranks(2)
def test_polls_of_a_large_request_with_work_between_leave_the_progress_thread_on(comm):
    from ucomm.core.worker import debug_state

    x, worker = np.ones(LARGE), comm._team.worker
    comm.barrier()
    if comm.rank == 0:
        request = comm.iallreduce(x)
        waits = debug_state.wait_count(worker)
        for _ in range(10):
            time.sleep(1e-4)
            assert not request.test()
        assert debug_state.wait_count(worker) == waits
        comm.send(0, 1)
    else:
        comm.recv(0)
        request = comm.iallreduce(x)
    assert_same(request.wait(), 2 * x)


@on_ranks(2)
def test_a_blocked_wait_any_lists_each_edge_once_and_keeps_the_list(comm):
    from ucomm.core.worker import debug_state

    if comm.rank == 1:
        comm.recv(0)
        comm.send("last", 0, 999)
        return
    worker = comm._team.worker
    requests = [comm.irecv(1, tag) for tag in range(1000)]

    def edges():
        return debug_state.wait_for_edges_of(worker.blocked_waits[0].request)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ucomm.wait_any, requests)
        try:
            eventually(lambda: worker.blocked_waits)
            assert [edge["any"] for edge in edges()] == [[1]]
            eventually(lambda: edges()[0] is edges()[0])
        finally:
            comm.send(0, 1)
        assert waiting.result() == (999, "last")
    assert all(request.cancel() for request in requests[:-1])
