"""A run's results in a file: every sample as JSON, or the medians as CSV."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from statistics import median

from bench import distance
from bench.cases import Case
from bench.results import Measurement

_CASE_COLUMNS = [each.name for each in fields(Case)]
_COLUMNS = [*_CASE_COLUMNS, "figure", "variant", "distance", "algorithm"]
_WRONG = "WRONG"


@dataclass
class Run:
    """What was measured, on what, and what went wrong or was left out."""

    setup: dict[str, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def write_samples(run: Run, file: Path) -> None:
    """Save everything."""
    file.write_text(json.dumps(asdict(run)) + "\n")


def write_medians(run: Run, file: Path) -> None:
    """Save a row for each case, variant and distance, with a column for each contender.

    The first line is a comment that holds the rest of the run.
    """
    rows: dict[tuple[Case, str, str, bool | None], list[tuple[Measurement, float, float]]] = {}
    for each in run.measurements:
        for index, sample in enumerate(each.samples):
            apart = each.distances[index] if each.distances else 0
            far = distance.is_far(apart) if each.distances else None
            rows.setdefault((each.case, each.figure, each.variant, far), []).append(
                (each, sample, apart)
            )
    names = list(dict.fromkeys(each.contender for each in run.measurements))
    with file.open("w", newline="") as out:
        rest = {"setup": run.setup, "failures": run.failures, "notes": run.notes}
        print("#", json.dumps(rest), file=out)
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow([*_COLUMNS, *names])
        for (case, figure, variant, far), row in rows.items():
            apart = "" if far is None else int(median(apart for *_, apart in row))
            algorithm = max(each.algorithm for each, *_ in row)
            medians = [
                _median([(each.right, sample) for each, sample, _ in row if each.contender == name])
                for name in names
            ]
            described = [value or "" for value in astuple(case)]
            writer.writerow([*described, figure, variant, apart, algorithm, *medians])


def _median(samples: list[tuple[bool, float]]) -> str:
    if not all(right for right, _ in samples):
        return _WRONG
    return f"{median(sample for _, sample in samples):.4g}" if samples else ""


def _read_medians(text: str) -> Run:
    comment, *lines = text.splitlines()
    run = Run(**json.loads(comment.removeprefix("#")))
    for row in csv.DictReader(lines):
        case = Case(
            **{name: row[name] for name in _CASE_COLUMNS}
            | {name: int(row[name] or 0) for name in ("nbytes", "ranks", "count")}
            | {name: bool(row[name]) for name in ("nonblocking", "fresh")}
            | {"target": float(row["target"]) if row["target"] else None}
        )
        distances = [float(row["distance"])] if row["distance"] else []
        for name, value in row.items():
            if value and name not in _COLUMNS:
                right = value != _WRONG
                details = row["variant"], row["algorithm"], distances, name
                samples = [float(value) if right else 0.0]
                run.measurements.append(Measurement(case, row["figure"], samples, right, *details))
    return run


def _read(file: Path) -> Run:
    try:
        text = file.read_text()
        if text.startswith("#"):
            return _read_medians(text)
        saved = json.loads(text)
        return Run(
            **saved | {"measurements": list(map(Measurement.from_dict, saved["measurements"]))}
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file} is no file that --json or --csv wrote: {error}") from None


def pool(files: Sequence[Path]) -> Run:
    """Join runs that were made with the same machine and versions."""
    whole = Run()
    for file in files:
        part = _read(file)
        whole.measurements += part.measurements
        whole.failures += part.failures
        whole.notes += [note for note in part.notes if note not in whole.notes]
        for name, value in part.setup.items():
            if whole.setup.setdefault(name, value) != value:
                raise ValueError(f"{name} is {value} in {file}, but {whole.setup[name]} before")
    return whole
