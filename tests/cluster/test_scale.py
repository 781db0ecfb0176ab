"""What a rank costs must not grow with its job."""

import json
from collections import namedtuple

import numpy as np
import pytest
from support.clusters import LAUNCHER
from support.jobs import TESTS

Costs = namedtuple("Costs", "endpoints store_requests messages resident_mib")


@pytest.mark.parametrize("many", [256, pytest.param(2048, marks=pytest.mark.cluster)])
def test_the_bytes_that_a_client_of_the_store_moves_stay_flat(start, many):
    output = start("-m", "support.crowd", 32, many, cwd=TESTS).succeed()
    few, crowd = map(json.loads, output.splitlines())
    assert 1000 < few["bytes"] < 3000
    assert crowd["bytes"] < 1.25 * few["bytes"]


@pytest.mark.cluster
def test_each_of_64_ranks_takes_few_endpoints_requests_and_messages_and_little_memory(cluster):
    code = """
        sys.path.append(sys.argv[1])
        from support.team_costs import costs_of_teams
        import json, re, numpy as np
        from ucomm.bootstrap import Store
        store = Store(os.environ["UCOMM_STORE"], os.environ["UCOMM_TOKEN"])
        requests, call = [], Store._call
        def counted(client, *arguments):
            requests.append(client is not store)
            return call(client, *arguments)
        Store._call = counted
        def total(kind):
            return sum(comm.counters().get(f"{kind}.{route}", 0) for route in ("shm", "tcp"))
        def note(step):
            store.barrier("done", 64)  # without a message
            status = open("/proc/self/status").read()
            resident = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\\s*(\\d+)", status))) / 1024
            costs[step] = total("endpoints"), sum(requests), total("messages"), resident
            store.barrier("noted", 64)
        comm, costs = join(), {}
        rank, x = comm.rank, np.ones(1 << 18)
        note("join")
        assert comm.sendrecv(rank, dest=(rank + 1) % 64, source=(rank - 1) % 64) == (rank - 1) % 64
        note("ring")
        for dtype in np.int64, np.float16:
            assert (comm.allreduce(np.ones(1000, dtype)) == 64).all()
        note("small")
        assert (comm.allreduce(x, out=x) == 64).all()
        note("large")
        sends = [comm.isend(rank, to) for to in range(64)]
        assert [comm.recv(source) for source in range(64)] == list(range(64))
        note("everyone")
        assert comm.alltoall([(rank, to) for to in range(64)]) == [(r, rank) for r in range(64)]
        say(json.dumps([costs, costs_of_teams(comm, store, requests)]))
    """
    flags = "--ssh", cluster.stand_in_for_ssh(), "--hosts", "host0:32,host1:32"
    output = cluster.start(0, *LAUNCHER, *flags, cluster.script(code), TESTS).succeed()
    ranks, teams = zip(*map(json.loads, output.splitlines()), strict=True)
    assert len(ranks) == 64
    most = {step: Costs(*np.max([each[step] for each in ranks], 0).tolist()) for step in ranks[0]}
    print(*most.items(), sep="\n")
    assert [most[step].endpoints for step in ("join", "ring", "everyone")] == [0, 2, 63]
    assert most["large"].endpoints <= 2 + 5 + 2  # the ring, a tree of 32, a rail and a local ring
    assert most["join"].store_requests <= 12
    assert most["everyone"].store_requests <= 63
    assert most["small"].messages <= 1 + 2 * 6
    assert most["large"].messages <= most["small"].messages + 2 * 32
    assert most["everyone"].resident_mib < most["join"].resident_mib + 32

    ordered = {name: sorted(each[name] for each in teams) for name in teams[0]}
    print(*((name, values[-2:]) for name, values in ordered.items()), sep="\n")
    neighbors = 2 * (4 + 3)  # 1 to 4, 8, 16 and 32 ranks away
    assert ordered["set-up messages"][-1] <= 2 * 5
    assert ordered["tree messages"][-1] == 0
    assert ordered["private KiB"][-1] < 32
    assert ordered["shared KiB"][-1] < 64  # of the 1.7 MiB that are mapped
    assert 100 < ordered["report bytes"][-1] < 1000
    assert ordered["stall messages"][-1] <= 2 * neighbors
    assert ordered["mismatch messages"][-1] <= 2 * neighbors
    assert ordered["revoke messages"][-2] <= 3 * neighbors  # but for the first to revoke
    assert ordered["revoke requests"][-1] == 1
