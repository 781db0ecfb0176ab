"""The senders of a large job share a budget at each receiver."""

import pytest

# Two workers in one process, of which the second never receives.
PROGRAM = """
    import os, sys, types
    import numpy as np, ucomm
    from ucomm import Comm
    from ucomm.collectives.tasks.team import Team
    from ucomm.comm.communicator import comm_of
    from ucomm.core.ucx import worker_settings
    from ucomm.core.worker.worker import Worker

    settings = worker_settings.worker_defaults(
        one_host=True, loopback_only=True, failure_seconds=60, has_rings=True
    )
    workers = [Worker(lambda peer: addresses[peer[1]], settings, True, 60) for _ in range(2)]
    for rank, worker in enumerate(workers):
        worker.add_job("job", int(sys.argv[1]), rank)
        worker.open_inboxes([1 - rank])
    addresses = [each.inbox_address(1 - rank) + each.address for rank, each in enumerate(workers)]
    sender, receiver = [
        comm_of(Team(types.SimpleNamespace(), worker, 0, [0, 1], rank, [0, 0], {}))
        for rank, worker in enumerate(workers)
    ]
    x = np.zeros(256 << 10, "u1")
    for _ in range(3):  # the credit comes back, so each round gets at least one message out
        sends = [sender.isend(x, 1) for _ in range(60)] + [sender.isend(None, 1, "last")]
        while receiver.probe(0, "last", block=False) is None:
            sends[-1].test()
        print(sum(send.test() for send in sends[:-1]))
        ucomm.wait_all([receiver.irecv(0) for _ in sends] + sends, timeout=20)
        sender.probe(block=False)
"""


@pytest.mark.parametrize(
    ("size", "least", "most"), [(2, 32, 44), (91, 32, 44), (1024, 2, 3), (65536, 1, 1)]
)
def test_a_pair_may_leave_less_unreceived_the_larger_the_job(python, size, least, most):
    counts = list(map(int, python(PROGRAM, size).succeed().split()))
    assert counts[0] == most and least <= min(counts) and max(counts) == most, counts
