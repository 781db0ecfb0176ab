"""Puts the ranks' times on the clock of the store's host.

A rank asks the store for the time. The answer was given at some point during the round trip, so
the shortest trip gives the best offset, and half of it bounds the error.
"""

import time
from typing import NamedTuple

from ucomm._util.host_id import clock_name
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.store.client import Store

_DRIFT = 2e-5  # between two hosts' clocks, which makes an old reading worth less
_REPLY_SECONDS = 5.0


class ClockSample(NamedTuple):
    clock: str
    offset: int
    """What to add to this clock's nanoseconds."""
    error: int
    timestamp: int

    def error_at(self, timestamp: int) -> int:
        return self.error and self.error + int(abs(timestamp - self.timestamp) * _DRIFT)


def local_sample() -> ClockSample:
    """For a process that has the store's clock, or no store."""
    return ClockSample(clock_name(), 0, 0, 0)


def sample(store: Store, attempts: int) -> ClockSample:
    """Compare this process's clock with the store's."""
    own, samples = local_sample(), []
    for _ in range(attempts):
        before = time.monotonic_ns()
        name, remote = store._request("a request for the time", protocol.CLOCK, [], _REPLY_SECONDS)[
            1
        ]
        after = time.monotonic_ns()
        if name.decode() == own.clock:
            return own
        middle = (before + after) // 2
        samples.append(ClockSample(own.clock, int(remote) - middle, after - middle, middle))
    return min(samples, key=lambda sample: sample.error)


class ClockOffsets:
    """The best reading of each clock. A host's ranks share one, so they agree exactly."""

    def __init__(self) -> None:
        self.worst_error = 0
        self._best: dict[str, ClockSample] = {}

    def offset(self, sample: ClockSample) -> int:
        """Consider a new reading, and return the offset of its clock."""
        best = self._best.setdefault(sample.clock, sample)
        if sample.error < best.error_at(sample.timestamp):
            best = self._best[sample.clock] = sample
        self.worst_error = max(self.worst_error, best.error_at(sample.timestamp))
        return best.offset

    @property
    def tolerance(self) -> int:
        """By how much two ranks' times may now disagree."""
        return 2 * max((sample.error for sample in self._best.values()), default=0)
