"""Schedules: the sends, receives and reductions of one rank in a collective, as data.

A schedule is a list of rounds. The executor takes a round's steps in order: reductions finish on
the spot, and transfers are only started. The next round begins when all of this round's transfers
have finished. Between two ranks, the k-th send matches the k-th receive. A schedule holds no
message sizes, so it is built once per communicator and root.

Reductions work on *slices*. The data is divided into ``slices`` consecutive pieces (evenly, or by
the counts of ``reduce_scatter``), and a step names a range of them in one buffer. ``INPUT`` is
never written, but may be the same memory as ``OUTPUT``, slice for slice. For large data the
executor repeats the schedule chunk by chunk, which bounds the temporary buffers.

Collectives that only move data work on *blocks*: whole payloads, each with its own type and size. A
rank numbers its outgoing blocks first, then its incoming ones, then those that it only forwards.
Blocks that are sent in one step share a message, unless they are large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

INPUT = 0
OUTPUT = 1


class SliceRange(NamedTuple):
    """Slices ``start`` up to ``stop`` of ``INPUT``, ``OUTPUT`` or a temporary buffer.

    Slices are numbered as in the whole data, even if the buffer holds only some of them.
    """

    buffer: int
    start: int
    stop: int


class Send(NamedTuple):
    """Starts sending slices to a rank."""

    peer: int
    data: SliceRange


class Receive(NamedTuple):
    """Starts receiving slices from a rank."""

    peer: int
    data: SliceRange


class Copy(NamedTuple):
    """A copy of slices, which no builder writes and the executor does not run."""

    target: SliceRange
    source: SliceRange


class Reduce(NamedTuple):
    """Reduces ``sources`` from left to right into ``target``, which may be one of them.

    ``final`` marks the step that completes a result, which is where ``mean`` divides.
    """

    target: SliceRange
    sources: tuple[SliceRange, ...]
    final: bool


class SendBlocks(NamedTuple):
    """Starts sending the blocks with these numbers to a rank."""

    peer: int
    blocks: tuple[int, ...]


class ReceiveBlocks(NamedTuple):
    """Starts receiving the blocks with these numbers from a rank."""

    peer: int
    blocks: tuple[int, ...]


Step = Send | Receive | Copy | Reduce | SendBlocks | ReceiveBlocks


@dataclass
class Schedule:
    """One rank's steps, in rounds, and the buffers that they need."""

    slices: int = 1
    """How many slices the data is cut into; the same on every rank."""
    blocks: int = 0
    """How many blocks this rank has, counting those that it only forwards."""
    temporaries: list[tuple[int, int]] = field(default_factory=list)
    """The slices that each temporary buffer covers. The first is buffer ``OUTPUT + 1``."""
    inputs_held: int = 1
    """How many whole inputs some rank holds at once; the same on every rank.

    The more there are, the shorter the chunks of the data, which bounds that rank's memory.
    """
    rounds: list[list[Step]] = field(default_factory=list)

    def temporary(self, start: int, stop: int) -> SliceRange:
        """Add a temporary buffer for these slices, and return all of it."""
        self.temporaries.append((start, stop))
        return SliceRange(OUTPUT + len(self.temporaries), start, stop)

    def round(self, *steps: Step) -> None:
        """Add a round, unless it is empty."""
        if steps:
            self.rounds.append(list(steps))


def neighbor_schedule(rank: int, destinations: Sequence[int], sources: Sequence[int]) -> Schedule:
    """Return the schedule of a neighbour collective: one round, with one message per edge.

    A negative peer is MPI_PROC_NULL. The executor itself copies what a rank sends to itself.
    """
    schedule = Schedule(blocks=len(destinations) + len(sources))
    receives = enumerate(sources, len(destinations))
    schedule.round(
        *(ReceiveBlocks(peer, (block,)) for block, peer in receives if 0 <= peer != rank),
        *(
            SendBlocks(peer, (block,))
            for block, peer in enumerate(destinations)
            if 0 <= peer != rank
        ),
    )
    return schedule
