"""Making, sharing, freeing and dropping windows."""

import gc
import os
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.ranks import assert_same, eventually, on_ranks

import ucomm


def share_a_table(comm, hosts):
    window = comm.allocate_window((comm.rank, 3), np.int16, shared=True)
    window.array[...] = comm.rank
    window.fence()
    local = [rank for rank in range(comm.size) if hosts[rank] == hosts[comm.rank]]
    views = [window.shared_array(rank) for rank in local]
    for rank in set(range(comm.size)) - set(local):
        with pytest.raises(ValueError, match="another host"):
            window.shared_array(rank)
        assert (window.get(np.empty((rank, 3), np.int16), rank) == rank).all()
    ends = [view.ctypes.data + view.nbytes for view in views if view.size]
    assert ends[:-1] == [view.ctypes.data for view in views if view.size][1:]
    window.free()
    del window
    gc.collect()
    for rank, view in zip(local, views, strict=True):
        assert_same(view, np.full((rank, 3), rank, np.int16))
    comm.barrier()
    if comm.rank == local[0]:
        views[-1] += 100
    comm.barrier()
    assert (views[-1] == local[-1] + 100).all()


@pytest.mark.parametrize("place", [(3, "shm"), (3, "tcp"), (4, "shm", "abaa")], ids=str)
def test_ranks_of_a_host_view_each_others_parts_even_after_free(job, place):
    job(*place).run(share_a_table, (*place, "aaa")[2])


@on_ranks(2)
def test_a_dropped_window_is_served_until_all_have_let_go_and_then_released(comm):
    array = np.zeros(3)
    window, gone = comm.window(array), weakref.ref(array)
    del array
    if comm.rank == 0:
        del window
    comm.barrier()
    if comm.rank == 1:
        with window.lock(0):
            assert [window.fetch_and_op(2, 0) for _ in range(2)] == [0, 2]
        window.free()
    eventually(lambda: comm.probe(block=False) is None and gone() is None)


@pytest.mark.lengthy
@on_ranks(2)
def test_windows_never_run_out(comm):
    def held():
        return len(Path("/proc/self/maps").read_text().splitlines()), len(os.listdir("/dev/fd"))

    counts = []
    for turn in range(300):
        with comm.allocate_window(10**5) as window:
            window.fence()
            window.put(np.ones(10**5), 1 - comm.rank)
        comm.window(np.zeros(turn))
        if turn in (20, 299):
            comm.barrier()
            counts.append(held())
    assert np.less(np.subtract(counts[1], counts[0]), 20).all(), counts


@on_ranks(2)
def test_bad_arguments_are_refused_and_the_communicator_goes_on(comm):
    for kind, text, call in [
        (ValueError, "read-only", lambda: comm.window(b"abc")),
        (TypeError, "plain data", lambda: comm.window([1, 2])),
        (ValueError, "byte order", lambda: comm.window(np.zeros(2, ">f8"))),
        (ValueError, "no shape", lambda: comm.allocate_window(-1)),
        (TypeError, "shape must be", lambda: comm.allocate_window(1.5)),
        (TypeError, "no plain items", lambda: comm.allocate_window(1, object)),
        (ValueError, "beyond any", lambda: comm.allocate_window((2**40, 2**40))),
        (MemoryError, "on rank 1", lambda: comm.allocate_window(2**50 * comm.rank)),
        (MemoryError, "shared memory", lambda: comm.allocate_window(2**50, shared=True)),
        (ucomm.MismatchError, "flavor", lambda: comm.allocate_window(1, shared=comm.rank)),
    ]:
        with pytest.raises(kind, match=text):
            call()
    with comm.window(None) as window:
        for call in window.shared_array, window.attach:
            with pytest.raises(ValueError, match="needs a window from"):
                call(0)


@on_ranks(2)
def test_a_fence_against_a_free_is_a_mismatch(comm):
    window = comm.allocate_window(1)
    with pytest.raises(
        ucomm.MismatchError, match=r"(?s)0 called fence.*1 called the window's free"
    ):
        window.free() if comm.rank else window.fence()


@pytest.mark.lengthy
def test_a_rank_that_has_finished_serves_its_window_to_the_end(ranks):
    code = """
        windows = [comm.allocate_window(1, int), comm.window(np.zeros(1, int))]
        time.sleep(0.5 * rank)
        for window in windows * rank:
            with window.lock(0):
                print([int(window.fetch_and_op(1, 0)) for _ in range(3)])
    """
    assert ranks(2, code).succeed() == "[0, 1, 2]\n" * 2


def test_a_window_that_outlasts_its_module_at_exit_prints_nothing(python):
    code = """
        import builtins, numpy, ucomm
        numpy.kept = ucomm.world().allocate_window(1)
        import ucomm.runtime.rma.window as state
        builtins.kept = state  # so that Python clears it, and before NumPy
    """
    done = python(code).finish()
    assert (done.returncode, done.err) == (0, "")


def test_a_failing_rank_does_not_stay_for_its_window(ranks):
    code = "window = comm.window(np.zeros(1)); time.sleep(100) if rank else sys.exit(3)"
    assert ranks(2, code).finish().returncode == 3


def test_a_forked_child_cannot_use_or_free_a_window(ranks):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        window = comm.allocate_window(1, int)
        window.fence()
        if (child := os.fork()) == 0:
            try:
                window.fetch_and_op(1, 0)
            except ucomm.ClosedError:
                del window
                sys.exit()
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0
        window.accumulate(1, 0)
        window.fence()
        assert window.fetch_and_op(0, 0) == 2
    """
    ranks(2, code).succeed()


@pytest.mark.parametrize("ending", ["window.free()", "window = None"])
def test_survivors_are_served_until_all_have_let_go_and_then_the_memory_goes(ranks, ending):
    code = f"""
        import contextlib, gc, signal, weakref
        array = np.full(3, rank)
        window, alive = comm.window(array), weakref.ref(array)
        del array
        comm.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(ucomm.RankFailedError):
            comm.recv(2)
        if rank == 1:
            comm.recv(0)
            with window.lock(0):
                assert window.get(np.ones(3, int), 0).tolist() == [0, 0, 0]
        with contextlib.suppress(ucomm.RankFailedError):
            {ending}
        if rank == 0:
            assert alive() is not None
            comm.send(None, 1)
        while alive() is not None:
            gc.collect()
            time.sleep(0.01)
        print("released")
    """
    assert ranks(3, code, "--keep-going").finish().out == "released\n" * 2


@on_ranks(2)
def test_a_window_does_without_a_registration_that_fails(comm):
    with mock.patch(
        "ucomm.core.rma.ucx_rma.Registration", side_effect=ucomm.TransportError
    ) as refusal:
        window = comm.window(np.full(10**5, comm.rank))
    window.fence()
    assert refusal.called and (window.get(np.empty(10**5, int), 1) == 1).all()
    window.free()


def test_the_memory_goes_if_a_death_ends_the_last_barrier_on_some_ranks_only(ranks):
    """Rank 2 signals only rank 0 before it stops, so that rank 1 alone is left waiting for it."""
    code = """
        import signal, weakref
        comm.set_algorithm("barrier", "dissemination")
        array, pids = np.ones(3), comm.allgather(os.getpid())
        window, alive = comm.window(array), weakref.ref(array)
        del array
        window.fence()
        if rank == 2:
            comm.recv(0), comm.recv(1)
            del window
            os.kill(os.getpid(), signal.SIGSTOP)
        comm.send(None, 2)
        while open(f"/proc/{pids[2]}/stat").read().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.005)
        try:
            window.free()
            os.kill(pids[2], signal.SIGKILL)
        except ucomm.RankFailedError:
            print("failed on", rank)
        survivors = comm.shrink()
        while alive() is not None:
            time.sleep(0.01)
        survivors.barrier()
    """
    job = ranks(3, code, "--keep-going").finish()
    assert (job.returncode, job.out) == (0, "failed on 1\n"), job.err
