"""Ranks that fork, start programs and keep pools of workers."""

import signal

import pytest

QUIET_FORKS = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
"""


@pytest.mark.lengthy
def test_workers_of_any_start_method_are_jobs_of_their_own(launch, transport):
    code = f"""{QUIET_FORKS}
    import multiprocessing, numpy as np, ucomm
    def load(index):
        own = ucomm.world()
        return own.size, own.allreduce(np.full(1000, index))
    if __name__ == "__main__":
        comm = ucomm.world()
        for method in ("fork", "spawn", "forkserver")[rank::2]:
            pending = comm.isend(np.arange(1e6), rank)
            with multiprocessing.get_context(method).Pool(2) as pool:
                batches = pool.map(load, range(4))
            assert [(size, batch[0]) for size, batch in batches] == [(1, i) for i in range(4)]
            assert comm.recv(rank)[-1] == 999_999
        for epoch in range(3):  # as a data loader does: new workers, ended by a signal
            with multiprocessing.get_context("fork").Pool(2) as pool:
                requests = [comm.iallreduce(batch) for _, batch in pool.imap(load, range(8))]
            assert [each.wait()[0] for each in requests] == list(range(0, 16, 2))
    """
    launch(2, code, env=transport).succeed()


@pytest.mark.lengthy
def test_forking_is_safe_while_other_threads_report_and_transfer(ranks):
    code = f"""{QUIET_FORKS}
    import threading
    from ucomm.runtime import watchdog
    watchdog.report_interval = lambda size: 0.002  # so that forks meet the watchdog at work
    late, received = comm.dup(), []
    waiter = threading.Thread(target=lambda: received.append(late.recv(1 - rank)))
    waiter.start()
    time.sleep(0.6)
    x = np.arange(5e5)
    for turn in range(12):
        request = comm.iallreduce(x)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                comm.barrier()
            except ucomm.ClosedError:
                sys.exit(ucomm.world().allreduce(7) if turn % 4 == 0 else 7)
            os._exit(1)
        subprocess.run("true", check=True)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert np.array_equal(request.wait(), 2 * x)
    late.send(rank, 1 - rank)
    waiter.join()
    assert received == [1 - rank]
    """
    ranks(2, code).succeed()


def test_children_do_not_keep_a_dead_rank_looking_alive(by_hand):
    """They would, by holding its line to the store; and shrinking waits for the store."""
    code = f"""{QUIET_FORKS}
    import subprocess
    if rank < 2:
        comm.sendrecv(rank, dest=1 - rank, source=1 - rank)
    if rank == 1:
        comm.send("yours has arrived", 0)
    if rank == 0:
        comm.recv(1)
        if os.fork() == 0:
            os.read(0, 1)  # until the test closes the pipe
            os._exit(0)
        subprocess.Popen("cat", close_fds=False)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        comm.recv(0, timeout=30)
    except ucomm.RankFailedError as error:
        print(error.ranks, comm.shrink(timeout=30).size)
    """
    dead, *survivors = by_hand(3, code)
    assert [survivor.succeed() for survivor in survivors] == ["(0,) 2\n"] * 2
    assert dead.finish().returncode == -signal.SIGKILL


def test_every_call_on_a_freed_communicator_is_a_clear_error(ranks):
    code = """
        import gc
        x = np.arange(4.0)
        grid = comm.cart([2], periods=True)
        pending = grid.iallreduce(np.arange(1e6))
        calls = dict.fromkeys(["barrier", "dup", "shrink", "split_by_host", "recv", "probe"], ())
        calls |= dict.fromkeys(
            ["bcast", "allreduce", "reduce", "scan", "exscan", "reduce_scatter", "allgather",
             "gather", "scatter", "alltoall", "allgatherv", "gatherv", "scatterv",
             "neighbor_allgather", "neighbor_alltoall", "halo_exchange"], (x,))
        calls |= {"send": (x, 0), "split": (0,), "alltoallv": (x, [2, 2]), "cart": ([2],)}
        calls |= {f"i{name}": calls[name] for name in calls if hasattr(grid, f"i{name}")}
        bound = [(getattr(grid, name), arguments) for name, arguments in calls.items()]
        grid.free()
        grid.free()
        del grid
        gc.collect()
        for call, arguments in bound:
            try:
                call(*arguments)
            except ucomm.ClosedError as error:
                assert "freed" in str(error), error
            else:
                sys.exit(f"{call} worked")
        comm.free()
        assert pending.wait()[-1] == 2 * 999_999
    """
    ranks(2, code).succeed()
