"""Timeouts and Ctrl-C lose nothing, and leave a state that the error describes."""

import contextlib
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from support.ranks import LARGE, PATIENCE, assert_same, eventually, interrupted, noise, on_ranks

import ucomm

BRIEF = 0.03


def timed_out(call, text):
    start = time.monotonic()
    with pytest.raises(ucomm.TimeoutError, match=text) as caught:
        call(timeout=BRIEF)
    assert BRIEF <= time.monotonic() - start < PATIENCE
    return caught.value


def ended_by_ctrl_c(call, _text):
    with interrupted(BRIEF) as caught:
        call()
    return caught.value


WAYS_TO_GIVE_UP = timed_out, ended_by_ctrl_c


@on_ranks(2)
def test_an_unmatched_receive_is_cancelled_and_can_be_retried(comm):
    other, out = 1 - comm.rank, np.zeros(3, int)
    for give_up in WAYS_TO_GIVE_UP:
        for call in (
            lambda **limit: comm.recv(other, "key", out=out, **limit),
            lambda **limit: comm.sendrecv(None, dest=None, source=other, tag="key", **limit),
        ):
            assert give_up(call, f"recv from rank {other} with tag 'key'").request is None
        give_up(comm.probe, "probe from any rank")
        comm.barrier()
        comm.send(np.arange(1, 4), other, "key")
        assert_same(comm.recv(), np.arange(1, 4))
        assert not out.any()
        comm.barrier()


@on_ranks(2)
def test_an_unfinished_send_can_be_waited_on_through_the_error(comm):
    other, x = 1 - comm.rank, noise(LARGE)
    for give_up in WAYS_TO_GIVE_UP:
        error = give_up(lambda **limit: comm.send(x, other, 3, **limit), "send to rank")
        assert give_up(error.request.wait, f"rank {other} with tag 3").request is error.request
        comm.barrier()
        assert_same(comm.recv(), noise(LARGE))
        assert error.request.wait() is None


@on_ranks(2)
def test_a_send_that_timed_out_is_delivered_though_its_error_is_dropped(comm):
    with contextlib.suppress(TimeoutError):
        comm.send(noise(LARGE), 1 - comm.rank, timeout=0)
    comm.barrier()
    assert_same(comm.recv(), noise(LARGE))


@on_ranks(2)
def test_a_half_finished_sendrecv_can_be_waited_on_through_the_error(comm):
    for give_up in WAYS_TO_GIVE_UP:
        if comm.rank == 0:
            error = give_up(
                lambda **limit: comm.sendrecv("question", dest=1, source=1, **limit),
                "sendrecv from rank 1",
            )
        comm.barrier()
        if comm.rank == 0:
            assert error.request.wait() == "answer to question"
        else:
            comm.send(f"answer to {comm.recv(0)}", 0)


@on_ranks(2)
def test_giving_up_on_a_wait_leaves_its_requests_pending(comm):
    other = 1 - comm.rank
    requests = [comm.irecv(other, tag) for tag in range(2)]
    for give_up in WAYS_TO_GIVE_UP:
        assert give_up(requests[1].wait, "tag 1").request is requests[1]
        error = give_up(lambda **limit: ucomm.wait_all(requests, **limit), "tag 0")
        assert error.request is requests[0]
        give_up(lambda **limit: ucomm.wait_any(requests, **limit), "tag 0.*tag 1")
    comm.barrier()
    for tag in range(2):
        comm.send(tag, other, tag)
    assert ucomm.wait_all(requests, timeout=PATIENCE) == [0, 1]


@on_ranks(2)
def test_timeouts_that_race_with_arrival_lose_nothing(comm):
    timeouts = 0
    for index in range(300):
        x = np.arange(index, index + (1, 10_000, 100_000)[index % 3])
        if comm.rank == 0:
            time.sleep(2e-4 * (index % 4))
            comm.send(x, 1)
            continue
        result = None
        while result is None:
            try:
                result = comm.recv(0, timeout=1e-5 * (index % 7))
            except TimeoutError as error:
                timeouts += 1
                result = error.request and error.request.wait()
        assert_same(result, x)
    assert comm.rank == 0 or timeouts > 0


@on_ranks(2)
def test_other_traffic_does_not_put_off_a_timeout_or_ctrl_c(comm, folder):
    if comm.rank == 0:
        while not (folder / "enough").exists():
            comm.send(b"", 1, "chatter")
            comm.recv(1, "chatter")
        comm.send(None, 1, "chatter")
        return

    def chatter():
        while comm.recv(0, "chatter") is not None:
            comm.send(b"", 0, "chatter")

    thread = threading.Thread(target=chatter, daemon=True)
    thread.start()
    request = comm.irecv(0, "never")
    for give_up in WAYS_TO_GIVE_UP:
        give_up(lambda **limit: comm.recv(0, "never", **limit), "never")
        give_up(lambda **limit: comm.probe(0, "never", **limit), "never")
        give_up(lambda **limit: ucomm.wait_any([request], **limit), "never")
    (folder / "enough").touch()
    thread.join()
    assert request.cancel()


@on_ranks(2)
def test_a_signal_handler_that_returns_runs_during_a_wait_and_may_communicate(comm):
    if comm.rank == 1:
        comm.send(comm.recv(0) + 1, 0)
        return
    previous = signal.signal(signal.SIGALRM, lambda *_: comm.send(1, 1))
    signal.setitimer(signal.ITIMER_REAL, BRIEF)
    assert comm.recv(1) == 2
    signal.signal(signal.SIGALRM, previous)


@on_ranks(2, ["shm"])
def test_a_timeout_error_is_the_builtin_too_and_can_be_pickled(comm):
    request = comm.irecv()
    error = timed_out(request.wait, "irecv")
    assert isinstance(error, TimeoutError) and isinstance(error, ucomm.Error)
    assert pickle.loads(pickle.dumps(error)).args == error.args
    assert request.cancel()


def collectives(comm):
    """Calls of one step and of several, with what each returns on two ranks."""
    ones = np.ones(LARGE // 8)
    yield comm.barrier, None
    yield lambda **limit: comm.allreduce(ones, **limit), 2 * ones
    yield lambda **limit: comm.allreduce([ones[:2], np.ones(2, int)], **limit), [[2, 2], [2, 2]]
    yield lambda **limit: comm.bcast(ones, 1, **limit), ones


@on_ranks(2)
def test_a_collective_that_was_given_up_can_be_finished_through_the_error(comm):
    for give_up in WAYS_TO_GIVE_UP:
        for call, expected in collectives(comm.dup()):
            if comm.rank == 0:
                error = give_up(call, "waiting for rank 1")
                comm.send("come", 1)
                result = error.request.wait()
            else:
                comm.recv(0)
                result = call()
            assert np.array_equal(result, expected)


@on_ranks(3)
def test_abandoning_a_collective_revokes_the_communicator_on_every_rank(comm):
    revoked = {"expected_exception": ucomm.ClosedError, "match": "revoked, because rank 0 gave up"}
    for give_up, used_before in zip(WAYS_TO_GIVE_UP * 2, (False, False, True, True), strict=True):
        doomed = comm.dup()
        if used_before:
            doomed.barrier()
        x = np.ones(LARGE // 8)
        waiting = doomed.iallreduce(x) if comm.rank == 1 else None
        if comm.rank == 0:
            give_up(lambda x=x, doomed=doomed, **limit: doomed.allreduce(x, **limit), "allreduce")
            with pytest.raises(**revoked):
                doomed.barrier()
        elif comm.rank == 1:
            with pytest.raises(**revoked):
                waiting.wait()
        comm.barrier()
        with pytest.raises(**revoked):
            doomed.allreduce(x)
        assert doomed.sendrecv(1, dest=(comm.rank + 1) % 3, source=ucomm.ANY) == 1
        assert comm.allreduce(1) == 3


@on_ranks(2)
def test_a_timed_wait_on_a_nonblocking_collective_revokes_nothing(comm, folder):
    if comm.rank == 1:
        eventually((folder / "timed out").exists)
    first = comm.iallreduce(1)
    if comm.rank == 0:
        timed_out(first.wait, "allreduce")
        (folder / "timed out").touch()
    assert (comm.allreduce(2), first.wait()) == (4, 2)
