"""Arranges cases into heats, in which the contenders take turns at each case."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from bench import bare, distance, whole_jobs
from bench.cases import Case
from bench.contenders import BARE, FRONT, OUR_NAMES, Contender, contenders
from bench.jobs import Job, JobFailed
from bench.measure import Settings
from bench.peers import OURS
from bench.results import Measurement
from bench.sweep import COPIES

# Who runs cases that are not timings of a call, unless others are named.
REFERENCE = (OURS, "mpich")
EXAMPLE_RUNNERS = (*OUR_NAMES, "openmpi", "mpich", "intel", "intel-wait")
PARTITIONED_RUNNERS = (FRONT, "openmpi", "openmpi-nocma", "mpich")
# These take seconds each, and vary little.
MOST_ROUNDS = {"idle": 3, "memory": 1}
# Turns taken again for the sake of the cores' distance may add this share to a heat's time.
RETAKE_SHARE = 0.3
RETAKE_PASSES = 3


@dataclass(frozen=True)
class Heat:
    """Cases that share a job, and the contenders that each run that job."""

    cases: list[Case]
    contenders: list[Contender]


@dataclass
class Outcome:
    """All measurements, and a line for each job that failed or gave a wrong result."""

    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, made: list[Measurement], name: str, number: int) -> list[Measurement]:
        """Record what a contender measured in a round."""
        made = [replace(each, contender=name, round=number) for each in made]
        self.measurements += made
        for each in made:
            if not each.right:
                self.failures.append(f"{_title(each.case)}: wrong result from {each.label}")
        return made

    @contextlib.contextmanager
    def noting_failure(self, subject: str) -> Iterator[None]:
        """Go on after a job has failed."""
        try:
            yield
        except JobFailed as failure:
            print(f"{subject}: {failure}", file=sys.stderr)
            self.failures.append(f"{subject}: {str(failure).splitlines()[0]}")


def _title(case: Case) -> str:
    return f"{case.name} on {case.ranks} ranks over {case.transport}"


def _usual(case: Case, available: list[Contender]) -> list[str]:
    names = [each.name for each in available]
    if "intel-wait" in names:  # without it, each call waits for the end of a time slice
        names.remove("intel")
    if case.operation == "partitioned":
        return [name for name in names if name in PARTITIONED_RUNNERS]
    if case.count:
        return list(OUR_NAMES)
    wanted = {"time": names, "example": EXAMPLE_RUNNERS}.get(case.method, REFERENCE)
    return [name for name in names if name in wanted]


def plan_heats(cases: Sequence[Case], names: Sequence[str] | None) -> list[Heat]:
    """Timed cases of one transport and rank count share a job; others need fresh processes."""
    groups: dict[object, list[Case]] = {}
    for case in cases:
        key = (case.transport, case.ranks, bool(case.count)) if case.method == "time" else case
        groups.setdefault(key, []).append(case)
    heats = []
    for group in groups.values():
        available = contenders(group[0].transport, group[0].ranks)
        wanted = names or _usual(group[0], available)
        if chosen := [each for each in available if each.name in wanted]:
            heats.append(Heat(group, chosen))
    return heats


def _rotated(everyone: list[Contender], turn: int) -> list[Contender]:
    turn %= len(everyone)
    return everyone[turn:] + everyone[:turn]


def _out_of_step(made: list[Measurement]) -> list[str]:
    """Who lacks samples at the distance that most have: ucomm first, then the fastest."""
    made = sorted(made, key=lambda each: (each.contender not in OUR_NAMES, min(each.samples)))
    near, far = (
        {each.label for each in made if side in map(distance.is_far, each.distances)}
        for side in (False, True)
    )
    most = max(near, far, key=len)
    lacking = (each.contender for each in made if each.distances and each.label not in most)
    return list(dict.fromkeys(lacking))


class _Round:
    """One fresh job for each contender. All stay up, so the turns at a case lie close in time."""

    def __init__(self, heat: Heat, number: int, settings: Settings, outcome: Outcome) -> None:
        self._heat, self._number, self._settings, self._outcome = heat, number, settings, outcome
        self._jobs: dict[str, Job] = {}
        self._contenders = {each.name: each for each in heat.contenders}

    def run(self) -> None:
        try:
            for name in list(self._contenders):
                self._start(name)
            spare_seconds = 0.0
            for index, case in enumerate(self._heat.cases):
                spare_seconds = self._contest(case, self._number + index, spare_seconds)
            for name, job in self._jobs.items():
                with self._outcome.noting_failure(f"the end of {name}'s job"):
                    job.finish()
        finally:
            for job in self._jobs.values():
                job.close()

    def _start(self, name: str) -> None:
        with self._outcome.noting_failure(f"the start of {name}'s job"):
            self._jobs[name] = Job(
                self._contenders[name], self._heat.cases[0].ranks, self._settings
            )

    def _contest(self, case: Case, turn: int, spare_seconds: float) -> float:
        """Give everyone a turn, and more while time is spare. Returns the time still spare."""
        start = time.monotonic()
        order = [each.name for each in _rotated(self._heat.contenders, turn)]
        made = [each for name in order for each in self._turn(name, case)]
        if self._settings.with_limits:
            with self._outcome.noting_failure(f"{_title(case)}: {BARE}"):
                self._outcome.add(bare.measure(case), BARE, self._number)
        deadline = time.monotonic() + spare_seconds + RETAKE_SHARE * (time.monotonic() - start)
        for _ in range(RETAKE_PASSES):
            for name in _out_of_step(made):
                if time.monotonic() < deadline:
                    made += self._turn(name, case)
        return deadline - time.monotonic()

    def _turn(self, name: str, case: Case) -> list[Measurement]:
        if name not in self._jobs or (case.operation in COPIES and name != OURS):
            return []
        with self._outcome.noting_failure(f"{_title(case)}, {name}"):
            return self._outcome.add(self._jobs[name].measure(case), name, self._number)
        self._jobs.pop(name).close()
        self._start(name)
        return []


def run_heats(heats: Sequence[Heat], rounds: int, settings: Settings) -> Outcome:
    """Run every heat in each round."""
    distance.build()
    outcome, printed = Outcome(), whole_jobs.Printed()
    for number in range(rounds):
        for heat in heats:
            first, start = heat.cases[0], time.monotonic()
            if number >= MOST_ROUNDS.get(first.method, rounds):
                continue
            if first.method in ("startup", "example"):
                for each in _rotated(heat.contenders, number):
                    with outcome.noting_failure(f"{_title(first)}, {each.name}"):
                        outcome.add([whole_jobs.measure(each, first, printed)], each.name, number)
            else:
                _Round(heat, number, settings, outcome).run()
            others = f" and {len(heat.cases) - 1} more" if len(heat.cases) > 1 else ""
            took = time.monotonic() - start
            print(f"round {number + 1}, {_title(first)}{others}: {took:.0f} s", file=sys.stderr)
    return outcome
