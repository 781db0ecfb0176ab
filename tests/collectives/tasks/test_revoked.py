"""A collective that has raised writes nothing afterwards."""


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
