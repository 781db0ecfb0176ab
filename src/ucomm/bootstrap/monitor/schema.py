"""Validates the JSON of wait reports and agreements as it reaches the monitor.

The monitor keeps these documents, and reads them again while it serves other ranks. A malformed one
must therefore be rejected on arrival, or it would make their requests fail. ``wait_graph.py``
describes a report.
"""

import json
from typing import Any

from ucomm.bootstrap.monitor.rank_sets import RankSet

_MAX_BYTES = 2 << 20
_EXTRA_BYTES_PER_RANK = 256
_MAX_VALUE_DEPTH = 8


class Validator:
    """Parses and checks documents for a job of ``size`` ranks.

    Its methods raise ValueError, TypeError or LookupError for a malformed one.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def read_report(self, encoded: bytes) -> Any:
        """Return a checked wait report, or None if it stands for "unchanged"."""
        report = self._parse(encoded)
        if report is None:
            return None
        _typed(report["uncertainty"], str)
        self._read_ranks(report, "same_process")
        if _typed(report["finalizing"], bool):
            _typed(report["receives"], bool)
        for wait in _typed(report["waits"], list):
            _count(wait["serial"])
            _typed(wait["text"], str)
            for edge in () if wait["edges"] is None else _typed(wait["edges"], list):
                self._edge(edge)
        for queue in _typed(report["queues"], dict).values():
            self._queue(_typed(queue, dict))
        for peer, counts in _typed(report["traffic"], dict).items():
            self._run(int(peer))
            if counts is not None and len([_count(each) for each in _typed(counts, list)]) != 3:
                raise ValueError("traffic that is not three counts")
        return report

    def read_agreement(self, encoded: bytes) -> Any:
        """Return the checked arguments of `Agreements.contribute`."""
        agreement = self._parse(encoded)
        _typed(agreement["name"], str)
        _typed(agreement["last_try"], bool)
        self._read_ranks(agreement, "members")
        _require_shallow(agreement["value"])
        return agreement

    def _parse(self, encoded: bytes) -> Any:
        if len(encoded) > _MAX_BYTES + _EXTRA_BYTES_PER_RANK * self._size:
            raise ValueError(f"a document of {len(encoded)} bytes")
        return json.loads(encoded)

    def _run(self, item: object) -> range:
        """Return the ranks that an item of a set stands for."""
        bounds = item if isinstance(item, list) else (item, _count(item) + 1, 1)
        start, stop, step = map(_count, bounds)
        if stop > self._size:
            raise ValueError("a rank out of range")
        return range(start, stop, step)

    def _read_ranks(self, fields: dict[str, Any], name: str) -> None:
        """Replace a field by its `RankSet`."""
        runs = tuple(map(self._run, _typed(fields[name], list)))
        if sum(map(len, runs)) > self._size:
            raise ValueError("more ranks than the job has")
        fields[name] = RankSet(runs)

    def _edge(self, edge: object) -> None:
        fields = _typed(edge, dict)
        self._read_ranks(fields, "team")
        if "any" in fields:
            self._read_ranks(fields, "any")
        elif "agreement" not in fields and "queue" not in fields:
            raise ValueError("an edge of no known kind")
        for name in fields.keys() & {"agreement", "queue"}:
            _typed(fields[name], str)

    def _queue(self, queue: dict[str, Any]) -> None:
        _count(queue["sequence"])
        _count(queue["queued"])
        for name in queue.keys() & {"needs", "awaits", "team"}:
            self._read_ranks(queue, name)


def _typed(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} in place of a {kind.__name__}")
    return value


def _count(value: object) -> int:
    number: int = _typed(value, int)
    if not 0 <= number < 2**63:
        raise ValueError("a count out of range")
    return number


def _require_shallow(value: object, depth: int = 0) -> None:
    """Reject deep nesting, which could exceed the recursion limit when it is encoded again."""
    if depth > _MAX_VALUE_DEPTH:
        raise ValueError("an answer that is nested too deeply")
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _require_shallow(item, depth + 1)
