"""The ways into a job, and what each says when the ranks do not fit together."""

import os
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucomm
from ucomm.bootstrap import Store
from ucomm.runtime.rendezvous import _find_oversubscribed

HOST = os.uname().nodename


def join_in_threads(store, *claims, timeout=30):
    """Give the communicator or the exception of each (rank, size)."""
    common = {"store": store.address, "token": store.token, "timeout": timeout}
    with ThreadPoolExecutor(len(claims)) as pool:
        calls = [pool.submit(ucomm.init, rank=rank, size=size, **common) for rank, size in claims]
    return [call.exception() or call.result() for call in calls]


def test_without_a_launcher_the_world_is_one_rank(python, transport):
    code = """
        import ucomm
        comm = ucomm.world()
        comm.send("note", 0)
        print(comm is ucomm.world(), comm.rank, comm.size, comm.allreduce(5), comm.recv())
    """
    assert python(code, env=transport).succeed() == "True 0 1 5 note\n"


def test_four_variables_make_a_job_whose_store_then_ends(by_hand, unused_address, eventually):
    job = by_hand(3, "print(rank, comm.local_rank, comm.allreduce(rank))")
    assert [rank.succeed() for rank in job] == ["0 0 3\n", "1 1 3\n", "2 2 3\n"]
    host, port = unused_address.split(":")

    def refused():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) != 0

    eventually(refused)


def test_under_the_launcher_no_rank_tries_to_start_a_store(launch):
    code = "import ucomm; ucomm.world(); print('ucomm.bootstrap.store.daemon' in sys.modules)"
    assert launch(2, code).succeed() == "False\nFalse\n"


def test_a_rank_that_finishes_without_joining_is_named(launch):
    job = launch(3, "import ucomm\nif rank != 1: ucomm.world()").finish()
    assert job.returncode == 1
    assert "RankFailedError: rank 1 has finished without joining" in job.err


@pytest.mark.lengthy
@pytest.mark.parametrize("method", ["fork", "spawn", "fork from a rank"])
def test_multiprocessing_children_join_and_deliver(
    start, tmp_path, unused_address, transport, method
):
    script = tmp_path / "children.py"
    script.write_text(f"""if True:
    import multiprocessing, signal, time
    import numpy as np, ucomm

    def child(rank):
        signal.alarm(30)  # so that it cannot outlive a failed test
        comm = ucomm.init(store={unused_address!r}, rank=rank, size=2, token="secret")
        assert comm.allreduce(rank) == 1
        if rank == 0:
            comm.isend(np.arange(1e6), 1)
        else:
            time.sleep(0.1)
            assert np.array_equal(comm.recv(0), np.arange(1e6))

    if __name__ == "__main__":
        parent = ucomm.world() if "rank" in {method!r} else None
        context = multiprocessing.get_context({method.split()[0]!r})
        children = [context.Process(target=child, args=(rank,), daemon=True) for rank in (0, 1)]
        [each.start() for each in children]
        [each.join(20) for each in children]
        print([each.exitcode for each in children])
    """)
    parent = start("-W", "ignore", script, env=transport)
    if transport and "rank" in method:
        assert parent.finish().out == "[1, 1]\n"
        assert parent.err.count("this process was forked from a rank") == 2
    else:
        assert parent.succeed() == "[0, 0]\n"


@pytest.mark.lengthy
def test_two_threads_are_ranks_and_leak_nothing(python, unused_address, transport):
    code = """
        import os, sys, time
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, ucomm

        kept = []

        def be(rank, ending):
            comm = ucomm.init(store=sys.argv[1], rank=rank, size=2)
            if rank == 0:
                comm.send(np.arange(1e5), 1, "weights")
            else:
                assert np.array_equal(comm.recv(0, "weights"), np.arange(1e5))
            assert comm.iallreduce(rank).wait() == 1
            if ending == "free":
                comm.free()
            if ending != "drop":
                kept.append(comm)

        def job(ending):
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(be, (0, 1), [ending] * 2))

        def held():
            maps = open("/proc/self/maps").read()
            return (len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")),
                    maps.count("SYSV") + maps.count("/dev/shm"))

        ucomm.world()  # so that what UCX keeps for the process is there already
        before = held()
        for ending in ["drop", "free"] * 3:
            job(ending)
        deadline = time.monotonic() + 20
        while held() != before:
            assert time.monotonic() < deadline, (before, held())
            time.sleep(0.01)
        job("keep")
    """
    python(code, unused_address, env=transport).succeed()


@pytest.mark.lengthy
def test_processes_can_join_at_one_address_again_and_again(python, unused_address, transport):
    code = """
        import sys, ucomm
        rank = int(sys.argv[2])
        for turn in range(5):
            comm = ucomm.init(store=sys.argv[1], rank=rank, size=2, token="secret")
            assert comm.allgather((rank, turn)) == [(0, turn), (1, turn)]
            comm.free()
    """
    for process in [python(code, unused_address, rank, env=transport) for rank in (0, 1)]:
        process.succeed()


def test_jobs_of_different_sizes_can_use_one_store_in_turn(store):
    for size in (2, 3, 1):
        comms = join_in_threads(store, *[(rank, size) for rank in range(size)])
        assert [(comm.rank, comm.size) for comm in comms] == [(r, size) for r in range(size)]


def test_an_ipv6_address_works_or_is_refused_at_once(transport, monkeypatch):
    for name, value in transport.items():
        monkeypatch.setenv(name, value)
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        with pytest.raises(ucomm.ConfigError, match=r"\[::1\]:0"):
            ucomm.init(store="[::1]:0", rank=0, size=1)
        return
    with Store.serve("[::1]:0") as store:
        first, second = join_in_threads(store, (0, 2), (1, 2))
    assert (first.size, second.rank) == (2, 1)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_wrong_token_is_refused(store, rank):
    with pytest.raises(ucomm.ConfigError, match="refused the token"):
        ucomm.init(store=store.address, rank=rank, size=2, token="wrong")


def test_a_duplicate_rank_stops_the_job_and_the_next_one_can_form(store):
    for error in join_in_threads(store, (1, 2), (1, 2)):
        assert isinstance(error, ucomm.ConfigError)
        assert f"rank 1 has come to the job at {store.address} twice" in str(error)
        assert str(error).count(f"on host {HOST}") == 2
    assert [comm.rank for comm in join_in_threads(store, (0, 2), (1, 2))] == [0, 1]


@pytest.mark.parametrize("claims", [[(0, 2), (1, 3)], [(0, 3), (2, 4)]])
def test_ranks_that_disagree_about_the_size_all_hear_of_it(store, claims):
    for error in join_in_threads(store, *claims):
        assert isinstance(error, ucomm.ConfigError)
        for rank, size in claims:
            assert f"rank {rank} on host {HOST} was given {size}" in str(error)


def test_a_missing_rank_is_named_and_joining_can_be_tried_again(store):
    [error] = join_in_threads(store, (1, 3), timeout=0.1)
    assert isinstance(error, ucomm.TimeoutError)
    assert "waiting for ranks 0, 2" in str(error)
    assert [comm.rank for comm in join_in_threads(store, (0, 2), (1, 2))] == [0, 1]


def test_an_interrupted_rank_can_come_again(python, store):
    code = """
        import signal, sys, ucomm
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        ucomm.init(store=sys.argv[1], rank=1, size=2, token=sys.argv[2])
    """
    process = python(code, store.address, store.token)
    store.get("ucomm/0/present", timeout=30)
    os.kill(process.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in process.finish().err
    assert [comm.rank for comm in join_in_threads(store, (0, 2), (1, 2))] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"rank": 2}, ValueError, "rank is 2"),
        ({"rank": -1}, ValueError, "rank is -1"),
        ({"size": 0}, ValueError, "size is 0"),
        ({"rank": "0"}, TypeError, "rank must be an integer"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"store": None}, TypeError, "store address"),
        ({"store": "127.0.0.1"}, ucomm.ConfigError, "host:port"),
        ({"store": "127.0.0.1:0"}, ucomm.ConfigError, "fixed port"),
        ({"token": 5}, TypeError, "token"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
        ({"rank": 1, "timeout": 0.05}, ucomm.TimeoutError, "rank 0 has started"),
    ],
)
def test_bad_arguments_are_refused(unused_address, arguments, kind, text):
    with pytest.raises(kind, match=text):
        ucomm.init(**{"store": unused_address, "rank": 0, "size": 2} | arguments)


@pytest.mark.parametrize(
    ("machines", "ranks", "cores", "expected"),
    [
        ("aa", [2, 2], [{0, 1}, {0, 1}], [True, True]),
        ("ab", [2, 2], [{0, 1}, {0, 1}], [False, False]),
        ("aa", [2, 2], [{0, 1}, {2, 3}], [False, False]),
        ("aa", [2, 1], [{0}, {1, 2, 3}], [True, False]),
    ],
)
def test_the_containers_of_one_machine_compete_for_its_cores(machines, ranks, cores, expected):
    identities = [f"{machine} container{host}" for host, machine in enumerate(machines)]
    by_host = Counter(dict(enumerate(ranks))), dict(enumerate(cores))
    assert _find_oversubscribed(identities, *by_host) == expected
