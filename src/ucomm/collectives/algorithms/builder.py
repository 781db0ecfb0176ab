"""The pen that algorithms write a schedule with."""

from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from itertools import pairwise

from ucomm.collectives.algorithms.schedule import (
    INPUT,
    OUTPUT,
    Receive,
    ReceiveParts,
    Reduce,
    Schedule,
    Send,
    SendParts,
    Span,
    Step,
)
from ucomm.collectives.algorithms.subgroups import Levels, Team, by_host

Parts = tuple[int, ...]
Load = Span | Parts
"""What one transfer carries."""


class Store(Enum):
    """The roles of buffers. Each takes one temporary at most, however often it is used."""

    RESULT = auto()
    """``OUTPUT`` where this rank has it, otherwise a temporary."""
    INBOX = auto()
    """What has just arrived."""
    FORWARD = auto()
    """In a scan, the running total that is passed on."""
    PREFIX = auto()
    """In a scan, the total of the earlier members of a team."""
    OFFSET = auto()
    """In a scan, the total of the earlier groups."""


def narrow(span: Span, slices: range) -> Span:
    """Return other slices of the same buffer."""
    return Span(span.buffer, slices.start, slices.stop)


def extent(span: Span) -> range:
    """Return the slices of a span."""
    return range(span.start, span.stop)


class Plan:
    """One rank's schedule in the making.

    It reads like nonblocking MPI: ``send`` and ``receive`` start transfers, ``wait`` ends them.
    """

    def __init__(self, collective: str, rank: int, hosts: Sequence[int], root: int) -> None:
        self.collective = collective
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        self.root = root
        self.everyone = Team.of(range(self.size), rank, root)
        self.schedule = Schedule()
        self._steps: list[Step] = []
        self._transferring = False
        self._output = range(0)
        self._buffers: dict[Store, int] = {}
        self._transit: dict[Hashable, int] = {}

    def levels(self) -> Levels:
        """Group the ranks by host."""
        return by_host(self.rank, self.hosts, self.root)

    def send(self, peer: int, load: Load) -> None:
        """Start a send."""
        self._steps.append(Send(peer, load) if isinstance(load, Span) else SendParts(peer, load))
        self._transferring = True

    def receive(self, peer: int, load: Load) -> None:
        """Start a receive."""
        step = Receive(peer, load) if isinstance(load, Span) else ReceiveParts(peer, load)
        self._steps.append(step)
        self._transferring = True

    def wait(self) -> None:
        """End the round, if it has started a transfer."""
        if self._transferring:
            self.schedule.round(*self._steps)
            self._steps.clear()
            self._transferring = False

    def finish(self) -> Schedule:
        """End the last round."""
        self.schedule.round(*self._steps)
        return self.schedule

    def transit(self, label: Hashable) -> int:
        """Return the number of a part that passes through this rank."""
        if label not in self._transit:
            self._transit[label] = self.schedule.transit_part()
        return self._transit[label]

    def own_or_transit(self, ranks: Iterable[int]) -> Parts:
        """Return a part for each rank, where part 0 is this rank's and the others pass through."""
        return tuple(0 if rank == self.rank else self.transit(rank) for rank in ranks)

    def cut(self, slices: int, output: range | None = None) -> Span:
        """Cut the data, and return the whole input.

        ``output`` holds the slices that this rank's ``OUTPUT`` covers, by default all.
        """
        self.schedule.slices = slices
        self._output = range(slices) if output is None else output
        return Span(INPUT, 0, slices)

    def place(self, store: Store, slices: range) -> Span:
        """Return room for ``slices``. A temporary grows to cover all that is asked of it."""
        start, stop = slices.start, slices.stop
        if store is Store.RESULT and self._output.start <= start and stop <= self._output.stop:
            return Span(OUTPUT, start, stop)
        buffer = self._buffers.get(store)
        if buffer is None:
            buffer = self._buffers[store] = self.schedule.temporary(start, stop).buffer
        low, high = self.schedule.temporaries[buffer - OUTPUT - 1]
        self.schedule.temporaries[buffer - OUTPUT - 1] = (min(low, start), max(high, stop))
        return Span(buffer, start, stop)

    def reduce(self, target: Span, sources: tuple[Span, ...], *, final: bool) -> None:
        """Add a reduction."""
        self._steps.append(Reduce(target, sources, final))

    def fold(self, *sources: Span, into: Store = Store.RESULT) -> Span:
        """Reduce spans to a partial result, and return where it lies."""
        target = self.place(into, extent(sources[0]))
        self.reduce(target, sources, final=False)
        return target

    def complete(self, *values: Span) -> None:
        """Turn partial results into final ones, which then lie in ``Store.RESULT``.

        A fold that has only just made a value becomes the final step, which saves a pass over it.
        """
        for sources in [self._take_back_fold(value) for value in reversed(values)]:
            start, stop = sources[0].start, sources[0].stop
            edges = {
                edge for edge in (self._output.start, self._output.stop) if start < edge < stop
            }
            for low, high in pairwise([start, *sorted(edges), stop]):
                slices = range(low, high)
                operands = tuple(narrow(source, slices) for source in sources)
                self.reduce(self.place(Store.RESULT, slices), operands, final=True)

    def _take_back_fold(self, value: Span) -> tuple[Span, ...]:
        last = self._steps[-1] if self._steps else None
        if isinstance(last, Reduce) and last.target == value:
            self._steps.pop()
            return last.sources
        return (value,)
