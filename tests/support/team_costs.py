"""Measures, on each rank of a large job, what its communicators and their errors cost."""

import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import ucomm

COPIES = 8
STALL_SECONDS = 1.5


def _private_kib():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _shared_kib():
    """This process's share of the shared memory that it has touched."""
    return int(re.search(r"Pss_Shmem:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def costs_of_teams(world, store, requests):
    """Return the costs by name. ``requests`` has a 1 for each key request that the rank makes."""
    from ucomm import MPI  # only a rank can import these
    from ucomm.core.worker import debug_state

    job, costs = world._team.job, {}

    def meet():
        store.barrier("teams", world.size)  # without a message

    def messages():  # control messages too, except those that wake a rank
        return sum(counts[0] for counts in debug_state.traffic_by_peer(job.worker).values())

    @contextmanager
    def measuring(name, count=messages, times=1):
        meet()
        before = count()
        yield
        meet()
        costs[name] = (count() - before) / times

    host = world.split(world._team.hosts[world.rank])
    with measuring("set-up messages"):
        host.barrier()
    x = np.arange(500)
    with measuring("tree messages"):
        for root in 0, 13, host.size - 1:
            assert (host.allreduce(x + host.rank) == host.size * x + sum(range(host.size))).all()
            total = host.reduce(x[:9], root=root)
            assert total is None if host.rank != root else (total == host.size * x[:9]).all()
    assert host.counters()["allreduce.shm_tree"] == host.counters()["reduce.shm_tree"] == 3

    copies = [host.dup() for _ in range(COPIES)]
    with (
        measuring("private KiB", _private_kib, COPIES),
        measuring("shared KiB", _shared_kib, COPIES),
    ):
        for copy in copies:
            assert copy.allreduce(np.ones(1)) == host.size

    sizes, report = [0], job._monitor.report

    def measured_report(document):
        sizes.append(len(json.dumps(document and document | {"traffic": 0})))
        return report(document)

    del copies, copy
    job._monitor.report = measured_report
    with measuring("stall messages"):
        time.sleep(STALL_SECONDS * (host.rank == host.size - 1))
        host.barrier()
    costs["report bytes"] = max(sizes)

    with measuring("mismatch messages"):
        try:
            host.allreduce(np.ones(1 + host.rank % 2))
        except ucomm.MismatchError:
            pass
        else:
            raise AssertionError("the ranks' shapes differ, yet the call has returned")

    comm = MPI.Comm.from_ucomm(world).Dup()
    with measuring("revoke messages"), measuring("revoke requests", lambda: sum(requests)):
        comm.Revoke()
    assert comm.Is_revoked()
    return costs
