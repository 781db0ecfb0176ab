"""A rank's thread that sleeps until a wait stalls, and then takes it up with the store."""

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
from ucomm.bootstrap.store.monitor_client import LocalMonitor, MonitorClient
from ucomm.core.worker import debug_state
from ucomm.core.worker.worker import Worker

if TYPE_CHECKING:
    from ucomm.runtime.wait_report import Reporter

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1  # between answers to a roll call
_WITNESS_SECONDS = 0.25  # how long an error waits for the ranks that it could do without,
_CULPRIT_SECONDS = 1.0  # and for those that it is about
_VERDICT_SECONDS = 2.0


class Roll:
    """A roll call that the watcher follows until it is complete."""

    def __init__(
        self, name: str, members: Sequence[int], answer: object, conclude: Callable[[Any], None]
    ) -> None:
        self.name = name
        self.missing: Sequence[int] = ()
        self.conclude = conclude
        self.arguments = {"name": name, "members": members, "value": answer, "last_try": False}


class Watcher:
    """Without a client, the job has one rank and no store.

    Slots from ``size`` on are ranks of other jobs, of which the store knows nothing.
    """

    def __init__(
        self,
        worker: Worker,
        rank: int,
        size: int,
        client: MonitorClient | None,
        slow_seconds: float,
    ) -> None:
        self.worker = worker
        self.rank = rank
        self._size = size
        self._client = client
        self._slow_seconds = slow_seconds
        self._started = threading.Lock()
        self._reporting = threading.Lock()
        self._stopped = self._parted = False
        self._rolls: list[Roll] = []
        self._absent_before: set[int] = set()  # at the last roll call
        self._last_report: dict[str, Any] | None = None
        self._store_has_report = False
        self._complaints: set[type] = set()
        worker.on_stall = self.wake
        if client is not None:  # which may ask for a dump at any time
            self._start()

    def wake(self) -> None:
        """Have the thread look at the rank."""
        self._start()
        os.eventfd_write(self.worker.watcher_fd, 1)

    def stop(self) -> None:
        """Let the thread end."""
        self._stopped = True
        self.worker.on_stall = None
        os.eventfd_write(self.worker.watcher_fd, 1)

    def call_roll(
        self, name: str, members: Sequence[int], answer: object, conclude: Callable[[Any], None]
    ) -> Roll:
        """Once all members have answered or gone, pass on the answers of those who are there.

        ``conclude`` gets an exception instead if this rank is cut off.
        """
        for _ in range(2):  # UCX sees a broken connection in one round, and says so in the next
            debug_state.is_busy(self.worker)
        traffic = debug_state.traffic_by_peer(self.worker)
        absent = {slot for slot, counts in traffic.items() if counts is None}
        lost = [(slot, slot in self._absent_before) for slot in members if slot in absent]
        self._absent_before = absent
        roll = Roll(name, members, [answer, lost], conclude)
        self._rolls.append(roll)
        self.wake()
        return roll

    def hear_witnesses(
        self, name: str, members: Sequence[int], answer: object, culprits: Sequence[int]
    ) -> dict[int, Any]:
        """Answer a roll call, and return the answers that come in good time."""
        members = [slot for slot in members if slot < self._size]
        return self._attend_roll(name, members, answer, culprits, _CULPRIT_SECONDS)

    def part(self) -> None:
        """At exit: leave word of the work that only the exit handler will wait for."""
        with self._reporting, suppress(errors.Error):
            self._parted = True
            if not self._stopped and not self.worker.store_lost and self._client is not None:
                self._client.report(self._reporter.parting_report())

    @cached_property
    def _monitor(self) -> MonitorClient | LocalMonitor:
        return self._client or LocalMonitor()

    @cached_property
    def _reporter(self) -> "Reporter":
        from ucomm.runtime.wait_report import Reporter  # most jobs never need it

        return Reporter(self.worker, self.rank, self._size)

    def _start(self) -> None:
        if not self._started.locked():
            with suppress(RuntimeError):  # Python is shutting down
                threading.Thread(target=self._run, name="ucomm-watcher", daemon=True).start()

    def _run(self) -> None:
        if not self._started.acquire(blocking=False):  # here, where no interrupt can follow it
            return
        poller = select.poll()
        poller.register(self.worker.watcher_fd, select.POLLIN)
        pause: float | None = None
        next_report = 0.0
        roll_pause = _FIRST_PAUSE
        while True:
            if poller.poll(None if pause is None else 1000 * pause):
                os.eventfd_read(self.worker.watcher_fd)
                roll_pause = _FIRST_PAUSE
            if self._stopped:
                return
            self._attempt(self._follow_rolls)
            self._attempt(lambda: self._reporter.dump_if_asked())
            if time.monotonic() >= next_report:
                self._attempt(self._log_slow_waits)
                with self._reporting:
                    self._attempt(self._report)
                next_report = time.monotonic() + report_interval(self._size)
            pause = None
            if self._rolls:
                pause = roll_pause = min(1.5 * roll_pause, _LONGEST_PAUSE)
            elif self.worker.stalls or self._last_report is not None:
                pause = max(next_report - time.monotonic(), 0)

    def _attempt(self, duty: Callable[[], None]) -> None:
        """Without this thread, shrink would hang and no deadlock would be found."""
        try:
            duty()
        except errors.Error:
            pass  # the rank's line tells whether the store is lost for good
        except Exception as error:
            if type(error) not in self._complaints:
                self._complaints.add(type(error))
                with suppress(Exception):  # not by logging, which may be what has raised
                    text = f"ucomm: the watcher of rank {self.rank} met {error!r}, and goes on\n"
                    sys.stderr.write(text)

    def _log_slow_waits(self) -> None:
        for stall in list(self.worker.stalls):
            if not stall.logged and time.monotonic() - stall.began >= self._slow_seconds:
                stall.logged = True
                warn(
                    f"rank {self.rank} has waited {self._slow_seconds:g} s in "
                    f"{self._reporter.text_of(stall)}. It goes on waiting."
                )

    def _report(self) -> None:
        main = threading.main_thread().ident
        if self._parted and all(stall.thread != main for stall in list(self.worker.stalls)):
            self._last_report = None  # the parting report stands
            return
        if self.worker.store_lost or not (self.worker.stalls or self._last_report):
            self._last_report = None
            return
        report = self._reporter.report()
        is_repeat = self._store_has_report and report == self._last_report
        self._store_has_report = False
        self._last_report = report
        verdict = self._monitor.report(None if is_repeat else report)
        self._store_has_report = True
        if not report["waits"]:
            self._last_report = None
        if verdict is not None:
            self._carry_out(verdict)

    def _carry_out(self, verdict: dict[str, Any]) -> None:
        if verdict["kind"] == "warning":
            warn(verdict["text"])
            return
        if verdict["kind"] == "connect":
            for slot in verdict["ranks"]:
                debug_state.greet(self.worker, slot)
            return
        stalls = [stall for stall in list(self.worker.stalls) if stall.serial in verdict["serials"]]
        ranks = verdict["ranks"]
        try:
            for stall in stalls:
                stall.condemn(self._reporter.error_for(stall, verdict))
            # Were one rank to raise and exit at once, the others would learn only of its exit.
            self._attend_roll(f"verdict {verdict['number']}", ranks, None, ranks, _VERDICT_SECONDS)
        finally:
            for stall in stalls:
                stall.released = stall.verdict is not None

    def _attend_roll(
        self, name: str, members: Sequence[int], answer: object, vital: Sequence[int], limit: float
    ) -> dict[int, Any]:
        began = time.monotonic()
        pause = _FIRST_PAUSE
        last_try = False
        with suppress(errors.Error):
            while not self.worker.store_lost:
                reply = self._monitor.agree(
                    name=name, members=members, value=answer, last_try=last_try
                )
                if "values" in reply:
                    return dict(reply["values"])
                patience = _WITNESS_SECONDS if set(vital).isdisjoint(reply["missing"]) else limit
                last_try = time.monotonic() - began + pause >= patience
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)
        return {}

    def _follow_rolls(self) -> None:
        for roll in list(self._rolls):
            outcome = self._outcome_of(roll)
            if outcome is not None:
                self._rolls.remove(roll)
                roll.conclude(outcome)

    def _outcome_of(self, roll: Roll) -> dict[int, Any] | Exception | None:
        if self.worker.store_lost:
            return errors.TransportError(
                "shrink: the connection to the job's store is lost, so this rank cannot learn "
                "who is left"
            )
        try:
            reply = self._monitor.agree(**roll.arguments)
        except errors.Error:
            return None  # the rank's line tells whether the store is lost for good
        roll.missing = reply["missing"]
        if roll.missing:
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
    """The higher of each two ranks that are there, but whose connection has failed for good.

    Each rank names the peers that it has lost, and whether it had at its last roll call. One
    side's fresh word is not enough, since the peer may have died just after answering.
    """
    ranks: set[int] = set()
    for rank, peers in sorted(lost.items()):
        for peer, long_ago in sorted(peers.items()):
            if peer in lost and (long_ago or rank in lost[peer]) and ranks.isdisjoint((rank, peer)):
                ranks.add(max(rank, peer))
    return ranks
