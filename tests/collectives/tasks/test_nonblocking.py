"""Nonblocking collectives, and the progress thread that advances them."""

import contextlib
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.jobs import Job
from support.ranks import LARGE, assert_same, eventually, noise, on_ranks

import ucomm


def start_all_kinds(comm, length):
    """Pairs of a request and its expected result."""
    rank, size = comm.rank, comm.size
    every = [np.arange(size * length) * (source + 2) + length for source in range(size)]
    x, total, mine = every[rank], sum(every), slice(rank * length, (rank + 1) * length)
    last = size - 1
    return [
        (comm.iallreduce(x), total),
        (comm.ibcast(x, last), every[last]),
        (comm.ibarrier(), None),
        (comm.iallreduce({"a": x, "b": 1.0 * x, "n": 1}), {"a": total, "b": total, "n": size}),
        (comm.iallgather(x), every),
        (comm.ialltoall(x), np.concatenate([theirs[mine] for theirs in every])),
        (comm.ireduce(x, "max", last), every[last] if rank == last else None),
        (comm.iscan(x), sum(every[: rank + 1])),
        (comm.ireduce_scatter(x), total[mine]),
        (comm.iscatter(x, 0), every[0][mine]),
        (comm.igather(str(rank), 0), list(map(str, range(size))) if rank == 0 else None),
        (comm.iallreduce([rank], lambda left, right: left + right), list(range(size))),
    ]


def finish_in_any_order(started, seed):
    random.Random(seed).shuffle(started)
    for request, expected in started:
        np.testing.assert_equal(request.wait(), expected)


def progress_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ucomm-progress"]


def progress_thread_of(comm):
    """A shared job may have others, of engines that earlier tests have started."""
    thread = comm._team.worker.progress_thread
    assert thread in progress_threads()
    return thread


def context_switches(thread):
    lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def is_still(thread):
    before = context_switches(thread)
    time.sleep(0.1)
    status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    return "State:\tS" in status and context_switches(thread) == before  # not just short of a core


@on_ranks(3)
def test_collectives_outstanding_together_can_be_waited_for_in_any_order(comm):
    started = [pair for length in (1, 30_000, 0, 500) for pair in start_all_kinds(comm, length)]
    assert comm.allreduce(1) == 3
    finish_in_any_order(started, comm.rank)


@on_ranks(3)
def test_ranks_may_start_on_several_communicators_in_different_orders(comm):
    comms = [comm, comm.dup(), comm.split(0, -comm.rank), comm.split(comm.rank % 2)]
    for length in 2, 20_000:
        random.Random(comm.rank + length).shuffle(comms)
        finish_in_any_order([p for c in comms for p in start_all_kinds(c, length)], comm.rank)


@on_ranks(2)
def test_a_thousand_collectives_can_be_outstanding(comm):
    requests = [comm.iallreduce(np.array([index, comm.rank])) for index in range(1000)]
    for index in reversed(range(1000)):
        assert requests[index].wait().tolist() == [2 * index, 1]


def advance_without_rank_0(comm, folder, pause):
    """Rank 0 makes no call until the others, who need it, have finished."""
    started = start_all_kinds(comm, 40_000)
    if comm.rank == 0:
        flags = [folder / f"{pause}-{rank}" for rank in range(1, comm.size)]
        eventually(lambda: all(flag.exists() for flag in flags), pause)
    finish_in_any_order(started, 0)
    (folder / f"{pause}-{comm.rank}").touch()


@on_ranks(3)
def test_collectives_advance_while_python_sleeps_or_computes(comm, folder):
    for pause in 0.01, 0:
        advance_without_rank_0(comm.dup(), folder, pause)


@on_ranks(2)
def test_dropped_collectives_fill_out_while_no_rank_calls_ucomm(comm):
    x = np.arange(LARGE // 8)
    summed, spread = x.copy(), x * comm.rank
    tree = {"swapped": x.astype(">i8"), "floats": [1.0 * x]}
    comm.iallreduce(summed, out=summed)
    comm.iallreduce(tree, out=tree)
    comm.ibcast(spread, 1, out=spread)
    totals = summed, tree["swapped"], tree["floats"][0]
    eventually(lambda: (spread == x).all() and all((total == 2 * x).all() for total in totals))


@on_ranks(2)
def test_a_large_message_moves_while_neither_side_calls_ucomm(comm):
    x, out = noise(4 * LARGE), np.zeros(4 * LARGE, np.uint8)
    requests = [comm.isend(x[::2], 1 - comm.rank), comm.irecv(out=out[::2])]
    eventually(lambda: np.array_equal(out[::2], x[::2]))
    ucomm.wait_all(requests)


def test_the_first_call_of_a_process_advances_in_the_background(tmp_path):
    def rank(comm):
        assert not progress_threads()
        total = np.zeros(3)
        request = comm.iallreduce([np.arange(3.0)], out=[total])
        eventually(lambda: total.tolist() == [0, 2, 4])
        return request.wait(30)[0].tolist()

    assert ucomm.spawn(rank, n=2) == [[0, 2, 4]] * 2


@pytest.mark.lengthy
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_progress_thread_never_wakes_while_nothing_is_outstanding(transport):
    # In a shared job, collecting an earlier test's window or request would give the thread work.
    with contextlib.closing(Job(2, transport)) as job:
        job.run(make_only_blocking_calls)


def make_only_blocking_calls(comm):
    other, x = 1 - comm.rank, np.arange(4.0)
    request = comm.irecv(other)
    comm.barrier()
    comm.send(x, other)
    assert_same(request.wait(), x)
    thread = progress_thread_of(comm)
    eventually(lambda: is_still(thread))

    before = context_switches(thread)
    for _ in range(200):
        comm.allreduce(x)
        comm.send(x, other)
        comm.recv(other)
    time.sleep(0.1)
    assert context_switches(thread) - before < 10


@on_ranks(2)
def test_the_progress_thread_sleeps_while_a_receive_has_no_message(comm):
    request = comm.irecv()
    thread = progress_thread_of(comm)
    eventually(lambda: is_still(thread))
    assert request.cancel()


@pytest.mark.lengthy
@on_ranks(2)
def test_a_waiting_rank_sleeps(comm):
    x = noise(LARGE)
    comm.barrier()
    for early, late in [
        (lambda: comm.recv(1), lambda: comm.send(None, 0)),
        (lambda: comm.send(x, 1), lambda: comm.recv(0)),
        (lambda: ucomm.wait_any([comm.ibarrier()]), comm.barrier),
        (comm.barrier, comm.barrier),
    ]:
        if comm.rank == 0:
            start = time.process_time()
            early()
            assert time.process_time() - start < 0.1
        else:
            time.sleep(0.3)
            late()


def test_a_slow_start_of_the_progress_thread_does_not_lead_to_a_second(python):
    """The two would share their wake-ups, and the exit could wait for the wrong one."""
    code = """
        import threading, time, ucomm
        comm = ucomm.world()
        started, start = [], threading.Thread.start
        def start_after_setup(thread):
            started.append(thread.name)
            start(thread)
            if len(started) == 1:  # what another thread might do before this one goes on
                comm.send(1, 0, "first")
                time.sleep(0.2)
                comm.irecv(0, "second").cancel()
        threading.Thread.start = start_after_setup
        print(comm.irecv(0, "first").wait(), started)
    """
    assert python(code).succeed() == "1 ['ucomm-progress']\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_round_of_progress_polls_few_idle_queues_but_reaches_them_all(transport):
    def check(comm):
        from ucomm.collectives.tasks.diagnostics import idle_rounds

        comm._team.worker.stop_progress_thread()  # so that each test() is the only round
        comms = [comm.dup() for _ in range(48)]
        for each in comms:
            each.barrier()
        if comm.rank == 1:
            comm.recv(0)
            return [each.allreduce(np.ones(1))[0] for each in reversed(comms)]
        requests = [each.iallreduce(np.ones(1)) for each in comms]

        def polls_after(rounds):
            for _ in range(rounds):
                assert not requests[0].test()
            return np.array([idle_rounds(each._team) for each in comms])

        while (before := polls_after(1)).min() < 256:
            pass
        assert (polls_after(30) - before).tolist() == [10] * 48
        comm.send(0, 1)
        return [request.wait()[0] for request in requests]

    with contextlib.closing(Job(2, transport)) as job:
        assert job.run(check) == [[2] * 48] * 2
