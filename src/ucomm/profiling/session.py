"""A rank's part in a profile. This is imported only if one was asked for."""

import functools
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ucomm._util import env_vars
from ucomm._util.format import warn
from ucomm._util.host_id import host_label
from ucomm.bootstrap.store.client import Store
from ucomm.comm.topology import Cart
from ucomm.comm.window import Window
from ucomm.core.fault.finalize import await_at_exit
from ucomm.core.worker import wait_any as conditions
from ucomm.core.worker.request import Request
from ucomm.core.worker.worker import Worker
from ucomm.errors import Error
from ucomm.profiling import wrappers
from ucomm.profiling.recorder import Recorder
from ucomm.profiling.report import clocks, records
from ucomm.profiling.report.options import ProfileOptions
from ucomm.runtime import finalize

# The kind of a call is that of the first pattern that its name matches, whatever the case.
_COMM_CALLS = {
    "poll": r"probe",
    "receive": r"i?(send)?recv",
    "message": r"i?send",
    "other": r"i?shrink",
    "collective": r"(?!(free|abort|shift|counters|(set_)?algorithms?)$)[a-z]\w+",
}
_WINDOW_CALLS = {
    "collective": r"fence|free",
    "other": r"(?!shared_array|attach|detach)[a-z]\w+",
}
_FIRST_READINGS, _LATER_READINGS = 16, 3
_ANSWER_SECONDS = 10.0

_correspondents: set["Correspondent"] = set()


def put_meters(
    classes: Iterable[type],
    kinds: Mapping[str, str],
    meter: type[wrappers.Meter] = wrappers.Meter,
    prefix: str = "",
) -> None:
    """Time the methods, of these classes and their bases, whose names match one of ``kinds``."""
    patterns = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in kinds.items()}
    for cls in {base for each in classes for base in each.__mro__[:-1]}:
        for name, value in list(vars(cls).items()):
            function = value.__func__ if isinstance(value, classmethod) else value
            kind = next((kind for kind in kinds if patterns[kind].fullmatch(name)), None)
            if kind is not None and hasattr(function, "__code__"):
                timed = meter(function, prefix + name, kind)
                wrappers.replace(cls, name, timed if function is value else classmethod(timed))


@functools.cache
def install() -> None:
    """Put the meters in place."""
    if ProfileOptions.from_environment().nvtx:
        _use_nvtx()
    put_meters([Cart], _COMM_CALLS)
    put_meters([Window], _WINDOW_CALLS, prefix="window.")
    put_meters([Request], {"wait": "wait", "test": "test"})
    for name in "wait_all", "wait_any":
        setattr(conditions, name, wrappers.Meter(getattr(conditions, name), name, "wait"))


def _use_nvtx() -> None:
    try:
        import nvtx
    except ImportError:
        warn(f"{env_vars.NVTX} asks for NVTX ranges, but there are none without: pip install nvtx")
    else:
        wrappers.ranges += [
            functools.partial(each, domain="ucomm") for each in (nvtx.push_range, nvtx.pop_range)
        ]


def begin(worker: Worker, rank: int, size: int, store: Store | None, turn: int) -> None:
    """Have the calls of a rank that has just joined recorded."""
    with _installing:
        install()
    wishes = ProfileOptions.from_environment()
    is_a_ranks_child = store is None and env_vars.OWNER in os.environ
    if (wishes.stats or wishes.trace) and not is_a_ranks_child:
        correspondent = Correspondent(worker, rank, size, wishes)
        correspondent.connect(store, turn)
        correspondent.start()


def end(worker: Worker | None = None) -> None:
    """Send the last report of a rank, or of all in this process."""
    for correspondent in list(_correspondents):
        if worker in (None, correspondent.worker):
            correspondent.end()


class Correspondent:
    """Sends one rank's records four times a second, so that little is lost if it is killed."""

    def __init__(self, worker: Worker, rank: int, size: int, wishes: ProfileOptions) -> None:
        self.worker = worker
        self._rank, self._size, self._wishes = rank, size, wishes
        self._recorder = Recorder(size, wishes.limit if wishes.trace else 0)
        self._store: Store | None = None
        self._turn = self._sent = self._taken = self._joined = 0
        self._reading = clocks.local_sample()
        self._lock = threading.RLock()  # the garbage collector may call `end` in any thread
        self._is_sending = self._is_closed = False
        self._ended = threading.Event()

    def connect(self, store: Store | None, turn: int) -> None:
        """See to it that somebody collects. A job without a store does that itself."""
        if store is None:
            from ucomm.profiling.report.profile import Profile
            from ucomm.profiling.report.timeline import open_trace

            trace = open_trace(self._wishes.trace) if self._wishes.trace else None
            self._profile = Profile(1, self._wishes.stats, trace)
            return
        is_launchers = turn == 0 and store.address == os.environ.get(env_vars.LAUNCHER_STORE)
        if self._rank == 0 and not (is_launchers and os.environ.get(env_vars.COLLECTED)):
            from ucomm.profiling.report.collector import start_process

            await_at_exit(start_process(store, turn, self._size, self._wishes), False)
        self._store, self._turn = store, turn
        self._reading = clocks.sample(store, _FIRST_READINGS)

    def start(self) -> None:
        self._joined = time.monotonic_ns()
        self._report()
        wrappers.recorders[self.worker] = self._recorder
        _correspondents.add(self)
        threading.Thread(target=self._run, name="ucomm-profile", daemon=True).start()

    def end(self) -> None:
        self._ended.set()
        self._report()

    def _run(self) -> None:
        while not self._ended.wait(records.PERIOD_SECONDS):
            self._report()

    def _report(self) -> None:
        with self._lock:
            if self._is_sending or self._is_closed:
                return
            self._is_sending = True
            is_last = False
            try:
                if self._ended.is_set() or self._has_room():
                    is_last = self._send_all()
                if self._ended.is_set() and not is_last:
                    self._send_all()
            except Error as error:
                warn(f"rank {self._rank} records no more of its calls: {error}")
                self._ended.set()
            finally:
                self._is_sending = False
                if self._ended.is_set():
                    self._close()

    def _has_room(self) -> bool:
        if self._store is not None and self._sent - self._taken >= records.MAX_BATCHES_IN_STORE:
            key = records.key(self._turn, self._rank, "taken")
            self._taken = self._store.add(key, 0, timeout=_ANSWER_SECONDS)
        return self._store is None or self._sent - self._taken < records.MAX_BATCHES_IN_STORE

    def _send_all(self) -> bool:
        """Returns whether that was the last report."""
        is_last = self._ended.is_set()
        if self._store is not None and self._reading.error and self._sent:
            self._reading = clocks.sample(self._store, _LATER_READINGS)
        while self._recorder.is_behind:
            self._send(False)
            if not (is_last or self._has_room()):
                return False
        self._send(is_last)
        return is_last

    def _send(self, is_last: bool) -> None:
        batch = self._recorder.take(list(wrappers.under_way.values())) | {
            "rank": self._rank,
            "host": host_label(),
            "clock": self._reading,
            "joined": self._joined,
            "last": is_last,
        }
        if self._store is None:
            self._profile.add(records.encode(batch))
        else:
            key = records.key(self._turn, self._rank, self._sent)
            self._store.set(key, records.encode(batch), timeout=_ANSWER_SECONDS)
        self._sent += 1

    def _close(self) -> None:
        self._is_closed = True
        wrappers.recorders.pop(self.worker, None)
        _correspondents.discard(self)
        if self._store is None:
            with suppress(OSError):
                os.write(2, self._profile.finish().encode(errors="replace"))


def _forget() -> None:
    _correspondents.clear()
    wrappers.recorders.clear()


_installing = threading.Lock()
finalize.exit_hooks.append(end)
os.register_at_fork(after_in_child=_forget)
