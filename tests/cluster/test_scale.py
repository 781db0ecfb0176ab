"""What a rank costs must not grow with its job."""

import json

import pytest
from support.clusters import LAUNCHER, lines
from support.jobs import TESTS


@pytest.mark.parametrize("many", [256, pytest.param(2048, marks=pytest.mark.cluster)])
def test_the_bytes_that_a_client_of_the_store_moves_stay_flat(start, many):
    output = start("-m", "support.crowd", 32, many, cwd=TESTS).succeed()
    few, crowd = map(json.loads, output.splitlines())
    assert 1000 < few["bytes"] < 3000
    assert crowd["bytes"] < 1.25 * few["bytes"]


@pytest.mark.cluster
def test_64_ranks_run_and_open_only_the_endpoints_that_they_use(cluster):
    code = """
        import numpy as np
        comm = join()
        rank = comm.rank
        def endpoints():
            return sum(comm.counters().get(f"endpoints.{kind}", 0) for kind in ("shm", "tcp"))
        def meet(name):  # without a message
            store.barrier(name, 64)
        from ucomm.bootstrap import Store
        store = Store(os.environ["UCOMM_STORE"], os.environ["UCOMM_TOKEN"])
        meet("joined")
        at_first = endpoints()
        meet("counted")
        assert comm.sendrecv(rank, dest=(rank + 1) % 64, source=(rank - 1) % 64) == (rank - 1) % 64
        meet("exchanged")
        in_a_ring = endpoints()
        meet("counted")
        assert np.array_equal(comm.allreduce(np.arange(1000) * rank), np.arange(1000) * 2016)
        assert comm.alltoall([(rank, to) for to in range(64)]) == [(r, rank) for r in range(64)]
        say(host, at_first, in_a_ring)
    """
    flags = "--ssh", cluster.stand_in_for_ssh(), "--hosts", "host0:32,host1:32"
    job = cluster.start(0, *LAUNCHER, *flags, cluster.script(code))
    assert lines(job.succeed()) == ["host0 0 2"] * 32 + ["host1 0 2"] * 32
