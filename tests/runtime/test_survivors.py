"""After a rank has died, the others still talk, agree on who is left, and go on."""

import re
import signal
from pathlib import Path

import pytest
from support.ranks import on_ranks

import ucomm

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "elastic.py"
DIE = "os.kill(os.getpid(), signal.SIGKILL)"


def survivors_output(job, killed):
    job.finish()
    assert job.returncode == 0 and job.err.count("\n") == 1, job.out + job.err
    assert job.err.startswith(f"ucomm.run: rank {killed} was killed")
    return sorted(job.out.splitlines())


def test_survivors_talk_and_shrink(ranks):
    code = """
        x = np.arange(1e6)
        comm.barrier()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                comm.allreduce(x)
        except ucomm.RankFailedError as error:
            assert error.ranks == (1,)
        ring = [0, 2, 3]
        after, before = (ring[(ring.index(rank) + step) % 3] for step in (1, -1))
        assert np.array_equal(comm.sendrecv(x + rank, dest=after, source=before), x + before)
        rest = comm.shrink()
        assert np.array_equal(rest.allreduce(x), 3 * x)
        print(rest.rank, rest.allgather(rank), rest.group.translate(range(3), comm.group))
    """
    shown = survivors_output(ranks(4, code, "--keep-going"), 1)
    assert shown == [f"{rank} [0, 2, 3] [0, 2, 3]" for rank in range(3)]


def test_all_agree_although_ranks_die_before_and_during_the_shrink(ranks):
    code = f"""
        pids = comm.allgather(os.getpid())
        comm.barrier()
        if rank == 0:
            {DIE}
        if rank == 2:
            comm.ishrink()
            time.sleep(0.2)
            {DIE}
        if rank == 4:
            try:
                comm.recv(2)
            except ucomm.RankFailedError:  # which may only say that rank 2 is shrinking
                while os.path.exists(f"/proc/{{pids[2]}}"):
                    time.sleep(0.005)
                {DIE}
        print(comm.shrink().allgather(rank))
    """
    assert survivors_output(ranks(5, code, "--keep-going"), 0) == ["[1, 3]"] * 2


@pytest.mark.lengthy
def test_a_rank_that_waits_for_a_shrinking_one_is_told_to_shrink(ranks):
    code = f"""
        comm.barrier()
        if rank == 3:
            {DIE}
        try:
            comm.recv([3, 0, 1][rank], timeout=50)
        except ucomm.RankFailedError as error:
            print(error.ranks, "shrink()" in str(error), comm.shrink().allreduce(1))
    """
    shown = survivors_output(ranks(4, code, "--keep-going"), 3)
    assert shown == ["(3,) False 3", "(3,) True 3", "(3,) True 3"]


@pytest.mark.lengthy
def test_a_thread_is_told_to_shrink_although_another_one_is_shrinking(ranks):
    code = f"""
        import threading
        def work(own, shrinks_at_once):
            try:
                shrinks_at_once or own.recv(1 - rank)
            except ucomm.RankFailedError as error:
                print(error.ranks)
            assert own.shrink().allreduce(1) == 2
        both = comm.dup(), comm.dup()
        comm.barrier()
        if rank == 2:
            {DIE}
        threading.Thread(target=work, args=(both[0], rank == 0)).start()
        work(both[1], rank == 1)
    """
    assert survivors_output(ranks(3, code, "--keep-going"), 2) == ["(2,)"] * 2


@pytest.mark.parametrize("giving_up", ["del window", "assert failed_in(window.free) == (2,)"])
def test_a_window_given_up_for_a_death_is_no_mismatch_for_those_in_a_fence(ranks, giving_up):
    """Rank 1 is stopped in its fence, so that rank 0 is the first to know."""
    code = f"""
        def failed_in(call, *arguments):
            try:
                call(*arguments)
            except ucomm.RankFailedError as error:
                return error.ranks
        pids = comm.allgather(os.getpid())
        window = comm.allocate_window(1)
        window.fence()
        if rank == 2:
            comm.recv(0)
            while open(f"/proc/{{pids[1]}}/stat").read().rpartition(")")[2].split()[0] != "T":
                comm.probe(block=False)
                time.sleep(0.005)
            {DIE}
        if rank == 0:
            comm.send("fenced", 2)
            assert failed_in(comm.recv, 2) == (2,)
            try:
                {giving_up}
            finally:
                os.kill(pids[1], signal.SIGCONT)
        if rank == 1:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(pids[1], signal.SIGSTOP))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            print(failed_in(window.fence))
        assert comm.shrink().allreduce(1) == 2
    """
    assert survivors_output(ranks(3, code, "--keep-going"), 2) == ["(2,)"]


def test_a_segment_that_went_with_its_rank_is_not_blamed_on_a_shortage(launch):
    """Rank 2 dies after its part of the first collective, before rank 1 has mapped its segment."""
    code = f"""
        import ucomm
        comm = ucomm.world()
        for _ in range(2):
            for other in range(3):
                comm.send(os.getpid(), other)
            pids = [comm.recv(other) for other in range(3)]
        while rank != 1 and open(f"/proc/{{pids[1]}}/stat").read().split()[2] != "T":
            time.sleep(0.005)
        barrier = comm.ibarrier()
        if rank == 1:
            os.kill(pids[1], signal.SIGSTOP)
        if rank == 2:
            time.sleep(0.3)
            {DIE}
        while rank == 0 and os.path.exists(f"/proc/{{pids[2]}}"):
            time.sleep(0.005)
        os.kill(pids[1], signal.SIGCONT)
        try:
            barrier.wait()
        except ucomm.RankFailedError as error:
            print(error.ranks)
        comm.shrink()
    """
    assert survivors_output(launch(3, code, "--keep-going"), 2) == ["(2,)"] * 2


def test_ranks_started_by_hand_outlive_rank_0(by_hand):
    code = f"""
        if rank == 0:
            {DIE}
        print(comm.shrink().allgather(rank))
    """
    assert [each.succeed() for each in by_hand(3, code)[1:]] == ["[1, 2]\n"] * 2


@pytest.mark.parametrize(("ending", "text"), [(DIE, "has failed"), ("sys.exit()", "has finished")])
def test_a_rank_on_another_host_is_missed_by_those_it_never_talked_to(launch, ending, text):
    code = f"""
        os.environ["UCOMM_HOST"] = str(rank)
        import ucomm
        comm = ucomm.world()
        if rank == 1:
            {ending}
        try:
            comm.recv()
        except ucomm.RankFailedError as error:
            print(error.ranks, error)
    """
    shown = launch(2, code, "--keep-going").finish().out
    assert shown.startswith("(1,) recv") and text in shown


@on_ranks(3)
def test_shrinking_with_nobody_dead_replaces_a_revoked_communicator(comm):
    with pytest.raises(ucomm.MismatchError):
        comm.allreduce(1, "max" if comm.rank else "sum")
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError, match=r"shrink\(\)") as caught:
            comm.shrink(timeout=0.05)
        for rank in 1, 2:
            comm.send(None, rank)
        fresh = caught.value.request.wait()
    else:
        comm.recv(0)
        fresh = comm.shrink()
    assert fresh.shrink().allgather(comm.rank) == [0, 1, 2]


@on_ranks(2)
def test_a_shrink_that_timed_out_can_be_called_again(comm):
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError):
            comm.shrink(timeout=0.02)
    comm.barrier()
    assert comm.shrink().allgather(comm.rank) == [0, 1]


def test_polling_and_short_timeouts_notice_a_death_too(by_hand):
    code = f"""
        import contextlib
        if rank == 2:
            {DIE}
        request = comm.irecv() if rank == 0 else None
        while True:
            with contextlib.suppress(TimeoutError):
                request.test() and request.wait() if rank == 0 else comm.recv(timeout=0.01)
    """
    for survivor in by_hand(3, code)[:2]:
        assert "RankFailedError" in survivor.finish().err


def test_a_job_of_one_shrinks_and_aborts(python):
    code = "import ucomm; print(ucomm.world().shrink().allreduce(5)); ucomm.world().abort(9)"
    process = python(code).finish()
    assert (process.returncode, process.out) == (9, "5\n")


ABORTING = """
    import ctypes
    comm.barrier()
    if rank == 2:
        print("last words")
        time.sleep(0.1)
        comm.abort(7)
    comm.recv(2) if rank else ctypes.PyDLL(None).sleep(100)
"""


def test_abort_ends_every_rank_although_the_launcher_would_keep_going(ranks):
    job = ranks(3, ABORTING, "--keep-going").finish()
    assert (job.returncode, job.out) == (7, "last words\n")
    assert re.search(r"rank 2 called abort\(7\) at .*script.py:\d+", job.err)
    assert job.err.splitlines()[-1].startswith("ucomm.run: rank 2 exited with status 7")


def test_abort_ends_ranks_started_by_hand(by_hand):
    *others, aborting = by_hand(3, ABORTING)
    for other in others:
        assert other.finish().returncode == 7 and "rank 2 has aborted" in other.err
    assert (aborting.finish().returncode, aborting.out) == (7, "last words\n")


@on_ranks(2, ["shm"])
def test_abort_refuses_what_is_no_exit_status(comm):
    for code, kind in (256, ValueError), (-1, ValueError), ("1", TypeError):
        with pytest.raises(kind, match="abort: code"):
            comm.abort(code)


@pytest.mark.slow
def test_the_example_trains_through_a_kill(start):
    job = start("-m", "ucomm.run", "-n", 3, "--keep-going", EXAMPLE, "--kill", 0).finish()
    alone = start(EXAMPLE).succeed()
    assert job.returncode == 0 and signal.SIGKILL.name in job.err, job.err
    assert "going on with 2 ranks" in job.out
    [together], [expected] = (re.findall(r"test: loss (.*),", text) for text in (job.out, alone))
    assert float(together) == pytest.approx(float(expected), abs=2e-6)
