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
