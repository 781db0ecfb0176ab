"""Clock synchronization: converts the ranks' times to the clock of the store's host.

A rank asks the store for the time (Cristian's algorithm). The store read its clock at some point
during the round trip, so the shortest trip gives the best offset, and half of it bounds the error.
"""

import time
from typing import NamedTuple

from ucomm._util.host_id import clock_name
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.store.client import Store

_DRIFT = 2e-5  # between two hosts' clocks, which makes an old sample worth less
_REPLY_SECONDS = 5.0


class ClockSample(NamedTuple):
    """One measurement of a clock's offset from the store's, in nanoseconds."""

    clock: str
    offset: int
    """What to add to this clock's nanoseconds."""
    error: int
    timestamp: int

    def error_at(self, timestamp: int) -> int:
        """The error bound at another time, which grows with the clocks' drift."""
        return self.error and self.error + int(abs(timestamp - self.timestamp) * _DRIFT)


def local_sample() -> ClockSample:
    """The exact sample of a process that shares the store's clock, or has no store."""
    return ClockSample(clock_name(), 0, 0, 0)


def sample(store: Store, attempts: int) -> ClockSample:
    """Measure this process's clock against the store's, and return the best of the attempts."""
    own, samples = local_sample(), []
    for _ in range(attempts):
        before = time.monotonic_ns()
        _, reply = store._request(protocol.CLOCK, [], _REPLY_SECONDS, "a request for the time")
        after = time.monotonic_ns()
        name, remote = reply
        if name.decode() == own.clock:
            return own
        middle = (before + after) // 2
        samples.append(ClockSample(own.clock, int(remote) - middle, after - middle, middle))
    return min(samples, key=lambda sample: sample.error)


class ClockOffsets:
    """The best sample of each clock. A host's ranks share one, so their times agree exactly."""

    def __init__(self) -> None:
        self.worst_error = 0
        self._best: dict[str, ClockSample] = {}

    def offset(self, sample: ClockSample) -> int:
        """Keep a new sample if it is better than the last, and return its clock's offset."""
        best = self._best.setdefault(sample.clock, sample)
        if sample.error < best.error_at(sample.timestamp):
            best = self._best[sample.clock] = sample
        self.worst_error = max(self.worst_error, best.error_at(sample.timestamp))
        return best.offset

    @property
    def tolerance(self) -> int:
        """The largest error, in nanoseconds, in the difference between two ranks' times."""
        return 2 * max((sample.error for sample in self._best.values()), default=0)
