"""The client side of the monitor's requests, which travel on a `Store`'s connections."""

import json
from typing import Any

from ucomm._util.framing import pack_frame
from ucomm._util.timeouts import MAX_SETTING_SECONDS
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.store.client import Store

_REPLY_SECONDS = 5.0


class MonitorClient:
    """One rank's handle on the monitor. Methods raise ucomm's errors if it does not answer."""

    def __init__(self, store: Store, job: str, rank: int) -> None:
        self._store = store
        self._job = job.encode()
        self._rank = b"%d" % rank

    def register(self, size: int, failure_seconds: float, timeout: float | None) -> None:
        """Open the rank's liveness socket. From now on, the store notices if the rank dies."""
        fields = [self._job, b"%s %d" % (self._rank, size), b"%f" % failure_seconds]
        self._store._request(protocol.REGISTER, fields, timeout, keep_in=self._store._liveness)

    def detach_liveness_socket(self) -> int:
        """Subscribe to the monitor's events, and return the descriptor that they arrive on."""
        return self._store._liveness.pop().detach(pack_frame(protocol.SUBSCRIBE))

    def report(self, report: dict[str, Any] | None) -> Any:
        """Send a wait report, and return the result; see `DeadlockDetector.add_report`."""
        return json.loads(self._send(protocol.REPORT, json.dumps(report).encode())[0])

    def agree(self, **arguments: object) -> Any:
        """Contribute to an agreement, and return its state; see `Agreements.contribute`."""
        return json.loads(self._send(protocol.AGREE, json.dumps(arguments).encode())[0])

    def abort(self, code: int) -> None:
        """Make every other rank exit with this status, as MPI_Abort does."""
        self._send(protocol.ABORT, b"%d" % code)

    def _send(self, code: int, field: bytes) -> list[bytes]:
        return self._store._request(code, [self._job, self._rank, field], _REPLY_SECONDS)[1]


class LocalMonitor:
    """An in-process `MonitorClient` for a job of one rank, which has no store.

    Such a rank can still deadlock, by waiting for a message from itself.
    """

    def __init__(self) -> None:
        from ucomm.bootstrap.monitor.deadlock_detector import DeadlockDetector

        self._detector = DeadlockDetector(1, MAX_SETTING_SECONDS, {})

    def report(self, report: dict[str, Any] | None) -> Any:
        """Check a wait report, and return the result; see `DeadlockDetector.add_report`."""
        return self._detector.add_report(0, json.loads(json.dumps(report)))

    def agree(self, **arguments: Any) -> Any:
        """Contribute to an agreement, and return its state; see `Agreements.contribute`."""
        return self._detector.agreements.contribute(0, **arguments)


def request_dumps(store: Store) -> set[int]:
    """Make every rank that has joined print its stacks and pending calls; return those ranks."""
    _, reply = store._request(protocol.DUMP, [], _REPLY_SECONDS, "a request for dumps")
    return set(map(int, reply[0].split()))


def count_live_ranks(store: Store, job: str) -> int:
    """Return how many of a job's ranks have registered, and have neither left nor failed."""
    fields = [job.encode()]
    _, reply = store._request(protocol.COUNT_LIVE, fields, 6 * _REPLY_SECONDS, "a count of ranks")
    return int(reply[0])
