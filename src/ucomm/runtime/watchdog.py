"""The watchdog: a thread of each rank that talks to the store's monitor, off the fast path.

It sleeps until a wait has been blocked for half a second. Then it reports what the rank waits for,
and raises the deadlock errors that the monitor finds. It also carries out agreements.
"""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ucomm import errors
from ucomm._util.format import warn
from ucomm.bootstrap.monitor.protocol import report_interval
from ucomm.bootstrap.monitor.rank_sets import pack_ranks
from ucomm.bootstrap.store.monitor_client import LocalMonitor, MonitorClient
from ucomm.core.worker import debug_state
from ucomm.core.worker.worker import Worker

if TYPE_CHECKING:
    from ucomm.runtime.wait_report import WaitReporter

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1  # between polls of an agreement
_OPTIONAL_SECONDS = 0.25  # how long an error waits for the ranks that it could do without,
_REQUIRED_SECONDS = 1.0  # and for those that it is about
_DEADLOCK_SECONDS = 2.0


class Agreement:
    """An agreement that this rank has joined. ``missing`` lists the peers yet to answer."""

    def __init__(
        self, name: str, members: Sequence[int], answer: object, deliver: Callable[[Any], None]
    ) -> None:
        self.name = name
        self.missing: Sequence[int] = ()
        self.deliver = deliver
        self.arguments = {"name": name, "members": pack_ranks(members), "value": answer}


class Watchdog:
    """One rank's watchdog. Without a ``client``, the job has one rank and no store.

    Peer indices from ``size`` on are ranks of other jobs, of which the store knows nothing.
    ``local_workers`` lists the workers of all ranks in this process.
    """

    def __init__(
        self,
        worker: Worker,
        rank: int,
        size: int,
        client: MonitorClient | None,
        slow_seconds: float,
        local_workers: Callable[[], list[Worker]],
    ) -> None:
        self.worker = worker
        self.rank = rank
        self._size = size
        self._client = client
        self._slow_seconds = slow_seconds
        self._local_workers = local_workers
        self._started = threading.Lock()
        self._reporting = threading.Lock()
        self._stopped = self._is_finalizing = False
        self._agreements: list[Agreement] = []
        self._lost_before: set[int] = set()  # at the last agreement
        self._last_report: dict[str, Any] | None = None
        self._store_has_report = False
        self._logged_errors: set[type] = set()
        worker.on_blocked_wait = self.wake
        if client is not None:  # which may ask for a dump at any time
            self._start()

    def wake(self) -> None:
        """Wake the thread, starting it if need be."""
        self._start()
        os.eventfd_write(self.worker.watchdog_fd, 1)

    def stop(self) -> None:
        """Let the thread end."""
        self._stopped = True
        self.worker.on_blocked_wait = None
        os.eventfd_write(self.worker.watchdog_fd, 1)

    def start_agreement(
        self, name: str, members: Sequence[int], answer: object, deliver: Callable[[Any], None]
    ) -> Agreement:
        """Join an agreement, which ends when every member has answered, left or failed.

        The thread then calls ``deliver`` with the survivors' answers by peer index, or with an
        exception if this rank is cut off from the others.
        """
        for _ in range(2):  # UCX sees a broken connection in one round, and says so in the next
            debug_state.is_busy(self.worker)
        traffic = debug_state.traffic_by_peer(self.worker)
        lost_now = {peer for peer, counts in traffic.items() if counts is None}
        lost = [(peer, peer in self._lost_before) for peer in members if peer in lost_now]
        self._lost_before = lost_now
        agreement = Agreement(name, members, [answer, lost], deliver)
        self._agreements.append(agreement)
        self.wake()
        return agreement

    def gather_answers(
        self, name: str, members: Sequence[int], answer: object, required: Sequence[int]
    ) -> dict[int, Any]:
        """Swap answers with the members, for an error message; return those that come in time.

        It waits longer for the ``required`` ranks than for the rest.
        """
        members = [peer for peer in members if peer < self._size]
        return self._await_agreement(name, members, answer, required, _REQUIRED_SECONDS)

    def send_final_report(self) -> None:
        """Report the work still pending at exit, which only the C exit handler will wait for."""
        with self._reporting, suppress(errors.Error):
            self._is_finalizing = True
            if not self._stopped and not self.worker.store_lost and self._client is not None:
                self._client.report(self._reporter.final_report())

    @cached_property
    def _monitor(self) -> MonitorClient | LocalMonitor:
        return self._client or LocalMonitor()

    @cached_property
    def _reporter(self) -> "WaitReporter":
        from ucomm.runtime.wait_report import WaitReporter  # most jobs never need it

        return WaitReporter(self.worker, self.rank, self._size, self._local_workers)

    def _start(self) -> None:
        if not self._started.locked():
            with suppress(RuntimeError):  # Python is shutting down
                threading.Thread(target=self._run, name="ucomm-watchdog", daemon=True).start()

    def _run(self) -> None:
        """The thread's loop. It polls only while a wait is blocked or an agreement is open."""
        if not self._started.acquire(blocking=False):  # here, where no interrupt can follow it
            return
        poller = select.poll()
        poller.register(self.worker.watchdog_fd, select.POLLIN)
        pause: float | None = None
        next_report = 0.0
        retry_pause = _FIRST_PAUSE
        while True:
            if poller.poll(None if pause is None else 1000 * pause):
                os.eventfd_read(self.worker.watchdog_fd)
                retry_pause = _FIRST_PAUSE
            if self._stopped:
                return
            self._attempt(self._poll_agreements)
            self._attempt(lambda: self._reporter.dump_if_asked())
            if time.monotonic() >= next_report:
                self._attempt(self._log_slow_waits)
                with self._reporting:
                    self._attempt(self._report)
                next_report = time.monotonic() + report_interval(self._size)
            pause = None
            if self._agreements:
                pause = retry_pause = min(1.5 * retry_pause, _LONGEST_PAUSE)
            elif self.worker.blocked_waits or self._last_report is not None:
                pause = max(next_report - time.monotonic(), 0)

    def _attempt(self, step: Callable[[], None]) -> None:
        """Run one step, and survive its errors.

        Without this thread, shrink would hang and no deadlock would be found.
        """
        try:
            step()
        except errors.Error:
            pass  # the liveness socket tells whether the store is lost for good
        except Exception as error:
            if type(error) not in self._logged_errors:
                self._logged_errors.add(type(error))
                with suppress(Exception):  # not by logging, which may be what has raised
                    text = f"ucomm: the watchdog of rank {self.rank} met {error!r}, and goes on\n"
                    sys.stderr.write(text)

    def _log_slow_waits(self) -> None:
        for wait in list(self.worker.blocked_waits):
            if not wait.logged and time.monotonic() - wait.began >= self._slow_seconds:
                wait.logged = True
                warn(
                    f"rank {self.rank} has waited {self._slow_seconds:g} s in "
                    f"{self._reporter.text_of(wait)}. It goes on waiting."
                )

    def _report(self) -> None:
        """Send the monitor this rank's blocked waits, and apply any result that it returns."""
        main = threading.main_thread().ident
        if self._is_finalizing and all(
            wait.thread != main for wait in list(self.worker.blocked_waits)
        ):
            self._last_report = None  # the final report stands
            return
        if self.worker.store_lost or not (self.worker.blocked_waits or self._last_report):
            self._last_report = None
            return
        report = self._reporter.report()
        is_repeat = self._store_has_report and report == self._last_report
        self._store_has_report = False
        self._last_report = report
        result = self._monitor.report(None if is_repeat else report)
        self._store_has_report = True
        if not report["waits"]:
            self._last_report = None
        if result is not None:
            self._apply_result(result)

    def _apply_result(self, result: dict[str, Any]) -> None:
        """Act on a result of the deadlock detector: warn, connect to peers, or fail some waits."""
        if result["kind"] == "warning":
            warn(result["text"])
            return
        if result["kind"] == "connect":
            for peer in result["ranks"]:
                debug_state.send_connect(self.worker, peer)
            return
        waits = [
            wait for wait in list(self.worker.blocked_waits) if wait.serial in result["serials"]
        ]
        ranks = result["ranks"]
        try:
            for wait in waits:
                wait.set_deadlock(self._reporter.error_for(wait, result))
            # Were one rank to raise and exit at once, the others would learn only of its exit.
            self._await_agreement(
                f"deadlock {result['number']}", ranks, None, ranks, _DEADLOCK_SECONDS
            )
        finally:
            for wait in waits:
                wait.released = wait.deadlock is not None

    def _await_agreement(
        self,
        name: str,
        members: Sequence[int],
        answer: object,
        required: Sequence[int],
        limit: float,
    ) -> dict[int, Any]:
        """Join an agreement, and wait up to ``limit`` seconds for the ``required`` answers."""
        began = time.monotonic()
        pause = _FIRST_PAUSE
        last_try = False
        packed = pack_ranks(members)
        with suppress(errors.Error):
            while not self.worker.store_lost:
                reply = self._monitor.agree(
                    name=name, members=packed, value=answer, last_try=last_try
                )
                if "values" in reply:
                    return dict(reply["values"])
                allowed = _OPTIONAL_SECONDS if set(required).isdisjoint(reply["missing"]) else limit
                last_try = time.monotonic() - began + pause >= allowed
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
        return {}

    def _poll_agreements(self) -> None:
        for agreement in list(self._agreements):
            outcome = self._outcome_of(agreement)
            if outcome is not None:
                self._agreements.remove(agreement)
                agreement.deliver(outcome)

    def _outcome_of(self, agreement: Agreement) -> dict[int, Any] | Exception | None:
        """Ask the monitor about an agreement. None means that it is not complete yet."""
        if self.worker.store_lost:
            return errors.TransportError(
                "shrink: the connection to the job's store is lost, so this rank cannot learn "
                "who is left"
            )
        try:
            reply = self._monitor.agree(**agreement.arguments, last_try=False)
        except errors.Error:
            return None  # the liveness socket tells whether the store is lost for good
        agreement.missing = reply["missing"]
        if agreement.missing:
            return None
        present = {
            rank: answer for rank, answer in reply["values"] if rank not in reply["departed"]
        }
        cut_off = _cut_off({rank: dict(lost) for rank, (_, lost) in present.items()})
        if self.rank not in present or self.rank in cut_off:
            return errors.TransportError(
                "shrink: the others have taken this rank for dead, since it could not reach them"
            )
        return {rank: answer for rank, (answer, _) in present.items() if rank not in cut_off}


def _cut_off(lost: dict[int, dict[int, bool]]) -> set[int]:
    """Return the higher of each two live ranks whose connection has failed for good.

    Each rank lists the peers that it has lost, and whether it had lost them by its previous
    agreement. A new loss that only one side reports is not enough, since the peer may have died
    just after answering.
    """
    ranks: set[int] = set()
    for rank, peers in sorted(lost.items()):
        for peer, lost_before in sorted(peers.items()):
            if (
                peer in lost
                and (lost_before or rank in lost[peer])
                and ranks.isdisjoint((rank, peer))
            ):
                ranks.add(max(rank, peer))
    return ranks
