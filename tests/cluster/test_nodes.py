"""Jobs with a launcher on each host."""

import signal
import sys

import pytest
from support.clusters import LAUNCHER, RING, lines, wait_until
from support.networks import address

CLUSTER = pytest.mark.cluster
SLEEP = "say('up'); time.sleep(600)"


@pytest.fixture
def node(cluster):
    def node(number, code, *flags, host=None, count=2, size=1, store=None, **variables):
        flags += ("-n", size, "--nnodes", count, "--node-rank", number)
        flags += ("--store", f"{store or address(0)}:29400")
        env = {"UCOMM_TOKEN": "secret"} | variables
        host = number if host is None else host
        return cluster.start(host, *LAUNCHER, *flags, cluster.script(code), env=env)

    yield node
    wait_until(lambda: not cluster.pythons(), "the job's processes to end")


def endings(*jobs):
    return [(job.finish().returncode, job.err.splitlines()[-1][11:]) for job in jobs]


def await_ranks(*jobs):
    for job in jobs:
        job.read_until(b"up\n")


def test_nodes_come_in_any_order_with_any_number_of_ranks(node):
    second, first = node(1, RING, "--label", size=2), node(0, RING)
    assert first.succeed() == "0 host0 0 6 tcp\n"
    assert lines(second.succeed()) == ["[1] 1 host1 0 6 shm", "[2] 2 host1 1 6 tcp"]


def test_one_launcher_tells_of_separate_copies(node):
    code = (
        "import subprocess; subprocess.run([sys.executable, '-c', 'import ucomm; ucomm.world()'])"
    )
    errors = "".join(job.finish().err for job in (node(1, code), node(0, code)))
    assert errors.count("ranks 0, 1 have not joined the job") == len(errors.splitlines()) == 1


@pytest.mark.lengthy
def test_a_node_rank_that_is_given_twice_stops_every_launcher(node):
    jobs = node(1, "", count=3), node(1, "", count=3, host=2), node(0, "", count=3)
    for status, line in endings(*jobs):
        assert status == 1 and line.startswith("--node-rank 1 was given twice")
        assert "on host host1" in line and "on host host2" in line


@CLUSTER
def test_a_name_may_resolve_late_and_to_loopback_on_node_0(node, cluster):
    cluster.resolve(0, {"first": "127.0.1.1"})
    jobs = [node(number, RING, store="first") for number in (1, 0)]
    wait_until(lambda: cluster.listens(0, 29400), "the store")
    cluster.resolve(1, {"first": address(0)})
    assert [job.succeed() for job in jobs] == ["1 host1 0 3 tcp\n", "0 host0 0 3 tcp\n"]


@CLUSTER
def test_jobs_can_follow_each_other_at_one_address(cluster, node):
    flags = f"-n 1 --nnodes 2 --store {address(0)}:29400 --node-rank"
    script = cluster.script("say(join().allreduce(int(sys.argv[1])))")
    loops = [
        f"for n in 1 2 3; do {' '.join(LAUNCHER)} {flags} {k} {script} $n; done" for k in (0, 1)
    ]
    jobs = [cluster.start(k, "sh", "-ec", loops[k], env={"UCOMM_TOKEN": "t"}) for k in (0, 1)]
    assert [job.succeed() for job in jobs] == ["2\n4\n6\n"] * 2


@CLUSTER
def test_all_launchers_end_with_the_verdict_on_the_rank_at_fault(node):
    code = """
        comm = join()
        if comm.rank == 1:
            sys.exit(5)
        comm.barrier() if comm.rank == 0 else time.sleep(600)
    """
    results = endings(*[node(number, code, count=3) for number in range(3)])
    [(status, line)] = set(results)
    assert status == 5 and line.startswith("rank 1 on host host1 exited with status 5")


@CLUSTER
def test_a_signal_to_one_launcher_ends_all(node):
    jobs = node(0, SLEEP), node(1, SLEEP)
    await_ranks(*jobs)
    jobs[1].terminate()
    assert endings(*jobs) == [
        (1, "node 1 on host host1: job ended by SIGTERM"),
        (143, "job ended by SIGTERM"),
    ]


@CLUSTER
@pytest.mark.parametrize("lost", [0, 1])
def test_a_killed_launcher_is_named(node, lost):
    jobs = [node(0, SLEEP), node(1, SLEEP)]
    await_ranks(*jobs)
    jobs.pop(lost).kill()
    assert endings(*jobs) == [(1, f"lost the launcher of node {lost} on host host{lost}")]


@CLUSTER
def test_with_keep_going_the_others_outlive_a_killed_launcher(node):
    code = """
        import ucomm
        comm = join()
        say("up")
        try:
            comm.recv(1) if comm.rank == 0 else time.sleep(600)
        except ucomm.RankFailedError:
            time.sleep(1)
            say(comm.shrink().size)
    """
    first, second = (node(number, code, "--keep-going") for number in (0, 1))
    await_ranks(first, second)
    second.kill()
    assert endings(first) == [(0, "rank 1 on host host1 was killed by SIGHUP (signal 1)")]
    assert first.out == "1\n"


@CLUSTER
def test_both_sides_of_a_split_network_end(node, cluster):
    jobs = [node(number, SLEEP, UCOMM_FAILURE_TIMEOUT="3") for number in (0, 1)]
    await_ranks(*jobs)
    cluster.unplug(1)
    try:
        assert endings(*jobs) == [
            (1, "lost the launcher of node 1 on host host1"),
            (1, "lost the job's store at 192.0.2.1:29400, on host host0"),
        ]
    finally:
        cluster.plug_in(1)


@CLUSTER
def test_launchers_that_do_not_fit_together_say_so(node):
    for _, line in endings(node(0, ""), node(1, "", count=3)):
        assert "node 0 on host host0 has" in line and "node 1 on host host1 has" in line
    first = node(0, "", count=3)
    [(status, line)] = endings(node(1, "", UCOMM_TOKEN="wrong"))
    assert status == 1 and line.startswith("node 1 on host host1") and "refused the token" in line
    for _, line in endings(node(0, "", count=3, host=2), first):
        assert line.startswith("--node-rank 0 was given twice")


@CLUSTER
def test_waiting_ends_with_the_limit_or_a_signal(node, cluster):
    [(status, line)] = endings(node(1, "", UCOMM_JOIN_TIMEOUT="1"))
    assert status == 1 and line.startswith("node 1 on host host1 found no node 0 in 1 s")
    assert endings(node(0, "", count=3, UCOMM_JOIN_TIMEOUT="1")) == [
        (1, "node 0 on host host0 waited 1 s for nodes 1, 2")
    ]
    wait_until(lambda: not cluster.listens(0, 29400), "the store's end")
    waiting = node(0, "")
    wait_until(lambda: cluster.listens(0, 29400), "the store")
    waiting.send_signal(signal.SIGTERM)
    assert endings(waiting) == [(143, "job ended by SIGTERM")]


def test_a_signal_that_comes_as_the_store_starts_leaves_no_store(cluster, eventually):
    code = """
        from ucomm import run
        from ucomm.bootstrap.store import daemon
        start = daemon._start
        daemon._start = lambda *a: (start(*a), signal.raise_signal(15))
        sys.exit(run.main("-n 1 --nnodes 2 --node-rank 0 --store 192.0.2.1:29400 -c 1".split()))
    """
    job = cluster.start(0, sys.executable, cluster.script(code), env={"UCOMM_TOKEN": "t"})
    assert endings(job) == [(143, "job ended by SIGTERM")]
    eventually(lambda: not cluster.pythons())
