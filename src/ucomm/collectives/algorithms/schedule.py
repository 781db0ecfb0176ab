"""Schedules: what one rank does in a collective, as data.

A schedule is a list of rounds. The executor takes a round's steps in order: copies and
reductions finish on the spot, transfers are only started. The next round begins when all of this
round's transfers have finished. Between two ranks, the k-th send meets the k-th receive.

No schedule knows a message size, so each is built once per communicator and root.

Reductions work on *spans*. The data is cut into ``slices`` consecutive pieces (evenly, or by the
counts of ``reduce_scatter``), and a span is a run of slices in one buffer. ``INPUT`` is never
written, but may be the same memory as ``OUTPUT``, slice for slice. The executor repeats the
schedule over windows of the data, which bounds the temporary buffers.

Data movement works on *parts*: whole payloads that carry their own type and size. A rank numbers
its outgoing parts first, then its incoming ones, then those that only pass through it. Parts sent
in one step share one message, unless they are large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

INPUT = 0
OUTPUT = 1


class Span(NamedTuple):
    """Slices ``start`` up to ``stop`` of a buffer, numbered as in the whole data."""

    buffer: int
    start: int
    stop: int


class Send(NamedTuple):
    peer: int
    span: Span


class Receive(NamedTuple):
    peer: int
    span: Span


class Copy(NamedTuple):
    """Does nothing where both spans are the same memory."""

    target: Span
    source: Span


class Reduce(NamedTuple):
    """Folds ``sources`` from left to right; ``target`` may be one of them.

    ``final`` marks the step that completes a result, which is where ``mean`` divides.
    """

    target: Span
    sources: tuple[Span, ...]
    final: bool


class SendParts(NamedTuple):
    peer: int
    parts: tuple[int, ...]


class ReceiveParts(NamedTuple):
    peer: int
    parts: tuple[int, ...]


Step = Send | Receive | Copy | Reduce | SendParts | ReceiveParts


@dataclass
class Schedule:
    """One rank's steps."""

    slices: int = 1
    """How many slices the data is cut into; the same on every rank."""
    parts: int = 0
    """How many parts this rank has, counting those that pass through."""
    temporaries: list[tuple[int, int]] = field(default_factory=list)
    """The slices that each temporary buffer covers. The first is buffer ``OUTPUT + 1``."""
    rounds: list[list[Step]] = field(default_factory=list)

    def temporary(self, start: int, stop: int) -> Span:
        """Add a buffer that covers the given slices."""
        self.temporaries.append((start, stop))
        return Span(OUTPUT + len(self.temporaries), start, stop)

    def transit_part(self) -> int:
        """Add a part that is received only to be sent on."""
        self.parts += 1
        return self.parts - 1

    def round(self, *steps: Step) -> None:
        """Add a round, unless it is empty."""
        if steps:
            self.rounds.append(list(steps))


def neighbor_schedule(rank: int, destinations: Sequence[int], sources: Sequence[int]) -> Schedule:
    """Exchange with all neighbours at once: one round, and one message per edge.

    A negative peer is nobody.
    """
    schedule = Schedule(parts=len(destinations) + len(sources))
    receives = enumerate(sources, len(destinations))
    schedule.round(
        *(ReceiveParts(peer, (part,)) for part, peer in receives if 0 <= peer != rank),
        *(SendParts(peer, (part,)) for part, peer in enumerate(destinations) if 0 <= peer != rank),
    )
    return schedule
