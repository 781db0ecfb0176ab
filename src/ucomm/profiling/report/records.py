"""The format of a batch, which is what a rank sends to the collector four times a second.

A batch is a JSON object, with arrays of 64-bit integers in base64. Times are nanoseconds on the
rank's monotonic clock, and -1 stands for no value.

``rank``, ``host``, ``clock``
    Who sends it; ``clock`` is a `clocks.ClockSample`.
``joined``, ``moment``, ``last``
    When the rank joined, when it made the batch, and whether no other will follow.
``rows``
    The totals so far: name, algorithm, calls, bytes, time, longest time.
``waited``
    The totals so far of the time in messages: pairs of a peer and a time.
``events``, ``unfinished``
    `TraceEvent` after `TraceEvent`: those new since the last batch, and the calls under way.
``awaited``
    For each call under way: a peer, or a context and an ordinal.
``threads``, ``texts``
    What events refer to by number.
``teams``
    Context, members (null for the whole job), first ordinal, arrivals from that one on, and
    `WaitRecord` after `WaitRecord`. An ordinal counts a communicator's collectives from 0.
``dropped``, ``unmatched``
    How many events, and how many arrivals, did not fit.
"""

import base64
import json
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

PERIOD_SECONDS = 0.25
MAX_BATCHES_IN_STORE = 8  # for each rank
ABSENT = -1

Batch = dict[str, Any]
_Record = TypeVar("_Record", "TraceEvent", "WaitRecord")


class TraceEvent(NamedTuple):
    """One call or request in the trace. ``row`` indexes the batch's ``rows``."""

    row: int
    thread: int
    """ABSENT if it spans a request, from its start until a call found it finished."""
    start: int
    end: int
    nbytes: int
    peer: int
    context: int
    ordinal: int
    tag: int
    """A string tag is an index into the batch's ``texts``, counted from -2 downwards."""
    error: int


class WaitRecord(NamedTuple):
    """The time that a rank has spent in a collective, or in a call that waits for one."""

    ordinal: int
    start: int
    end: int
    row: int
    failed: int


def key(job_number: int, rank: int, name: int | str) -> str:
    """The store's key for a rank's batch number ``name``, or for a counter of that name."""
    return f"ucomm/{job_number}/profile/{rank}/{name}"


def encode(batch: Batch) -> bytes:
    """Encode a batch as JSON, with its arrays in base64."""
    return json.dumps(batch, default=lambda numbers: base64.b64encode(numbers).decode()).encode()


def unpack_integers(text: str) -> "array[int]":
    """Decode one of a batch's arrays."""
    return array("q", base64.b64decode(text))


def unpack_records(kind: type[_Record], text: str) -> Iterator[_Record]:
    """Decode one of a batch's arrays as consecutive records of this kind."""
    make: Callable[[Any], _Record] = kind._make
    return map(make, zip(*[iter(unpack_integers(text))] * len(kind._fields), strict=True))
