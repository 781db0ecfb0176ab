"""The monitor: tracks which ranks of each job are alive, and tells the others of every change.

Each rank registers one connection as its liveness socket. When that closes, the rank has left or
failed, and the others get an event. Wait reports go to the job's `DeadlockDetector`. The store's
server does the I/O.
"""

import time
from collections.abc import Callable, Hashable

from ucomm._util.framing import Frame, ProtocolError
from ucomm._util.host_id import clock_name
from ucomm._util.timeouts import MAX_SETTING_SECONDS
from ucomm.bootstrap.monitor import protocol

TYPE_CHECKING = False  # importing typing would delay every job
if TYPE_CHECKING:
    from ucomm.bootstrap.monitor.deadlock_detector import DeadlockDetector

Client = Hashable

# Ranks mostly leave together, and one write can then carry many events.
_BATCH_SECONDS = 0.05
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class _JobState:
    """What the monitor knows of one job."""

    def __init__(self) -> None:
        self.size = 0
        self.started = False
        self.failure_seconds = 0.0
        self.sockets: dict[int, Client] = {}
        self.subscribers: dict[int, Client] = {}  # the sockets that get events
        self.departed: dict[int, int] = {}  # LEFT or FAILED, by rank
        self.unannounced: list[int] = []
        self.detector: DeadlockDetector | None = None

    def departure_events(self, ranks: list[int]) -> bytes:
        """The encoded LEFT or FAILED events for those of the ranks that have departed."""
        return b"".join(
            protocol.pack_event(self.departed[rank], rank)
            for rank in ranks
            if rank in self.departed
        )


class Monitor:
    """Tracks the ranks of every job that uses a store, and answers their monitor requests.

    ``send(client, data)`` writes to a connection. ``keep_alive(client, seconds)`` must make the
    connection close within that time if its host stops answering.
    """

    def __init__(self, send: Callable[..., None], keep_alive: Callable[..., None]) -> None:
        self.next_flush: float | None = None
        self._had_ranks = False
        self._send = send
        self._keep_alive = keep_alive
        self._jobs: dict[bytes, _JobState] = {}
        self._registered: dict[Client, tuple[bytes, int]] = {}

    def have_all_ranks_departed(self) -> bool:
        """Whether ranks have registered, and all have since left or failed."""
        return self._had_ranks and not self._registered

    def is_registered(self, client: Client) -> bool:
        """Whether this connection is a rank's liveness socket."""
        return client in self._registered

    def handle(self, client: Client, request: Frame) -> list[bytes] | None:
        """Carry out one request, and return the fields of its reply; None if it has no reply.

        Raises ProtocolError for a malformed request, which ends only that client's connection.
        """
        try:
            return self._dispatch(client, request)
        except _MALFORMED as error:
            raise ProtocolError(f"a malformed request: {error!r}") from None

    def disconnect(self, client: Client, state: int = protocol.FAILED) -> None:
        """Handle the end of a connection. If it was a liveness socket, its rank gets ``state``."""
        if client not in self._registered:
            return
        name, rank = self._registered.pop(client)
        job = self._jobs[name]
        del job.sockets[rank]
        job.subscribers.pop(rank, None)
        self._mark_departed(job, rank, state)
        if not job.sockets and len(job.departed) >= job.size:
            del self._jobs[name]

    def flush_if_due(self) -> None:
        """Send the batched events about departed ranks, if the time in ``next_flush`` has come."""
        if self.next_flush is not None and time.monotonic() >= self.next_flush:
            self.next_flush = None
            for job in self._jobs.values():
                events, job.unannounced = job.departure_events(job.unannounced), []
                for rank, socket in job.subscribers.items() if events else ():
                    if rank not in job.departed:
                        self._send(socket, events)

    def _dispatch(self, client: Client, request: Frame) -> list[bytes] | None:
        match request:
            case protocol.REGISTER, [name, numbers, seconds] if client not in self._registered:
                rank, size = map(int, numbers.split())
                self._register(client, name, rank, size, float(seconds))
                return []
            case protocol.SUBSCRIBE, []:
                name, rank = self._registered[client]
                job = self._jobs[name]
                job.started = True
                job.subscribers[rank] = client
                if job.departed:
                    self._send(client, job.departure_events(list(job.departed)))
                return None
            case protocol.DEREGISTER, []:
                self.disconnect(client, protocol.LEFT)
                return None
            case protocol.ABORT, [name, rank_text, code] if 0 <= int(code) <= 255:
                if not 0 <= int(rank_text) < self._jobs[name].size:
                    raise ValueError("a rank out of range")
                event = protocol.pack_event(protocol.ABORTED, int(rank_text), int(code))
                for rank, socket in self._jobs[name].subscribers.items():
                    if rank != int(rank_text):
                        self._send(socket, event)
                return []
            case protocol.DUMP, []:
                return [b" ".join(b"%d" % rank for rank in self._request_dumps())]
            case protocol.COUNT_LIVE, [name]:
                return [b"%d" % (len(self._jobs[name].sockets) if name in self._jobs else 0)]
            case protocol.CLOCK, []:
                return [clock_name().encode(), b"%d" % time.monotonic_ns()]
            case protocol.REPORT | protocol.AGREE as code, [name, rank_text, encoded]:
                return [self._run_detector(self._jobs[name], code, int(rank_text), encoded)]
        raise ProtocolError("an unknown request")

    def _register(self, client: Client, name: bytes, rank: int, size: int, seconds: float) -> None:
        """Make a connection a rank's liveness socket. The first SUBSCRIBE fixes a job's size."""
        if not (0 <= rank < size <= protocol.MAX_JOB_SIZE and 0 < seconds <= MAX_SETTING_SECONDS):
            raise ValueError("a rank, size or limit out of range")
        if len(name) > protocol.MAX_JOB_NAME_BYTES:
            raise ValueError("a job's name that is too long")
        self._keep_alive(client, seconds)
        job = self._jobs.setdefault(name, _JobState())
        if job.started and (size != job.size or rank in job.subscribers):
            raise ValueError("a rank that does not belong to the running job")
        if rank in job.sockets:  # it gave up joining, and is trying again
            del self._registered[job.sockets[rank]]
        if not job.started:
            job.size, job.failure_seconds = size, seconds
        job.sockets[rank] = client
        job.departed.pop(rank, None)
        self._registered[client] = name, rank
        self._had_ranks = True

    def _mark_departed(self, job: _JobState, rank: int, state: int) -> None:
        if rank not in job.departed:
            job.departed[rank] = state
            job.unannounced.append(rank)
            self.next_flush = self.next_flush or time.monotonic() + _BATCH_SECONDS

    def _request_dumps(self) -> list[int]:
        asked = []
        for name, job in self._jobs.items():
            if name != protocol.LAUNCHERS.encode():
                for rank, socket in job.subscribers.items():
                    self._send(socket, protocol.pack_event(protocol.DUMP_WANTED, rank))
                    asked.append(rank)
        return asked

    def _run_detector(self, job: _JobState, code: int, rank: int, encoded: bytes) -> bytes:
        """Validate a REPORT or AGREE request, pass it to the detector, and encode the reply."""
        import json  # most jobs never get here, and these would delay their start

        from ucomm.bootstrap.monitor.deadlock_detector import DeadlockDetector
        from ucomm.bootstrap.monitor.schema import Validator

        if not 0 <= rank < job.size:
            raise ValueError("a rank out of range")
        validator = Validator(job.size)
        if job.detector is None:
            job.detector = DeadlockDetector(job.size, job.failure_seconds, job.departed)
        detector = job.detector
        if code == protocol.AGREE:
            arguments = validator.read_agreement(encoded)
            return json.dumps(detector.agreements.contribute(rank, **arguments)).encode()
        result = detector.add_report(rank, validator.read_report(encoded))
        while detector.unreachable:
            self._evict(job, detector.unreachable.pop())
        while detector.must_give_up:
            finalizing = detector.must_give_up.pop()
            if finalizing in job.subscribers:
                self._send(
                    job.subscribers[finalizing], protocol.pack_event(protocol.GIVE_UP, finalizing)
                )
        return json.dumps(result).encode()

    def _evict(self, job: _JobState, rank: int) -> None:
        """Declare a live but unreachable rank failed, and tell it that all others have failed."""
        self._mark_departed(job, rank, protocol.FAILED)
        if rank in job.subscribers:
            others = (other for other in range(job.size) if other != rank)
            events = b"".join(protocol.pack_event(protocol.FAILED, other) for other in others)
            self._send(job.subscribers[rank], events)
