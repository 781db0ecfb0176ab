"""Reads what --stats prints and what --trace writes."""

import json
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}


def report_of(process):
    """The standard error of a job that must succeed."""
    assert process.finish().returncode == 0, process.out + process.err
    return process.err


def _rows(report, width):
    cells = (re.split(r"  +", line) for line in report.splitlines())
    return [row for row in cells if len(row) == width][1:]


def calls(report):
    """The algorithm, the count and the bytes of each row, by call."""
    return {
        name: (algorithm, count, nbytes) for name, algorithm, count, nbytes, *_ in _rows(report, 7)
    }


def waited_for(report):
    """For each rank, the seconds in collectives and in messages."""

    def seconds(text):
        number, _, unit = text.partition(" ")
        return float(number) * _SECONDS[unit or "s"]

    return [tuple(map(seconds, row[2:])) for row in _rows(report, 4)]


def events(path, phase="X", **wanted):
    """Those with the wanted fields, with their arguments, rank and end among the fields."""
    found = [
        event | event.get("args", {}) | {"rank": event["pid"] - 1}
        for event in json.loads(path.read_text(encoding="ascii"))
        if event["ph"] == phase
    ]
    for event in found:
        event["end"] = event.get("ts", 0) + event.get("dur", 0)
    found.sort(key=lambda event: event["rank"])
    return [event for event in found if wanted.items() <= event.items()]
