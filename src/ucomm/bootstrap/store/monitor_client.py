"""How ranks and the launcher speak to the store's monitor."""

import json
from typing import Any

from ucomm.bootstrap.store import protocol
from ucomm.bootstrap.store.client import Store

_ANSWER_SECONDS = 5.0


class MonitorClient:
    """One rank's side. Its methods raise ucomm's errors when the store does not answer."""

    def __init__(self, store: Store, job: str, rank: int) -> None:
        self._store = store
        self._job = job.encode()
        self._rank = b"%d" % rank

    def enrol(self, size: int, failure_seconds: float, timeout: float | None) -> None:
        """Open the rank's line. From now on the store notices when the rank is gone."""
        fields = [self._job, b"%s %d" % (self._rank, size), b"%f" % failure_seconds]
        self._store._exchange(self._call, protocol.ENROL, fields, timeout, self._store._lines)

    def hand_over_line(self) -> int:
        """Start the bulletins, and return the descriptor that they arrive on."""
        return self._store._lines.pop().detach(protocol.pack_frame(protocol.START))

    def report(self, report: dict[str, Any] | None) -> Any:
        """See `Inquiry.hear`."""
        return json.loads(self._ask(protocol.REPORT, json.dumps(report).encode())[0])

    def answer_roll(self, **arguments: object) -> Any:
        """See `Rolls.answer`."""
        return json.loads(self._ask(protocol.ROLL, json.dumps(arguments).encode())[0])

    def abort(self, code: int) -> None:
        """Have every other rank exit with this status."""
        self._ask(protocol.ABORT, b"%d" % code)

    @property
    def _call(self) -> str:
        return f"a request to the store at {self._store.address}"

    def _ask(self, code: int, field: bytes) -> list[bytes]:
        fields = [self._job, self._rank, field]
        return self._store._exchange(self._call, code, fields, _ANSWER_SECONDS)[1]


class OwnMonitor:
    """Stands in for the store's monitor in a job of one, which can still wait for itself."""

    def __init__(self) -> None:
        from ucomm.bootstrap.monitor.deadlock_detector import Inquiry

        self._inquiry = Inquiry(1, protocol.MAX_FAILURE_SECONDS, {})

    def report(self, report: dict[str, Any] | None) -> Any:
        """See `Inquiry.hear`."""
        return self._inquiry.hear(0, json.loads(json.dumps(report)))

    def answer_roll(self, **arguments: Any) -> Any:
        """See `Rolls.answer`."""
        return self._inquiry.rolls.answer(0, **arguments)


def ask_for_dumps(store: Store) -> set[int]:
    """Have every rank that has joined print its state, and return those ranks."""
    reply = store._exchange("a request for dumps", protocol.DUMP, [], _ANSWER_SECONDS)[1]
    return set(map(int, reply[0].split()))


def ranks_present(store: Store, job: str) -> int:
    """How many of a job's ranks have neither left nor failed."""
    fields = [job.encode()]
    return int(
        store._exchange("a count of ranks", protocol.PRESENT, fields, 6 * _ANSWER_SECONDS)[1][0]
    )
