"""`Profile`, which merges the batches of all ranks into a job's table and trace."""

import json
from collections import Counter

from ucomm._util import env_vars
from ucomm._util.format import name_ranks
from ucomm.profiling.report.clocks import ClockOffsets, ClockSample
from ucomm.profiling.report.records import (
    ABSENT,
    Batch,
    TraceEvent,
    WaitRecord,
    unpack_integers,
    unpack_records,
)
from ucomm.profiling.report.summary import duration, summarize
from ucomm.profiling.report.timeline import Timeline
from ucomm.profiling.report.wait_analysis import Interval, WaitAnalysis


class Profile:
    """Accumulates a job's batches. ``trace`` is the result of `open_trace`, or None."""

    def __init__(self, size: int, stats: bool, trace: tuple[int, str] | None) -> None:
        self.size = size
        self._stats = stats
        self._timeline = Timeline(trace[0]) if trace else None
        self._path = trace[1] if trace else ""
        self._clocks = ClockOffsets()
        self._wait_analysis = WaitAnalysis(size)
        self._latest: dict[int, Batch] = {}

    def add(self, encoded: bytes) -> None:
        """Take a rank's next batch."""
        batch = json.loads(encoded)
        offset = batch["offset"] = self._clocks.offset(ClockSample(*batch["clock"]))
        rank = batch["rank"]
        if self._timeline:
            self._timeline.add(batch, offset)
        for context, members, first, arrivals, waits in batch["teams"] if self._stats else ():
            intervals = [
                Interval(
                    rank, batch["rows"][row][0], ordinal, start + offset, end + offset, failed > 0
                )
                for ordinal, start, end, row, failed in unpack_records(WaitRecord, waits)
            ]
            timestamps = unpack_integers(arrivals)
            self._wait_analysis.add(rank, context, members, first, timestamps, offset, intervals)
        self._wait_analysis.analyze(self._clocks.tolerance)
        del batch["events"], batch["teams"]
        self._latest[rank] = batch

    def finish(self) -> str:
        """Close the trace, and return the text to show to the user."""
        lines = self._table() if self._stats and self._latest else []
        lines += self._missing_ranks()
        if self._timeline:
            for batch in self._latest.values():
                self._timeline.end_rank(batch, batch["offset"])
            self._timeline.close()
            lines += self._trace_summary(self._timeline)
        if error := self._clocks.worst_error:
            lines.append(f"ucomm: the hosts' clocks are aligned to within {duration(2 * error)}")
        return "".join(f"{line}\n" for line in lines)

    def _table(self) -> list[str]:
        """The ``--stats`` table. An unfinished call counts up to its rank's last batch."""
        in_messages: Counter[int] = Counter()
        for rank, batch in self._latest.items():
            in_messages.update({peer: time for peer, time in batch["waited"] if peer != rank})
            unfinished = unpack_records(TraceEvent, batch["unfinished"])
            for event, (peer, context, ordinal) in zip(unfinished, batch["awaited"], strict=True):
                row, time = batch["rows"][event.row], batch["moment"] - event.start
                row[2:] = row[2] + 1, row[3], row[4] + time, max(row[5], time)
                if peer not in (ABSENT, rank):
                    in_messages[peer] += time
                elif context is not None:
                    start = event.start + batch["offset"]
                    interval = Interval(rank, row[0], ordinal, start, start + time, True)
                    self._wait_analysis.add_unfinished(context, interval)
        self._wait_analysis.analyze(self._clocks.tolerance, is_final=True)
        lines = summarize(self._latest, self._wait_analysis.charged, in_messages)
        if unmatched := sum(batch["unmatched"] for batch in self._latest.values()):
            lines.append(f"{unmatched:,} calls came too fast to tell who was waited for.")
        return lines

    def _missing_ranks(self) -> list[str]:
        """Lines that name the ranks without a final batch, and where they were last seen."""
        if not self._latest:
            return ["ucomm: there is no profile, since no rank has reported joining the job"]
        places: dict[str, list[int]] = {}
        for rank in range(self.size):
            if (batch := self._latest.get(rank)) is None:
                places.setdefault("never reported", []).append(rank)
            elif not batch["last"]:
                rows = {event.row for event in unpack_records(TraceEvent, batch["unfinished"])}
                calls = " and ".join(sorted(batch["rows"][row][0] for row in rows))
                place = f"in {calls}" if calls else "outside ucomm"
                places.setdefault(f"ended with no last report; last seen {place}", []).append(rank)
        return [f"ucomm: {name_ranks(ranks)} {place}" for place, ranks in places.items()]

    def _trace_summary(self, timeline: Timeline) -> list[str]:
        if timeline.problem:
            return [f"ucomm: the trace in {self._path!r} is cut short: {timeline.problem}"]
        lines = [f"ucomm: wrote {timeline.events:,} events to {self._path!r}, for ui.perfetto.dev"]
        if dropped := sum(batch["dropped"] for batch in self._latest.values()):
            lines.append(
                f"ucomm: {dropped:,} later events are left out; {env_vars.TRACE_LIMIT} sets how "
                "many a rank may have"
            )
        return lines
