"""Starts and ends a rank's profile: wraps the public methods, and uploads the records.

This is imported only if a profile was asked for, so no call pays for it otherwise.
"""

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
from ucomm.comm.communicator import Cart
from ucomm.comm.window import Window
from ucomm.core.fault.finalize import await_at_exit
from ucomm.core.worker import wait_any
from ucomm.core.worker.request import Request
from ucomm.core.worker.worker import Worker
from ucomm.errors import Error
from ucomm.profiling import wrappers
from ucomm.profiling.report import clocks, records
from ucomm.profiling.report.options import ProfileOptions
from ucomm.profiling.wrappers import Recorder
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
_FIRST_SAMPLES, _LATER_SAMPLES = 16, 3
_STORE_SECONDS = 10.0

_uploaders: set["Uploader"] = set()


def wrap_methods(
    classes: Iterable[type],
    kinds: Mapping[str, str],
    wrapper: type[wrappers.ProfiledCall] = wrappers.ProfiledCall,
    prefix: str = "",
) -> None:
    """Time the methods, of these classes and their bases, whose names match one of ``kinds``."""
    patterns = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in kinds.items()}
    for cls in {base for each in classes for base in each.__mro__[:-1]}:
        for name, value in list(vars(cls).items()):
            function = value.__func__ if isinstance(value, classmethod) else value
            kind = next((kind for kind in kinds if patterns[kind].fullmatch(name)), None)
            if kind is not None and hasattr(function, "__code__"):
                timed = wrapper(function, prefix + name, kind)
                wrappers.replace(cls, name, timed if function is value else classmethod(timed))


@functools.cache
def install() -> None:
    """Replace the methods of ucomm's own API by wrappers that time them."""
    if ProfileOptions.from_environment().nvtx:
        _use_nvtx()
    wrap_methods([Cart], _COMM_CALLS)
    wrap_methods([Window], _WINDOW_CALLS, prefix="window.")
    wrap_methods([Request], {"wait": "wait", "test": "test"})
    for name in "wait_all", "wait_any":
        setattr(wait_any, name, wrappers.ProfiledCall(getattr(wait_any, name), name, "wait"))


def _use_nvtx() -> None:
    """Have the wrappers open an NVTX range around each call."""
    try:
        import nvtx
    except ImportError:
        warn(f"{env_vars.NVTX} asks for NVTX ranges, but there are none without: pip install nvtx")
    else:
        wrappers.nvtx_ranges += [
            functools.partial(each, domain="ucomm") for each in (nvtx.push_range, nvtx.pop_range)
        ]


def begin(worker: Worker, rank: int, size: int, store: Store | None, turn: int) -> None:
    """Start to record the calls of a rank that has just joined."""
    with _installing:
        install()
    options = ProfileOptions.from_environment()
    is_a_ranks_child = store is None and env_vars.OWNER in os.environ
    if (options.stats or options.trace) and not is_a_ranks_child:
        uploader = Uploader(worker, rank, size, options)
        uploader.connect(store, turn)
        uploader.start()


def end(worker: Worker | None = None) -> None:
    """Send the last report of a rank, or of all in this process."""
    for uploader in list(_uploaders):
        if worker in (None, uploader.worker):
            uploader.end()


class Uploader:
    """Puts a rank's records in the store four times a second, so that a kill loses little."""

    def __init__(self, worker: Worker, rank: int, size: int, options: ProfileOptions) -> None:
        self.worker = worker
        self._rank, self._size, self._options = rank, size, options
        self._recorder = Recorder(size, options.limit if options.trace else 0)
        self._store: Store | None = None
        self._turn = self._sent = self._taken = self._joined = 0
        self._clock = clocks.local_sample()
        self._lock = threading.RLock()  # the garbage collector may call `end` in any thread
        self._is_sending = self._is_closed = False
        self._ended = threading.Event()

    def connect(self, store: Store | None, turn: int) -> None:
        """Start the collector unless the launcher runs one. A job without a store is its own."""
        if store is None:
            from ucomm.profiling.report.profile import Profile
            from ucomm.profiling.report.timeline import open_trace

            trace = open_trace(self._options.trace) if self._options.trace else None
            self._profile = Profile(1, self._options.stats, trace)
            return
        is_launchers = turn == 0 and store.address == os.environ.get(env_vars.LAUNCHER_STORE)
        if self._rank == 0 and not (is_launchers and os.environ.get(env_vars.COLLECTED)):
            from ucomm.profiling.report.collector import start_process

            await_at_exit(start_process(store, turn, self._size, self._options), False)
        self._store, self._turn = store, turn
        self._clock = clocks.sample(store, _FIRST_SAMPLES)

    def start(self) -> None:
        """Start recording, and the thread that uploads."""
        self._joined = time.monotonic_ns()
        self._report()
        wrappers.recorders[self.worker] = self._recorder
        _uploaders.add(self)
        threading.Thread(target=self._run, name="ucomm-profile", daemon=True).start()

    def end(self) -> None:
        """Upload the last batch."""
        self._ended.set()
        self._report()

    def _run(self) -> None:
        while not self._ended.wait(records.PERIOD_SECONDS):
            self._report()

    def _report(self) -> None:
        """Upload what is new, unless an upload is in progress or the last one is done."""
        with self._lock:
            if self._is_sending or self._is_closed:
                return
            self._is_sending = True
            is_last = False
            try:
                if self._ended.is_set() or self._store_has_space():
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

    def _store_has_space(self) -> bool:
        """Whether the collector has kept up, so that another batch may be stored."""
        if self._store is not None and self._sent - self._taken >= records.MAX_BATCHES_IN_STORE:
            key = records.key(self._turn, self._rank, "taken")
            self._taken = self._store.add(key, 0, timeout=_STORE_SECONDS)
        return self._store is None or self._sent - self._taken < records.MAX_BATCHES_IN_STORE

    def _send_all(self) -> bool:
        """Upload the full batches and the current one. Return whether that was the last."""
        is_last = self._ended.is_set()
        if self._store is not None and self._clock.error and self._sent:
            self._clock = clocks.sample(self._store, _LATER_SAMPLES)
        while self._recorder.is_behind:
            self._send(False)
            if not (is_last or self._store_has_space()):
                return False
        self._send(is_last)
        return is_last

    def _send(self, is_last: bool) -> None:
        batch = self._recorder.take(list(wrappers.active_calls.values())) | {
            "rank": self._rank,
            "host": host_label(),
            "clock": self._clock,
            "joined": self._joined,
            "last": is_last,
        }
        if self._store is None:
            self._profile.add(records.encode(batch))
        else:
            key = records.key(self._turn, self._rank, self._sent)
            self._store.set(key, records.encode(batch), timeout=_STORE_SECONDS)
        self._sent += 1

    def _close(self) -> None:
        self._is_closed = True
        wrappers.recorders.pop(self.worker, None)
        _uploaders.discard(self)
        if self._store is None:
            with suppress(OSError):
                os.write(2, self._profile.finish().encode(errors="replace"))


def _forget() -> None:
    _uploaders.clear()
    wrappers.recorders.clear()


_installing = threading.Lock()
finalize.exit_hooks.append(end)
os.register_at_fork(after_in_child=_forget)
