"""The collector, which moves the ranks' batches from the store into a `Profile`."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ucomm._util.interpreter import helper_command
from ucomm._util.processes import block_checkpoint_signals
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.store.monitor_client import count_live_ranks
from ucomm.errors import ConfigError, Error, TimeoutError
from ucomm.profiling.report import records
from ucomm.profiling.report.options import ProfileOptions
from ucomm.profiling.report.profile import Profile
from ucomm.profiling.report.timeline import open_trace

_POLL_SECONDS = 0.1
_REPLY_SECONDS = 30.0


def _collect(
    store: Store, job_number: int, profile: Profile, wait_and_check_end: Callable[[], bool]
) -> None:
    """Take batches from the store until the job has ended.

    ``wait_and_check_end`` sleeps between rounds, and returns True once no more batches will come.
    """
    taken = [0] * profile.size

    def take_one(rank: int) -> bool:
        key = records.key(job_number, rank, taken[rank])
        try:
            profile.add(store.get(key, timeout=0))
        except TimeoutError:
            return False
        store.delete(key, timeout=_REPLY_SECONDS)
        taken[rank] = store.add(records.key(job_number, rank, "taken"), 1, timeout=_REPLY_SECONDS)
        return True

    ended = False
    while not ended:
        ended = wait_and_check_end()
        ranks = list(range(profile.size))
        while ranks:
            ranks = list(filter(take_one, ranks))


class Collector:
    """The collector as a thread of the launcher.

    The process that serves the store calls `start` and `finish`. The report goes into a memory
    file, so the parent that forked that process can call `report`.
    """

    def __init__(self, options: ProfileOptions) -> None:
        self._stats = options.stats
        self._trace = open_trace(options.trace) if options.trace else None
        self._report = os.memfd_create("ucomm-profile")
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, address: str, token: str, size: int) -> None:
        arguments = address, token, Profile(size, self._stats, self._trace)
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Collect the remaining batches. Call it after the ranks end, but before the store does."""
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def report(self) -> bytes:
        """The text to show to the user."""
        return os.pread(self._report, os.fstat(self._report).st_size, 0)

    def _run(self, address: str, token: str, profile: Profile) -> None:
        with suppress(Error), Store(address, token) as store:  # the report says who is missing
            _collect(store, 0, profile, lambda: self._ended.wait(_POLL_SECONDS))
        os.write(self._report, profile.finish().encode(errors="replace"))


def start_process(store: Store, job_number: int, size: int, options: ProfileOptions) -> int:
    """Start a collector process that ends after the job's last rank, and return its pid.

    It prints its report to the caller's standard error.
    """
    import subprocess

    trace = open_trace(options.trace) if options.trace else None
    arguments = [store._numeric_address(), store.token, job_number, size, options.stats, trace]
    descriptors = [trace[0]] if trace else []
    try:
        process = subprocess.Popen(
            helper_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        assert process.stdin is not None and process.stdout is not None
        with process.stdout:
            with process.stdin:
                process.stdin.write(json.dumps(arguments).encode())  # arguments would be public
            process.stdout.read(1)  # once it is connected, the store stays for it
    except OSError as error:
        raise ConfigError(f"cannot start the process that collects the profile: {error}") from None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    process.returncode = 0  # the caller's exit handler reaps it
    return process.pid


def main() -> None:
    """The collector process. Its standard input describes the job."""
    address, token, job_number, size, stats, trace = json.load(sys.stdin)
    profile = Profile(size, stats, trace)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when the ranks have
    block_checkpoint_signals()

    def wait_and_check_end() -> bool:
        time.sleep(_POLL_SECONDS)
        return not count_live_ranks(store, str(job_number))

    with suppress(Error), Store(address, token) as store:
        os.write(1, b"+")
        _collect(store, job_number, profile, wait_and_check_end)
    os.write(2, profile.finish().encode(errors="replace"))
