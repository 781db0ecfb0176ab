"""The builder with which an algorithm writes its schedule."""

from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from itertools import pairwise

from ucomm.collectives.algorithms.schedule import (
    INPUT,
    OUTPUT,
    Receive,
    ReceiveBlocks,
    Reduce,
    Schedule,
    Send,
    SendBlocks,
    SliceRange,
    Step,
)
from ucomm.collectives.algorithms.subgroups import Hierarchy, Subgroup, by_host

Blocks = tuple[int, ...]
Payload = SliceRange | Blocks
"""What one send or receive carries: slices, or the numbers of blocks."""


class BufferRole(Enum):
    """The purposes of a reduction's buffers. Each role gets at most one temporary buffer."""

    RESULT = auto()
    """``OUTPUT`` where this rank has it, otherwise a temporary."""
    RECEIVED = auto()
    """The partial result that has just been received."""
    HOST_TOTAL = auto()
    """In a two-level reduce-scatter, the total of this host's ranks."""
    FORWARD = auto()
    """In a scan, the running total that is passed on."""
    PREFIX = auto()
    """In a scan, the total of the earlier members of a subgroup."""
    OFFSET = auto()
    """In a two-level scan, the total of the earlier hosts."""


def with_slices(data: SliceRange, slices: range) -> SliceRange:
    """Return other slices of the same buffer."""
    return SliceRange(data.buffer, slices.start, slices.stop)


def extent(data: SliceRange) -> range:
    """Return the slice numbers that a range covers."""
    return range(data.start, data.stop)


class ScheduleBuilder:
    """Builds one rank's schedule.

    It reads like nonblocking MPI: ``send`` and ``receive`` start transfers, and ``wait`` waits for
    them all. ``everyone`` is the subgroup of all ranks.
    """

    def __init__(self, collective: str, rank: int, hosts: Sequence[int], root: int) -> None:
        self.collective = collective
        self.rank = rank
        self.size = len(hosts)
        self.hosts = hosts
        self.root = root
        self.everyone = Subgroup.of(range(self.size), rank, root)
        self.schedule = Schedule()
        self._steps: list[Step] = []
        self._transferring = False
        self._output = range(0)
        self._buffers: dict[BufferRole, int] = {}
        self._forwarded: dict[Hashable, int] = {}

    def hierarchy(self) -> Hierarchy:
        """Return the ranks' grouping by host, for a two-level algorithm."""
        return by_host(self.rank, self.hosts, self.root)

    def send(self, peer: int, payload: Payload) -> None:
        """Start a send."""
        self._steps.append(
            Send(peer, payload) if isinstance(payload, SliceRange) else SendBlocks(peer, payload)
        )
        self._transferring = True

    def receive(self, peer: int, payload: Payload) -> None:
        """Start a receive."""
        step = (
            Receive(peer, payload)
            if isinstance(payload, SliceRange)
            else ReceiveBlocks(peer, payload)
        )
        self._steps.append(step)
        self._transferring = True

    def wait(self) -> None:
        """Wait for the transfers that have been started, if any, by ending the round."""
        if self._transferring:
            self.schedule.round(*self._steps)
            self._steps.clear()
            self._transferring = False

    def finish(self) -> Schedule:
        """End the last round, and return the schedule."""
        self.schedule.round(*self._steps)
        return self.schedule

    def forwarded_block(self, key: Hashable) -> int:
        """Return the number of a block that this rank only forwards. A new key adds a block."""
        if key not in self._forwarded:
            self._forwarded[key] = self.schedule.blocks
            self.schedule.blocks += 1
        return self._forwarded[key]

    def own_or_forwarded(self, ranks: Iterable[int]) -> Blocks:
        """Return a block number for each rank: 0 for this one, and forwarded ones for others."""
        return tuple(0 if rank == self.rank else self.forwarded_block(rank) for rank in ranks)

    def divide(self, slices: int, output: range | None = None) -> SliceRange:
        """Divide the data into this many slices, and return all of ``INPUT``.

        ``output`` says which slices this rank's ``OUTPUT`` holds; by default, all.
        """
        self.schedule.slices = slices
        self._output = range(slices) if output is None else output
        return SliceRange(INPUT, 0, slices)

    def buffer_for(self, role: BufferRole, slices: range) -> SliceRange:
        """Return the buffer for these slices in a role. A temporary grows to cover all its uses."""
        start, stop = slices.start, slices.stop
        if role is BufferRole.RESULT and self._output.start <= start and stop <= self._output.stop:
            return SliceRange(OUTPUT, start, stop)
        buffer = self._buffers.get(role)
        if buffer is None:
            buffer = self._buffers[role] = self.schedule.temporary(start, stop).buffer
        low, high = self.schedule.temporaries[buffer - OUTPUT - 1]
        self.schedule.temporaries[buffer - OUTPUT - 1] = (min(low, start), max(high, stop))
        return SliceRange(buffer, start, stop)

    def reduce(self, target: SliceRange, sources: tuple[SliceRange, ...], *, final: bool) -> None:
        """Add a reduction with an explicit target."""
        self._steps.append(Reduce(target, sources, final))

    def reduce_partial(
        self, *sources: SliceRange, into: BufferRole = BufferRole.RESULT
    ) -> SliceRange:
        """Add a reduction that gives a partial result, and return where that lies."""
        target = self.buffer_for(into, extent(sources[0]))
        self.reduce(target, sources, final=False)
        return target

    def complete(self, *values: SliceRange) -> None:
        """Turn partial results into final ones, which then lie in ``BufferRole.RESULT``.

        If the last step has just computed a value, it becomes the final step. That saves a pass
        over the data.
        """
        for sources in [self._take_back_reduction(value) for value in reversed(values)]:
            start, stop = sources[0].start, sources[0].stop
            edges = {
                edge for edge in (self._output.start, self._output.stop) if start < edge < stop
            }
            for low, high in pairwise([start, *sorted(edges), stop]):
                slices = range(low, high)
                operands = tuple(with_slices(source, slices) for source in sources)
                self.reduce(self.buffer_for(BufferRole.RESULT, slices), operands, final=True)

    def _take_back_reduction(self, value: SliceRange) -> tuple[SliceRange, ...]:
        """Remove the last step if it computes ``value``, and return the operands to reduce."""
        last = self._steps[-1] if self._steps else None
        if isinstance(last, Reduce) and last.target == value:
            self._steps.pop()
            return last.sources
        return (value,)
