"""Arranges cases into jobs, and lets the contenders take turns at them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench import distance
from bench.cases import Case
from bench.contenders import Contender, contenders
from bench.jobs import run_job
from bench.results import Measurement

# The one peer shown beside ucomm in cases that are not timings of a call, unless others are named.
REFERENCE = "mpich"
# These take seconds each, and vary little.
MOST_ROUNDS = {"idle": 3, "memory": 1}


@dataclass(frozen=True)
class Heat:
    """Cases that share a job, and the contenders that each run that job."""

    cases: list[Case]
    contenders: list[Contender]


def plan_heats(cases: Sequence[Case], transport: str, names: Sequence[str] | None) -> list[Heat]:
    """Timed cases of one rank count share a job; any other case needs fresh processes."""
    groups: dict[object, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.ranks if case.method == "time" else case, []).append(case)
    heats = []
    for group in groups.values():
        wanted = names or (None if group[0].method == "time" else ("ucomm", REFERENCE))
        available = contenders(transport, group[0].ranks)
        if chosen := [each for each in available if wanted is None or each.name in wanted]:
            heats.append(Heat(group, chosen))
    return heats


def run_heats(
    heats: Sequence[Heat], rounds: int, each_algorithm: bool
) -> tuple[list[Measurement], list[str]]:
    """All measurements, and a line for each job that failed or gave a wrong result."""
    distance.build()
    measurements: list[Measurement] = []
    failures: list[str] = []
    for number in range(rounds):
        for heat in heats:
            first = heat.cases[0]
            if number >= MOST_ROUNDS.get(first.method, rounds):
                continue
            # A different contender goes first each round.
            turn = number % len(heat.contenders)
            subject = first.name if len(heat.cases) == 1 else f"{len(heat.cases)} cases"
            for contender in heat.contenders[turn:] + heat.contenders[:turn]:
                job = f"round {number + 1}, {subject} on {first.ranks} ranks, {contender.name}"
                print(job, file=sys.stderr)
                made, failure = run_job(contender, heat.cases, each_algorithm)
                made = [replace(each, contender=contender.name, round=number) for each in made]
                measurements += made
                failures += [
                    f"{job}: wrong result in {each.case.name} from {each.label}"
                    for each in made
                    if not each.right
                ]
                if failure:
                    print(failure, file=sys.stderr)
                    failures.append(f"{job}: {failure.splitlines()[0]}")
    return measurements, failures
