"""With --keep-going, a rank's failure ends only that rank and its children."""

import signal

import pytest

KILL = "os.kill(os.getpid(), signal.SIGKILL)"

# Rank 0 outlives rank 1 by more than the second that an ordinary job would give it.
OUTLIVE = """
    store = connect()
    if rank == 1:
        store.set("pid", b"%d" % os.getpid())
        {failure}
    pid = int(store.get("pid"))
    while os.path.exists(f"/proc/{{pid}}"):
        time.sleep(0.01)
    time.sleep(1.2)
    print(int(connect().get("pid")) == pid)
"""

# Each rank has three children: a plain one, a daemon, and one that has no environment.
WITH_CHILDREN = """
    def orphan(**options):
        command = ["/bin/sh", "-c", "trap '' TERM; /bin/sleep 100 >/dev/null & echo $!"]
        return int(subprocess.run(command, stdout=subprocess.PIPE, **options).stdout)
    plain = subprocess.Popen(["sleep", "100"]).pid
    print(rank, os.getpid(), plain, orphan(start_new_session=True), orphan(env={}))
    meet()
    sys.stdin.read() if rank == 0 else os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [
        (KILL, 0, "was killed by SIGKILL (signal 9), perhaps for lack of memory"),
        ("raise ValueError('boom')", 1, "exited with status 1: ValueError: boom"),
        ("sys.exit(7)", 7, "exited with status 7"),
    ],
)
def test_the_others_and_the_store_go_on(launch, failure, status, reason):
    done = launch(2, OUTLIVE.format(failure=failure), "--keep-going").finish()
    assert (done.returncode, done.out) == (status, "True\n")
    assert done.err.splitlines()[-1] == f"ucomm.run: rank 1 {reason}"


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        (["pass", "pass"], 0),
        ([KILL, "pass", KILL], 0),
        ([KILL, KILL], 137),
        ([KILL, "pass", "sys.exit(3)"], 137),
    ],
)
def test_success_needs_a_finisher_and_no_error(launch, endings, status):
    done = launch(len(endings), f"exec({endings}[rank])", "--keep-going").finish()
    assert done.returncode == status
    assert ("SIGKILL" in done.err) == (KILL in endings)


def test_only_the_dead_ranks_children_are_ended(launch, state, eventually):
    job = launch(2, WITH_CHILDREN, "--keep-going")
    living, dead = (line.split()[1:] for line in sorted(job.read_until(b"\n", 2).splitlines()))
    eventually(lambda: not any(map(state, dead)))
    assert all(map(state, living))
    assert job.finish().returncode == 0
    assert not any(map(state, living))


def test_an_interrupt_still_ends_the_job(launch, state, eventually):
    job = launch(2, WITH_CHILDREN, "--keep-going")
    living, dead = (line.split()[1:] for line in sorted(job.read_until(b"\n", 2).splitlines()))
    eventually(lambda: not state(dead[0]))
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130
    assert not any(map(state, living + dead))


def test_nobody_waits_for_a_rank_that_died_before_joining(launch):
    code = f"""
        import ucomm
        if rank == 1:
            {KILL}
        try:
            ucomm.world()
        except ucomm.RankFailedError as error:
            print(*error.ranks)
    """
    done = launch(2, code, "--keep-going").finish()
    assert (done.returncode, done.out) == (0, "1\n")
