"""What the store knows of the jobs that use it. No input or output happens here.

Each rank enrols a connection as its line. When that closes, the rank is gone, and the others are
told. Ranks whose waits have stalled send reports, and get a verdict back; see ``inquiry``.
"""

import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

from ucomm.bootstrap.store import protocol

if TYPE_CHECKING:
    from ucomm.bootstrap.monitor.deadlock_detector import Inquiry

Client = TypeVar("Client", bound=Hashable)

# Ranks mostly leave together, and one write can then carry many bulletins.
_BATCH_SECONDS = 0.05
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class _Job(Generic[Client]):
    def __init__(self) -> None:
        self.size = 0
        self.started = False
        self.failure_seconds = 0.0
        self.lines: dict[int, Client] = {}
        self.listening: dict[int, Client] = {}  # the lines that have started
        self.gone: dict[int, int] = {}  # LEFT or FAILED, by rank
        self.untold: list[int] = []
        self.inquiry: Inquiry | None = None

    def absences(self, ranks: list[int]) -> bytes:
        return b"".join(
            protocol.pack_bulletin(self.gone[rank], rank) for rank in ranks if rank in self.gone
        )


class Monitor(Generic[Client]):
    """``watch(client, seconds)`` must see to it that a silent host's line closes in that time."""

    def __init__(
        self, send: Callable[[Client, bytes], None], watch: Callable[[Client, float], None]
    ) -> None:
        self.next_flush: float | None = None
        self._had_ranks = False
        self._send = send
        self._watch = watch
        self._jobs: dict[bytes, _Job[Client]] = {}
        self._enrolled: dict[Client, tuple[bytes, int]] = {}

    def is_deserted(self) -> bool:
        """Whether there have been ranks, and all have gone."""
        return self._had_ranks and not self._enrolled

    def is_line(self, client: Client) -> bool:
        """Whether a rank has enrolled this connection."""
        return client in self._enrolled

    def handle(self, client: Client, request: protocol.Frame) -> None:
        """Carry out one request."""
        try:
            reply = self._carry_out(client, request)
        except _MALFORMED as error:
            raise protocol.ProtocolError(f"a malformed request: {error!r}") from None
        if reply is not None:
            self._send(client, protocol.pack_frame(protocol.DONE, reply))

    def withdraw(self, client: Client, how: int = protocol.FAILED) -> None:
        """Note that a connection has ended."""
        if client not in self._enrolled:
            return
        name, rank = self._enrolled.pop(client)
        job = self._jobs[name]
        del job.lines[rank]
        job.listening.pop(rank, None)
        self._note_absence(job, rank, how)
        if not job.lines and len(job.gone) >= job.size:
            del self._jobs[name]

    def flush_if_due(self) -> None:
        """Tell the ranks who has gone, if `next_flush` has come."""
        if self.next_flush is not None and time.monotonic() >= self.next_flush:
            self.next_flush = None
            for job in self._jobs.values():
                news, job.untold = job.absences(job.untold), []
                for rank, line in job.listening.items() if news else ():
                    if rank not in job.gone:
                        self._send(line, news)

    def _carry_out(self, client: Client, request: protocol.Frame) -> list[bytes] | None:
        match request:
            case protocol.ENROL, [name, numbers, seconds] if client not in self._enrolled:
                rank, size = map(int, numbers.split())
                self._enrol(client, name, rank, size, float(seconds))
                return []
            case protocol.START, []:
                name, rank = self._enrolled[client]
                job = self._jobs[name]
                job.started = True
                job.listening[rank] = client
                if job.gone:
                    self._send(client, job.absences(list(job.gone)))
                return None
            case protocol.FAREWELL, []:
                self.withdraw(client, protocol.LEFT)
                return None
            case protocol.ABORT, [name, rank_text, code] if 0 <= int(code) <= 255:
                if not 0 <= int(rank_text) < self._jobs[name].size:
                    raise ValueError("a rank out of range")
                order = protocol.pack_bulletin(protocol.ABORTED, int(rank_text), int(code))
                for rank, line in self._jobs[name].listening.items():
                    if rank != int(rank_text):
                        self._send(line, order)
                return []
            case protocol.DUMP, []:
                return [b" ".join(b"%d" % rank for rank in self._ask_for_dumps())]
            case protocol.PRESENT, [name]:
                return [b"%d" % (len(self._jobs[name].lines) if name in self._jobs else 0)]
            case protocol.CLOCK, []:
                from ucomm.profiling.report.clocks import clock_name

                return [clock_name().encode(), b"%d" % time.monotonic_ns()]
            case protocol.REPORT | protocol.ROLL as code, [name, rank_text, document]:
                return [self._consult(self._jobs[name], code, int(rank_text), document)]
        raise protocol.ProtocolError("an unknown request")

    def _enrol(self, client: Client, name: bytes, rank: int, size: int, seconds: float) -> None:
        if not (
            0 <= rank < size <= protocol.MAX_RANKS and 0 < seconds <= protocol.MAX_FAILURE_SECONDS
        ):
            raise ValueError("a rank, size or limit out of range")
        if len(name) > protocol.MAX_KEY_BYTES:
            raise ValueError("a job's name that is too long")
        self._watch(client, seconds)
        job = self._jobs.setdefault(name, _Job())
        if job.started and (size != job.size or rank in job.listening):
            raise ValueError("a rank that does not belong to the running job")
        if rank in job.lines:  # it has withdrawn and come again
            del self._enrolled[job.lines[rank]]
        if not job.started:
            job.size, job.failure_seconds = size, seconds
        job.lines[rank] = client
        job.gone.pop(rank, None)
        self._enrolled[client] = name, rank
        self._had_ranks = True

    def _note_absence(self, job: _Job[Client], rank: int, how: int) -> None:
        if rank not in job.gone:
            job.gone[rank] = how
            job.untold.append(rank)
            self.next_flush = self.next_flush or time.monotonic() + _BATCH_SECONDS

    def _ask_for_dumps(self) -> list[int]:
        asked = []
        for name, job in self._jobs.items():
            for rank, line in job.listening.items() if name != protocol.LAUNCHERS.encode() else ():
                self._send(line, protocol.pack_bulletin(protocol.DUMP_WANTED, rank))
                asked.append(rank)
        return asked

    def _consult(self, job: _Job[Client], code: int, rank: int, document: bytes) -> bytes:
        import json  # most jobs never get here, and these would delay their start

        from ucomm.bootstrap.monitor.deadlock_detector import Inquiry
        from ucomm.bootstrap.monitor.schema import Documents

        if not 0 <= rank < job.size:
            raise ValueError("a rank out of range")
        documents = Documents(job.size)
        content = (documents.read_roll if code == protocol.ROLL else documents.read_report)(
            document
        )
        inquiry = job.inquiry = job.inquiry or Inquiry(job.size, job.failure_seconds, job.gone)
        if code == protocol.ROLL:
            return json.dumps(inquiry.rolls.answer(rank, **content)).encode()
        verdict = inquiry.hear(rank, content)
        while inquiry.cut_off:
            self._expel(job, inquiry.cut_off.pop())
        while inquiry.giving_up:
            parting = inquiry.giving_up.pop()
            if parting in job.listening:
                self._send(
                    job.listening[parting], protocol.pack_bulletin(protocol.GIVE_UP, parting)
                )
        return json.dumps(verdict).encode()

    def _expel(self, job: _Job[Client], rank: int) -> None:
        """Take a live rank for dead, and have it take all others so."""
        self._note_absence(job, rank, protocol.FAILED)
        if rank in job.listening:
            others = (other for other in range(job.size) if other != rank)
            news = b"".join(protocol.pack_bulletin(protocol.FAILED, other) for other in others)
            self._send(job.listening[rank], news)
