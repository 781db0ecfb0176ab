"""A revocation reaches the ranks that wait, and their arrays are then the program's again."""

import pytest


@pytest.mark.lengthy
def test_out_is_left_alone_although_a_survivors_data_was_under_way(launch):
    """Rank 1's part has matched at rank 0 when rank 2 dies, and rank 1 is stopped meanwhile."""
    code = """
        import threading, numpy as np, ucomm
        comm = ucomm.world()
        comm.set_algorithm("gather", "direct")
        pids = comm.allgather(os.getpid())
        aside, x, out = comm.dup(), np.ones(2**21), np.zeros((3, 2**21))
        aside.alltoall([None] * 3)
        if rank == 1:
            request = comm.igather(x)
            aside.send("started", 0)
            os.kill(os.getpid(), signal.SIGSTOP)
            aside.send("continued", 0)
            aside.recv(0)
        if rank == 2:
            aside.recv(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            aside.recv(1)
            while open(f"/proc/{pids[1]}/stat").read().split()[2] != "T":
                time.sleep(0.005)
            request = comm.igather(x, out=out)
            aside.send("die", 2)
            try:
                aside.recv(2)
            except ucomm.RankFailedError:
                threading.Timer(0.3, os.kill, [pids[1], signal.SIGCONT]).start()
            try:
                request.wait()
            except ucomm.RankFailedError as error:
                out[:] = 7
                print(error.ranks)
            aside.recv(1)
            time.sleep(0.3)
            aside.send("done", 1)
            print((out == 7).all())
    """
    job = launch(3, code, "--keep-going", env={"UCX_TLS": "tcp,self"}).finish()
    assert job.out == "(2,)\nTrue\n", job.err


@pytest.mark.lengthy
@pytest.mark.parametrize("transports", ["sm,self", "tcp,self"])
def test_an_input_that_is_changed_afterwards_reaches_no_result(launch, transports):
    """Rank 0's revocation waits behind other messages, while its block is on the way to rank 1."""
    code = """
        import threading, numpy as np
        from ucomm import MPI
        def await_stop(pid):
            while open(f"/proc/{pid}/stat").read().split()[2] != "T":
                time.sleep(0.005)
        def resume(pid):
            await_stop(pid)
            time.sleep(0.3)
            os.kill(pid, signal.SIGCONT)
        aside, comm = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
        pids = comm.allgather(os.getpid())
        for _ in range(20):  # by when the ranks have switched to their rings
            aside.sendrecv(None, 1 - rank)
        x, out = np.ones(2**22), np.zeros((2, 2**22))
        over_tcp = "tcp" in os.environ["UCX_TLS"]  # where data moves only after the match
        if rank == 0:
            if not over_tcp:
                await_stop(pids[1])
            request = comm.Igather(x, None, root=1)
            aside.send("started", 1)
            await_stop(pids[1])
            time.sleep(0.1)
            others = [aside.Isend(b"x", 1, tag=5) for _ in range(5000)]
            if over_tcp:
                threading.Timer(0.5, os.kill, [pids[1], signal.SIGCONT]).start()
            comm.Revoke()
            try:
                request.Wait()
            except MPI.Exception:
                pass
            x[:] = 7
            time.sleep(0.1)
            if not over_tcp:
                os.kill(pids[1], signal.SIGCONT)
                os.kill(pids[0], signal.SIGSTOP)
            MPI.Request.Waitall(others)
        else:
            if over_tcp:
                aside.recv(source=0)
            else:
                threading.Thread(target=resume, args=[pids[0]]).start()
            request = comm.Igather(x, out, root=1)
            os.kill(pids[1], signal.SIGSTOP)
            try:
                request.Wait()
                print(np.unique(out))
            except MPI.Exception:
                print("revoked")
            for _ in range(5000):
                aside.Recv(bytearray(1), 0, tag=5)
        aside.Barrier()
    """
    job = launch(2, code, env={"UCX_TLS": transports, "UCOMM_ALGORITHMS": "gather=direct"})
    assert job.succeed() in ("revoked\n", "[1.]\n")


def test_the_arrays_are_released_once_a_send_that_was_under_way_has_ended(launch):
    """Rank 0's large send to rank 1 has not been matched when rank 2 dies."""
    code = """
        import gc, weakref, numpy as np, ucomm
        world = ucomm.world()
        comm, aside = world.dup(), world.dup()
        comm.set_algorithm("allreduce", "ring")
        comm.barrier()
        x = np.ones(3_000_000)
        kept = weakref.ref(x)
        if rank == 2:
            aside.recv(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            aside.recv(0)
        request = comm.iallreduce(x, out=x)
        if rank == 0:
            aside.send("die", 2)
        try:
            request.wait()
        except ucomm.RankFailedError:
            if rank == 0:
                aside.send("start", 1)
        rest = comm.shrink()
        comm.free()
        del x, request
        rest.barrier()
        deadline = time.monotonic() + 20
        while kept() is not None and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.02)
        rest.barrier()
        print("kept" if kept() is not None else "released")
    """
    job = launch(3, code, "--keep-going").finish()
    assert job.out == "released\nreleased\n", job.err


@pytest.mark.slow
def test_a_revocation_passes_ranks_that_are_busy_or_dead(launch, tmp_path):
    """Of 12 ranks, 0 and 6 are not neighbours. All between them stay outside ucomm, or die."""
    code = f"""
        import numpy as np, ucomm
        from pathlib import Path
        from ucomm import MPI
        def await_flag(name):
            while not Path({str(tmp_path)!r}, name).exists():
                time.sleep(0.02)
        def fails(name, call, *arguments):
            try:
                call(*arguments)
            except (ucomm.ClosedError, MPI.Exception) as error:
                print(name, "revoked" in str(error), flush=True)
            Path({str(tmp_path)!r}, name).touch()
        world = ucomm.world()
        comm, mpi, later = world.dup(), MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        comm.barrier(), mpi.Barrier(), later.Barrier()
        if rank == 6:
            world.send(None, 0)
            fails("probed", comm.bcast, None, 0)
            fails("told", mpi.Bcast, np.zeros(1), 5)
            await_flag("dying")
            fails("received", later.Recv, np.zeros(1), 0)
        elif rank == 0:
            world.recv(6)
            try:
                comm.bcast(np.ones(1 << 17), timeout=1.5)  # more than its slots hold
            except ucomm.TimeoutError:
                fails("given up", comm.barrier)
            await_flag("probed")
            mpi.Revoke()
            await_flag("told")
            Path({str(tmp_path)!r}, "dying").touch()
            while len(later.Get_failed().Translate_ranks()) < 10:
                time.sleep(0.02)
            later.Revoke()
            await_flag("received")
        else:
            await_flag("dying")
            os.kill(os.getpid(), signal.SIGKILL)
    """
    job = launch(12, code, "--keep-going").finish()
    names = "given up", "probed", "received", "told"
    assert sorted(job.out.splitlines()) == [f"{name} True" for name in names], job.err
