"""A transport error at the first contact with a rank does not say how that rank has ended."""

import pytest

LOST = "cannot be reached|has failed"

# Two workers in one process, of which rank 1 has left. The program plays the store.
PROGRAM = """
    import socket, sys, types
    import numpy as np, ucomm
    from ucomm import Comm
    from ucomm.bootstrap.monitor import protocol
    from ucomm.collectives.tasks.team import Team
    from ucomm.comm.communicator import comm_of
    from ucomm.core.ucx import worker_settings
    from ucomm.core.worker.worker import Worker

    settings = worker_settings.worker_defaults(
        one_host=True, loopback_only=True, failure_seconds=60
    )
    staying, leaving = [
        Worker(lambda identity: address, settings, True, 60, key=bytes(16)) for _ in range(2)]
    staying.add_job("job", 2, 0)
    leaving.add_job("job", 2, 1)
    address = leaving.address
    leaving.leave()
    store, line = socket.socketpair()
    staying.watch_store(line.detach())
    comm = comm_of(Team(types.SimpleNamespace(), staying, 0, [0, 1], 0, [0, 1], {}))

    requests = [comm.isend(np.ones(10**6), 1), comm.irecv(1), comm.isend(np.ones(10**4), 1)]
    for _ in range(100):
        requests[0].test()
    if sys.argv[1] != "nothing":
        store.sendall(protocol.pack_event(getattr(protocol, sys.argv[1]), 1))
    for request in requests:
        try:
            print(request.wait())
        except ucomm.RankFailedError as error:
            print(error)
"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("news", "expected"),
    [
        ("LEFT", ["has finished", "has finished", "None"]),
        ("FAILED", ["has failed", "has failed", "has failed|None"]),
        ("nothing", [LOST, LOST, f"{LOST}|None"]),
    ],
)
def test_the_store_decides(python, transport, news, expected):
    lines = python(PROGRAM, news, env=transport).succeed().splitlines()
    # A small send may be handed to the transport before that reports its error.
    for line, texts in zip(lines, expected, strict=True):
        assert any(text in line for text in texts.split("|")), lines


@pytest.mark.lengthy
def test_ranks_that_end_at_once_have_not_failed(ranks):
    code = """
        for other in range(1, size) if rank == 0 else ():
            comm.send(np.ones(3), other)
            try:
                comm.recv(other)
            except ucomm.RankFailedError as error:
                print("has finished" in str(error))
    """
    assert ranks(6, code).succeed() == "True\n" * 5
