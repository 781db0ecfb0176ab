"""Ranks that end in good order: with status 0, in silence, and with everything delivered."""

import pytest

ENDINGS = {
    "ranks that never talk": "",
    "a communicator in a global": "assert comm.allreduce(rank) == 3",
    "sends outlive their sender's script": """
        sent = ["small", np.arange(1e4), np.arange(2e6)]
        if rank == 0:
            for x in sent:
                comm.isend(x, 1)
        if rank == 1:
            time.sleep(0.3)
            assert all(np.array_equal(comm.recv(0), x) for x in sent)
    """,
    "dropped collectives complete for the others": """
        requests = [comm.iallreduce(np.arange(1e5)), comm.ibcast({"a": 1}), comm.ibarrier()]
        if rank == 1:
            total, value, _ = ucomm.wait_all(requests)
            assert np.array_equal(total, 3 * np.arange(1e5)) and value == {"a": 1}
    """,
    "work that nothing matches": """
        comm.barrier()
        comm.irecv(tag=1)
        comm.irecv((rank + 1) % size, 2, out=np.empty(9))
        for x in (1, np.ones(10**4), np.ones(10**6)):
            comm.isend(x, (rank + 1) % size, 3)
        if rank == 0:
            comm.ibarrier()
    """,
    "daemon threads blocked in calls": """
        import contextlib, threading
        def block(call, *args):
            with contextlib.suppress(ucomm.Error):
                call(*args)
        calls = [(comm.recv, ucomm.ANY, 1), (comm.send, np.ones(10**6), (rank + 1) % size, 2),
                 (comm.probe, ucomm.ANY, 3), *[(comm.barrier,)] * (rank == 0)]
        for call in calls:
            threading.Thread(target=block, args=call, daemon=True).start()
        time.sleep(0.1)
    """,
    "sends to a rank that is just going": """
        import contextlib, random
        time.sleep(random.Random(rank).uniform(0, 0.05) * rank)
        with contextlib.suppress(ucomm.RankFailedError):
            while rank:
                comm.send(np.ones(1000 * rank**8), 0)
    """,
}


@pytest.mark.lengthy
@pytest.mark.parametrize("code", ENDINGS.values(), ids=ENDINGS)
def test_the_job_ends_cleanly(ranks, code):
    assert ranks(3, code).succeed() == ""


def test_exit_handlers_can_join_and_communicate(launch, transport):
    code = """
        import atexit, ucomm
        def work():
            print(ucomm.world().iallreduce(rank + 1).wait())
        atexit.register(work)
        if rank == 0:
            ucomm.world()
        atexit.register(work)
    """
    assert launch(2, code, env=transport).succeed() == "3\n" * 4


def test_a_rank_sleeps_while_it_waits_to_leave(by_hand, state, eventually):
    code = """
        comm.barrier()
        print("ready", flush=True)
        if rank == 0:
            comm.isend(np.arange(1e6), 1)
        else:
            input()
            print(comm.recv(0)[-1])
    """
    leaving, slow = by_hand(2, code)
    leaving.read_until(b"ready\n")
    samples = []

    def mostly_asleep():
        samples.append(state(leaving.pid))
        return samples[-30:] == ["S"] * 30

    eventually(mostly_asleep)
    assert slow.finish(b"\n").out == "ready\n999999.0\n"
    leaving.succeed()


@pytest.mark.parametrize("before", ["pass", "comm.barrier()"], ids=["strangers", "acquainted"])
def test_a_rank_that_finishes_early_is_named(ranks, before):
    code = f"""
        {before}
        calls = [lambda: comm.recv(1), lambda: comm.send(np.ones(10**6), 1), comm.barrier]
        for call in calls * (rank != 1):
            try:
                call()
            except ucomm.RankFailedError as error:
                print(error.ranks, "rank 1" in str(error))
    """
    assert ranks(2, code).succeed() == "(1,) True\n" * 3


def test_a_large_send_that_has_arrived_fails_if_its_receiver_just_ends(ranks):
    code = """
        other = comm.dup()
        requests = [each.isend(np.ones(10**6), 1) for each in (comm, other) if rank == 0]
        comm.sendrecv(None, dest=1 - rank, source=1 - rank, tag=1)
        for request in requests:
            try:
                request.wait()
            except ucomm.RankFailedError as error:
                print("rank 1 has finished" in str(error))
    """
    assert ranks(2, code).succeed() == "True\n" * 2


def test_a_rank_that_frees_its_communicator_and_lives_on_is_named(by_hand):
    code = """
        if rank == 1:
            comm.free()
            input()
        else:
            comm.recv(1)
    """
    waiting, living = by_hand(2, code)
    assert "RankFailedError: recv: rank 1 " in waiting.finish().err
    assert living.finish(b"\n").returncode == 0


def test_a_send_keeps_a_rank_that_has_freed_its_communicator_in_the_job(by_hand):
    code = """
        if rank == 1:
            request = comm.isend(np.arange(1e6), 0)
            comm.free()
            print(request.wait())
        else:
            time.sleep(0.3)
            print(comm.recv(1)[-1])
    """
    assert [each.succeed() for each in by_hand(2, code)] == ["999999.0\n", "None\n"]
