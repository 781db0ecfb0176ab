"""A rank that fails keeps its exit status, since nothing uses UCX while that is torn down."""

import pytest


@pytest.mark.lengthy
def test_no_thread_drives_the_worker_after_the_exit_handler(launch, tmp_path):
    """The end of a peer wakes one, which would then deliver the peer's message."""
    inbox, running = tmp_path / "inbox", tmp_path / "running"
    inbox.write_bytes(bytes(8))
    running.touch()
    code = f"""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        if rank == 0:  # these run in reverse order, after ucomm's handler
            path = ctypes.c_void_p(libc.strdup({bytes(running)!r}))
            libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(700_000), None)
            libc.__cxa_atexit(libc.unlink, path, None)
        import numpy as np, ucomm
        comm = ucomm.world()
        comm.sendrecv(None, dest=1 - rank, source=1 - rank)
        if rank == 0:
            comm.irecv(1, out=np.memmap({str(inbox)!r}, np.uint8))
            meet()
            sys.exit(3)
        meet()
        while os.path.exists({str(running)!r}):
            time.sleep(0.005)
        comm.send(np.ones(8, np.uint8), 0)
        print("sent", flush=True)
        os._exit(3)
    """
    job = launch(2, code, "--keep-going").finish()
    assert (job.returncode, job.out) == (3, "sent\n"), job.err
    assert inbox.read_bytes() == bytes(8)
