"""Runs the schedules of all ranks on symbols, and checks that they add up to a collective.

One run assumes the worst on every count. Sends are synchronous, yet a sender learns nothing from
them. Writing OUTPUT destroys INPUT, as it does in place, yet OUTPUT starts out undefined.
"""

from collections import defaultdict, deque
from fractions import Fraction
from typing import NamedTuple

from ucomm.collectives.algorithms.schedule import (
    INPUT,
    OUTPUT,
    Copy,
    Receive,
    ReceiveBlocks,
    Reduce,
    Send,
    SendBlocks,
)


class ScheduleError(AssertionError):
    """The schedules do not make up the collective."""


class Findings(NamedTuple):
    rounds: int
    """The longest chain of transfers that wait for each other."""
    traffic: Fraction
    """The most that a rank sends or receives, in multiples of the data or in blocks."""
    temporaries: Fraction
    """The most temporary memory on a rank, in multiples of the data."""
    ordered: bool
    """Whether each result is one reduction over the inputs in rank order."""
    links: set
    """The (sender, receiver) pairs that were used."""


def check(collective, schedules, root=0, *, spans=None):
    """Run one schedule per rank; return `Findings`, or raise `ScheduleError`.

    `spans` says that data moves as spans, not parts; by default it does in reductions and barriers.
    """
    size = len(schedules)
    if spans is None:
        spans = collective not in ("bcast", "allgather", "gather", "scatter", "alltoall")
    if len({schedule.slices for schedule in schedules}) > 1:
        raise ScheduleError("ranks disagree on the number of slices")
    job = Job(collective, size, root)
    ranks = [(ReduceRank if spans else MoveRank)(job, *entry) for entry in enumerate(schedules)]
    job.run(ranks)
    for rank in ranks:
        rank.check_result()
    if collective == "barrier" and any(rank.heard_from != 2**size - 1 for rank in ranks):
        raise ScheduleError("a rank can leave the barrier before all have entered")
    if collective == "allreduce" and any(
        r.buffers[OUTPUT] != ranks[0].buffers[OUTPUT] for r in ranks
    ):
        raise ScheduleError("ranks fold in different ways, so their bits may differ")
    slices = schedules[0].slices
    temporaries = max(sum(stop - start for start, stop in s.temporaries) for s in schedules)
    return Findings(
        rounds=max(rank.clock for rank in ranks),
        traffic=Fraction(max(max(rank.sent, rank.received) for rank in ranks), slices),
        temporaries=Fraction(temporaries, slices),
        ordered=all(rank.ordered for rank in ranks),
        links=set(job.channels),
    )


class Value:
    """What a slice holds. Equal expressions are one object, so comparing them is cheap."""

    __slots__ = ("final", "operands", "ranks")

    def __init__(self, ranks, operands=(), final=False):
        self.ranks = ranks  # a bit for each input that went in
        self.operands = operands
        self.final = final


class Job:
    """The network between the ranks, and the expressions that they share."""

    def __init__(self, collective, size, root):
        self.collective, self.size, self.root = collective, size, root
        self.inputs = tuple(Value(1 << rank) for rank in range(size))
        self.expressions = {}
        self.channels = defaultdict(list)  # unmatched sends, or else unmatched receives
        self.ready = deque()

    def run(self, ranks):
        self.ready.extend(ranks)
        while self.ready:
            self.ready.popleft().advance()
        stuck = [rank.rank for rank in ranks if rank.unmatched]
        if stuck:
            raise ScheduleError(f"deadlock or unmatched transfer on ranks {stuck[:8]}")

    def post(self, link, rank, step, values):
        """Start a send of `values`, or a receive if they are None."""
        waiting = self.channels[link]
        entry = (rank, step, values)
        if not waiting or waiting[0][0] is rank:
            waiting.append(entry)
        elif values is None:
            self.transfer(*waiting.pop(0), rank, step)
        else:
            self.transfer(*entry, *waiting.pop(0)[:2])

    def transfer(self, sender, send, values, receiver, receive):
        receiver.deliver(send, receive, values)
        receiver.news |= sender.heard_from
        sender.sent += len(values)
        receiver.received += len(values)
        end = max(sender.clock, receiver.clock) + 1
        for rank in (sender, receiver):
            if end > rank.round_end:
                rank.round_end = end
            rank.unmatched -= 1
            if not rank.unmatched:
                self.ready.append(rank)


class Rank:
    """Steps through one schedule. Subclasses model its memory."""

    def __init__(self, job, rank, schedule):
        self.job, self.rank, self.schedule = job, rank, schedule
        self.rounds = iter(schedule.rounds)
        self.unmatched = self.clock = self.round_end = self.sent = self.received = 0
        self.heard_from = self.news = 1 << rank
        self.ordered = True

    def fail(self, problem, step=""):
        raise ScheduleError(f"rank {self.rank} {problem} {step}")

    def advance(self):
        """Take rounds until one has to wait."""
        for steps in self.rounds:
            self.clock, self.heard_from = self.round_end, self.news
            self.begin_round()
            self.unmatched = 1  # keeps the round open until all of its steps are taken
            for step in steps:
                action = self.actions.get(type(step))
                if action is None:
                    self.fail("mixes slices and blocks in", step)
                action(self, step)
            self.unmatched -= 1
            if self.unmatched:
                return
        self.clock, self.heard_from = self.round_end, self.news

    def post(self, step, values=None):
        peer = step.peer
        if peer == self.rank or not 0 <= peer < self.job.size:
            self.fail("names a bad peer in", step)
        self.unmatched += 1
        self.job.post(
            (peer, self.rank) if values is None else (self.rank, peer), self, step, values
        )


class ReduceRank(Rank):
    def __init__(self, job, rank, schedule):
        super().__init__(job, rank, schedule)
        whole = (0, schedule.slices)
        if any(not 0 <= start <= stop <= schedule.slices for start, stop in schedule.temporaries):
            self.fail("has a temporary beyond the data")
        has_input = job.collective != "barrier" and (job.collective != "bcast" or rank == job.root)
        extents = [whole if has_input else (0, 0), self.output_extent(), *schedule.temporaries]
        self.extents = dict(enumerate(extents))
        self.buffers = [[None] * (stop - start) for start, stop in extents]
        self.buffers[INPUT] = [job.inputs[rank]] * len(self.buffers[INPUT])

    def output_extent(self):
        collective, is_root = self.job.collective, self.rank == self.job.root
        if collective == "reduce_scatter":
            if self.schedule.slices != self.job.size:
                self.fail("does not cut a slice per rank")
            return (self.rank, self.rank + 1)
        without = {
            "barrier": True,
            "bcast": is_root,
            "reduce": not is_root,
            "exscan": not self.rank,
        }
        return (0, 0 if without.get(collective) else self.schedule.slices)

    def begin_round(self):
        # A bit per slice for each memory; INPUT and OUTPUT share an entry.
        self.in_use, self.being_received = {}, {}

    def access(self, spans, step, busy):
        """Check that spans over the same slices exist and are not busy; return what they hold."""
        _, start, stop = spans[0]
        bits = (1 << stop) - (1 << start)
        contents = []
        for buffer, first, last in spans:
            low, high = self.extents.get(buffer, (0, -1))
            if first != start or last != stop:
                self.fail("mixes different slices in", step)
            if not low <= start <= stop <= high:
                self.fail("goes outside a buffer in", step)
            if busy and busy.get(buffer or OUTPUT, 0) & bits:
                self.fail("touches memory that a transfer is using in", step)
            contents.append(self.buffers[buffer][start - low : stop - low])
        return contents

    def occupy(self, span, *tables):
        buffer, start, stop = span
        for busy in tables:
            busy[buffer or OUTPUT] = busy.get(buffer or OUTPUT, 0) | (1 << stop) - (1 << start)

    def check_defined(self, values, step):
        if None in values:
            self.fail("reads undefined or overwritten data in", step)
        return values

    def check_writable(self, span, step):
        if span.buffer == INPUT:
            self.fail("writes INPUT in", step)
        self.access((span,), step, self.in_use)

    def store(self, span, values):
        buffer, start, stop = span
        low = self.extents[buffer][0]
        self.buffers[buffer][start - low : stop - low] = values
        if buffer == OUTPUT and self.buffers[INPUT]:
            self.buffers[INPUT][start:stop] = [None] * (stop - start)

    def read_operands(self, step, sources):
        self.check_writable(step.target, step)
        if not sources or sources[0][1:] != step.target[1:]:
            self.fail("mixes different slices in", step)
        return self.access(sources, step, self.being_received)

    def send(self, step):
        [values] = self.access((step.data,), step, self.being_received)
        self.occupy(step.data, self.in_use)
        self.post(step, self.check_defined(values, step))

    def receive(self, step):
        self.check_writable(step.data, step)
        self.occupy(step.data, self.in_use, self.being_received)
        self.post(step)

    def deliver(self, send, receive, values):
        if send.data[1:] != receive.data[1:]:
            self.fail(f"gets a different extent from {send} than it expects in", receive)
        self.store(receive.data, values)

    def copy(self, step):
        [values] = self.read_operands(step, [step.source])
        self.store(step.target, self.check_defined(values, step))

    def reduce(self, step):
        known = self.job.expressions
        columns = zip(*self.read_operands(step, step.sources), strict=True)
        self.store(step.target, [known.get((c, step.final)) or self.fold(c, step) for c in columns])

    def fold(self, operands, step):
        ranks = 0
        for operand in self.check_defined(operands, step):
            if operand.final:
                self.fail("reduces a final result again in", step)
            if ranks & operand.ranks:
                self.fail("counts an input twice in", step)
            ranks |= operand.ranks
        value = self.job.expressions[operands, step.final] = Value(ranks, operands, step.final)
        return value

    def check_result(self):
        job = self.job
        count = {"scan": self.rank + 1, "exscan": self.rank}.get(job.collective, job.size)
        for value in set(self.buffers[OUTPUT]):
            if job.collective == "bcast":
                if value is not job.inputs[job.root]:
                    self.fail("ends with the wrong data")
            elif value is None or value.ranks != 2**count - 1:
                self.fail("ends with the wrong data")
            elif not value.final:
                self.fail("ends with a result that no final step made")
            elif value.operands != job.inputs[:count]:
                self.ordered = False

    actions = {Send: send, Receive: receive, Copy: copy, Reduce: reduce}  # noqa: RUF012


class MoveRank(Rank):
    """A block holds the rank that it came from, and its number there."""

    def __init__(self, job, rank, schedule):
        super().__init__(job, rank, schedule)
        outgoing, self.incoming = self.layout()
        self.transit_start = outgoing + len(self.incoming)
        if schedule.blocks < self.transit_start:
            self.fail("has too few blocks")
        self.blocks = [(rank, part) if part < outgoing else None for part in range(schedule.blocks)]
        self.arrived = []
        self.sent_on = set()

    def layout(self):
        """Count the outgoing blocks, and list what each incoming one must get, if anything."""
        rank, size, root = self.rank, self.job.size, self.job.root

        def from_all(part):
            return [None if source == rank else (source, part) for source in range(size)]

        match self.job.collective, rank == root:
            case ("bcast", True) | ("gather", False):
                return 1, []
            case "bcast", False:
                return 0, [(root, 0)]
            case ("allgather", _) | ("gather", True):
                return 1, from_all(0)
            case "scatter", True:
                return size, [None]
            case "scatter", False:
                return 0, [(root, rank)]
        return size, from_all(rank)

    def begin_round(self):
        for step, values in self.arrived:
            for part, value in zip(step.blocks, values, strict=True):
                if self.blocks[part] is not None:
                    self.fail("receives into a block that is already filled in", step)
                self.blocks[part] = value
        self.arrived.clear()

    def check_numbers(self, step):
        if not step.blocks or min(step.blocks) < 0 or max(step.blocks) >= len(self.blocks):
            self.fail("names no block, or one that it lacks, in", step)

    def send(self, step):
        self.check_numbers(step)
        values = [self.blocks[part] for part in step.blocks]
        if None in values:
            self.fail("sends a block that has not arrived in", step)
        self.sent_on.update(step.blocks)
        self.post(step, values)

    def receive(self, step):
        self.check_numbers(step)
        self.post(step)

    def deliver(self, send, receive, values):
        if len(values) != len(receive.blocks):
            self.fail(f"gets a different extent from {send} than it expects in", receive)
        self.arrived.append((receive, values))

    def check_result(self):
        self.begin_round()
        if (
            self.blocks[self.transit_start - len(self.incoming) : self.transit_start]
            != self.incoming
        ):
            self.fail("ends with the wrong data")
        if not self.sent_on.issuperset(range(self.transit_start, len(self.blocks))):
            self.fail("has a transit block that it never sends on")

    actions = {SendBlocks: send, ReceiveBlocks: receive}  # noqa: RUF012
