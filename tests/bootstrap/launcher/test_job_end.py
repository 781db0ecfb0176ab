"""However a job ends, the launcher says why and leaves nothing behind."""

import ctypes
import os
import signal
from pathlib import Path

import pytest

# Each rank has a child that hides in a session of its own, as a daemon does.
WITH_CHILDREN = """
    hidden = subprocess.run(
        ["sh", "-c", "trap '' TERM; sleep 100 >/dev/null & echo $!"],
        start_new_session=True,
        stdout=subprocess.PIPE,
    )
    print(os.getppid(), os.getpid(), int(hidden.stdout))
    sys.stdin.read() if rank == 0 else time.sleep(100)
"""

COUNT_INTERRUPTS = """
    store = connect()
    try:
        print("ready")
        store.get("never") if rank else any(False for _ in iter(int, 1))
    except KeyboardInterrupt:
        time.sleep(0.3)  # a second interrupt would land here
        store.barrier("clean", size)
        print("cleaned up")
"""

# Stands in for a shell: runs its arguments as the foreground job of the terminal on stdin.
SHELL = """
import fcntl, os, signal, subprocess, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
def foreground():
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    signal.signal(signal.SIGTTOU, signal.SIG_DFL)
command = [sys.executable, "-m", "ucomm.run", *sys.argv[1:]]
job = subprocess.Popen(command, process_group=0, preexec_fn=foreground)
print("launcher", job.pid, flush=True)
sys.exit(job.wait())
"""


def read_pids(job, size):
    """Rows of (supervisor, rank, child)."""
    return [list(map(int, line.split())) for line in job.read_until(b"\n", size).splitlines()]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [
        ("raise ValueError('boom')", 1, "exited with status 1: ValueError: boom"),
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGUSR2)", 140, "was killed by SIGUSR2 (signal 12)"),
    ],
)
def test_one_failure_ends_even_ranks_that_ignore_sigterm(launch, failure, status, reason):
    code = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN if rank else signal.SIG_DFL)
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)  # perf starts its children with it ignored
        meet()
        if rank == 1:
            {failure}
        time.sleep(100)
    """
    done = launch(3, code).finish()
    assert done.returncode == status
    assert done.err.splitlines()[-1] == f"ucomm.run: rank 1 {reason}"
    assert ("Traceback" in done.err) == failure.startswith("raise")


def test_the_cause_is_blamed_although_its_echo_exits_first(launch):
    code = """
        from ucomm.errors import RankFailedError
        store = connect()
        if rank == 0:
            store.set("echo", b"%d" % os.getpid())
            store.get("failing")
            raise RankFailedError("rank 1 failed", [1])
        echo = int(store.get("echo"))
        store.set("failing", b"")
        while os.path.exists(f"/proc/{echo}"):
            time.sleep(0.001)
        os._exit(5)
    """
    done = launch(2, code).finish()
    assert done.returncode == 5
    assert done.err.endswith("ucomm.run: rank 1 exited with status 5 (rank 0 also failed)\n")


def test_the_cause_is_blamed_although_it_is_slow_to_exit(launch):
    code = """
        import atexit
        from ucomm.errors import RankFailedError
        store = connect()
        if rank == 0:
            store.get("failed")
            raise RankFailedError("rank 1 failed", [1])
        atexit.register(time.sleep, 100)
        atexit.register(store.set, "failed", b"")
        raise ValueError("boom")
    """
    done = launch(2, code).finish()
    assert done.returncode == 1
    assert done.err.endswith("ucomm.run: rank 1 raised ValueError: boom (rank 0 also failed)\n")


def test_a_rank_that_finishes_early_does_not_end_a_slow_one(launch):
    done = launch(2, "meet(); time.sleep(0.8 * rank); print(rank)").finish()
    assert (done.returncode, done.out) == (0, "0\n1\n")


@pytest.mark.parametrize(
    ("target", "number", "status", "text"),
    [
        ("launcher", signal.SIGTERM, 143, "ended by SIGTERM"),
        ("launcher", signal.SIGHUP, 129, "ended by SIGHUP"),
        ("launcher", signal.SIGKILL, -9, ""),
        ("group", signal.SIGKILL, -9, ""),
        ("supervisor", signal.SIGKILL, 1, "supervisor process was killed by SIGKILL"),
        ("rank", signal.SIGKILL, 137, "was killed by SIGKILL"),
    ],
)
def test_nothing_survives_a_signal(launch, state, eventually, target, number, status, text):
    job = launch(2, WITH_CHILDREN, process_group=0, before=["env", "--default-signal=HUP"])
    rows = read_pids(job, 2)
    pid = {"launcher": job.pid, "group": -job.pid, "supervisor": rows[0][0], "rank": rows[0][1]}
    os.kill(pid[target], number)
    assert job.wait(60) == status
    if status < 0:
        eventually(lambda: not state(rows[0][0]))
    assert not any(state(pid) for row in rows for pid in row)
    assert text in job.finish().err


def test_a_supervisor_that_is_stopped_in_a_timed_wait_goes_on(launch):
    """It waits a quarter of a second after rank 1's exit."""
    code = """
        store = connect()
        if rank == 1:
            sys.exit(store.set("pid", b"%d" % os.getpid()))
        pid = int(store.get("pid"))
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.01)
        time.sleep(0.05)
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(os.getppid(), signal.SIGCONT)
        time.sleep(0.05)
        print("done")
    """
    assert launch(2, code).succeed() == "done\n"


def test_nothing_survives_a_job_that_succeeds(launch, state):
    job = launch(1, WITH_CHILDREN)
    (pids,) = read_pids(job, 1)
    assert job.finish().returncode == 0
    assert not any(map(state, pids))


def test_a_ranks_shared_memory_is_removed_when_the_launcher_is_killed(launch, eventually):
    code = """
        from multiprocessing import resource_tracker, shared_memory
        segment = shared_memory.SharedMemory(create=True, size=1)
        resource_tracker.unregister("/ready", "noop")  # makes the tracker, once it runs, complain
        print(segment.name)
        time.sleep(100)
    """
    job = launch(1, code)
    segment = Path("/dev/shm", job.read_until(b"\n").decode().strip())
    job.read_until(b"KeyError", descriptor=job.stderr.fileno())
    assert segment.exists()
    job.kill()
    eventually(lambda: not segment.exists())


def test_nohup_is_honoured(launch):
    job = launch(1, "print('ready'); print(input())", before=["nohup"])
    job.read_until(b"ready\n")
    job.send_signal(signal.SIGHUP)
    assert (job.finish(b"alive\n").out, job.returncode) == ("alive\n", 0)


@pytest.mark.parametrize("to_group", [False, True])
def test_an_interrupt_reaches_every_rank_once(launch, to_group):
    job = launch(3, COUNT_INTERRUPTS, process_group=0)
    job.read_until(b"ready\n", 3)
    os.kill(-job.pid if to_group else job.pid, signal.SIGINT)
    assert (job.finish().out, job.returncode) == ("cleaned up\n" * 3, 130)


STUBBORN = "signal.signal(signal.SIGINT, signal.SIG_IGN); print(os.getpid()); time.sleep(100)"


def test_a_rank_that_ignores_an_interrupt_is_killed_after_the_grace_period(launch, state):
    job = launch(1, STUBBORN, "--grace", "0.2")
    pid = job.read_until(b"\n")
    job.send_signal(signal.SIGINT)
    assert (job.finish().returncode, state(pid)) == (130, None)


def test_another_interrupt_cuts_the_grace_period_short(launch, eventually):
    job = launch(1, STUBBORN, "--grace", "600")
    job.read_until(b"\n")
    eventually(lambda: job.send_signal(signal.SIGINT) or job.poll() is not None)
    assert job.returncode == 130


@pytest.mark.lengthy
def test_a_stalled_reader_does_not_stop_a_signal_from_ending_the_job(launch, state, eventually):
    job = launch(1, "print(os.getpid()); print('x' * 10**8)", "--grace", "0")
    pid = job.read_until(b"\n")
    job.read_until(b"x")
    job.terminate()
    eventually(lambda: not state(pid))
    assert job.wait(60) == 143


def test_a_terminal_can_answer_suspend_and_interrupt(launch, state, eventually):
    ask = """
    if rank == 0:
        print("hello", input("name? "), sys.stdin.isatty(), os.getpid())
    meet()
    """
    terminal, device = os.openpty()
    files = {"stdin": device, "stdout": device, "stderr": device}
    job = launch(2, ask + COUNT_INTERRUPTS, launcher=("-c", SHELL), start_new_session=True, **files)
    try:
        launcher = int(job.read_until(b"name? ", descriptor=terminal).split()[1])
        os.write(terminal, b"Ada\n")
        said = job.read_until(b"ready", 2, terminal).partition(b"hello Ada True")[2]
        rank = int(said.split()[0])
        os.write(terminal, b"\x1a")
        eventually(lambda: state(launcher) == state(rank) == "T")
        os.kill(launcher, signal.SIGCONT)
        eventually(lambda: state(rank) == "R")
        os.write(terminal, b"\x03")
        assert job.read_until(b"SIGINT", descriptor=terminal).count(b"cleaned up") == 2
        assert job.wait(60) == 130
    finally:
        os.close(device)
        os.close(terminal)  # hangs up on whatever is left


def test_a_segment_that_a_kill_left_half_made_is_removed_but_none_with_data(launch):
    """Each rank leaves a user's, one with data, and one like UCX's and a window's."""
    code = """
        import ctypes, ucomm
        window = ucomm.world().allocate_window(1)
        rows = [line.split() for line in open("/proc/sysvipc/shm")]
        modes = {int(row[2][-3:], 8) for row in rows if row[4] == str(os.getpid())}
        libc = ctypes.CDLL(None)
        libc.shmat.restype = ctypes.c_void_p
        segments = [libc.shmget(0, 4096, mode) for mode in (0o600, min(modes), *modes)]
        ctypes.memset(libc.shmat(segments[1], None, 0), 1, 1)
        print(*segments, flush=True)
        meet()
        time.sleep(100) if rank else os.kill(os.getpid(), signal.SIGKILL)
    """
    lines = launch(2, code).finish().out.splitlines()
    remove = ctypes.CDLL(None).shmctl
    existed = [[remove(int(segment), 0, None) == 0 for segment in line.split()] for line in lines]
    assert existed == [[True, True, False]] * 2
