"""Senders that outrun their receivers."""

import pytest

MEASURING = """
    def resident():
        status = dict(line.split(":") for line in open("/proc/self/status"))
        return int(status["VmRSS"].split()[0]) / 1024
    comm.barrier()
    before = resident()
"""


@pytest.mark.slow
@pytest.mark.parametrize("receiver", ["asleep", "waiting"])
@pytest.mark.unsanitized
def test_a_flood_takes_modest_memory_and_loses_nothing(ranks, receiver):
    """The worst case: long keys, all the credit, and then tens of thousands of waiting sends."""
    code = f"""{MEASURING}
    key, data = "k" * 1024, np.arange(10**5)
    if rank == 0:
        sends = [comm.isend(data[index : index + 125], 1, key) for index in range(90_000)]
        assert not sends[-25_000].test()
        with connect() as store:
            store.set("sent", b"%d" % len(sends))
        comm.send(len(sends), 2)
        comm.recv(1)
        print(resident() - before)
        ucomm.wait_all(sends)
        comm.send("more", 1)
    if rank == 2:
        comm.send(comm.recv(0), 1)
    if rank == 1:
        if {receiver == "asleep"}:
            with connect() as store:
                store.get("sent")
        count = comm.recv(2)
        print(resident() - before)
        comm.send(None, 0)
        receives = [comm.irecv(0, key) for _ in range(count)]
        assert [int(each.wait()[0]) for each in receives] == list(range(count))
        assert comm.recv(0) == "more"
    """
    growths = [float(line) for line in ranks(3, code).succeed().split()]
    print(growths)
    assert len(growths) == 2 and max(growths) * 1024 / 90_000 < 4.5, "KiB for each send"


@pytest.mark.lengthy
def test_a_hundred_thousand_small_sends_can_be_outstanding(ranks):
    code = f"""{MEASURING}
    count = 100_000
    if rank == 0:
        sends = [comm.isend(np.full(32, index), 1) for index in range(count)]
        meet()
        comm.send(None, 1, "last")
        ucomm.wait_all(sends)
    else:
        meet()
        comm.recv(0, "last")
        assert all(comm.recv(0)[31] == index for index in range(count))
    print(resident() - before)
    """
    growths = [float(line) for line in ranks(2, code).succeed().split()]
    print(growths)
    assert len(growths) == 2 and max(growths) < 256


@pytest.mark.lengthy
def test_a_survivor_sleeps_although_its_dead_peers_queue_is_full(launch):
    code = """
        import resource, numpy as np, ucomm
        comm = ucomm.world()
        comm.barrier()
        if rank == 0:
            sends = [comm.isend(number, 1) for number in range(5000)]
        meet()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.recv(1)
        except ucomm.RankFailedError:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        try:
            comm.recv(0, timeout=1.5)
        except TimeoutError:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
    """
    job = launch(2, code, "--keep-going").finish()
    assert int(job.out) < 1000, "wake-ups"
