"""``ucomm info --links``: the transport, latency and bandwidth between ranks."""

import itertools
import statistics
import time
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from ucomm._util.format import aligned
from ucomm._util.host_id import host_label
from ucomm.core.ucx import loader
from ucomm.errors import ConfigError

if TYPE_CHECKING:
    from ucomm.comm.communicator import Comm

_ALL_PAIRS_UP_TO = 8
_SMALL_BYTES, _LARGE_BYTES = 8, 4 << 20
_SMALL_TRIPS = 20  # in a sample
_SECONDS_PER_SIZE = 0.05
_LEAST_SAMPLES = 3


def report() -> tuple[str, int]:
    """Measure one pair of ranks at a time. Every rank calls this; only rank 0 gets text."""
    loader.load()
    from ucomm.comm.join import world

    comm = world()
    if comm.size == 1:
        raise ConfigError("--links needs several ranks: ucomm.run -n 4 -m ucomm info --links")
    measured = {}
    for pair in _pairs(comm.size):
        if comm.rank in pair:
            figures = _measure(comm, peer=sum(pair) - comm.rank, leads=comm.rank == pair[0])
            if comm.rank == pair[0]:
                measured[pair] = figures
        comm.barrier()
    everybody = comm.gather((host_label(), measured))
    if comm.rank != 0:
        return "", 0
    hosts = [host for host, _ in everybody]
    rows = [("Ranks", "Hosts", "Transport", "Latency", "Bandwidth")]
    for _, links in everybody:
        for (first, second), (transport, latency, bandwidth) in links.items():
            where = " - ".join(dict.fromkeys([hosts[first], hosts[second]]))
            speeds = f"{latency * 1e6:,.2f} us", f"{bandwidth / 1e6:,.1f} MB/s"
            rows.append((f"{first} - {second}", where, transport, *speeds))
    return "".join(f"{line}\n" for line in aligned(rows, left=3)), 0


def _pairs(size: int) -> list[tuple[int, int]]:
    """List all pairs of a small job, or a ring, which covers a large one in linear time."""
    if size <= _ALL_PAIRS_UP_TO:
        return list(itertools.combinations(range(size), 2))
    return [(rank, (rank + 1) % size) for rank in range(size)]


def _measure(comm: "Comm", peer: int, leads: bool) -> tuple[str, float, float]:
    before = Counter(comm.counters())
    latency = _one_way_seconds(comm, peer, leads, _SMALL_BYTES, _SMALL_TRIPS)
    bandwidth = _LARGE_BYTES / _one_way_seconds(comm, peer, leads, _LARGE_BYTES, 1)
    growth = (Counter(comm.counters()) - before).most_common()
    busiest = next(name for name, _ in growth if name.startswith("bytes."))
    return busiest.removeprefix("bytes."), latency, bandwidth


def _one_way_seconds(comm: "Comm", peer: int, leads: bool, nbytes: int, trips: int) -> float:
    """Return the median half round trip, after a warm-up. The leader decides when to stop."""
    message = np.ones(nbytes, np.uint8)
    samples: list[float] = []
    more = True
    while more:
        began = time.perf_counter()
        for _ in range(trips):
            if leads:
                comm.send(message, peer)
            comm.recv(peer, out=message)
            if not leads:
                comm.send(message, peer)
        samples.append(time.perf_counter() - began)
        if leads:
            more = len(samples) <= _LEAST_SAMPLES or sum(samples[1:]) < _SECONDS_PER_SIZE
            comm.send(more, peer)
        else:
            more = comm.recv(peer)
    return statistics.median(samples[1:]) / (2 * trips)
