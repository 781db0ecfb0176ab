"""How a case is measured. Every rank of every contender runs this same code."""

import math
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from timeit import Timer

import numpy as np

from bench import distance
from bench.cases import MIB, Case
from bench.library import Library
from bench.results import Measurement
from bench.workloads import Workload, make_workload

SAMPLES = 3
FEWEST_SAMPLES, ENOUGH_SECONDS = 2, 0.1  # for calls so slow that two take this long
IDLE_SECONDS = 3


@dataclass(frozen=True)
class Settings:
    """What holds for every case of a job."""

    sample_seconds: float
    each_algorithm: bool = False
    with_limits: bool = False  # whether bare C and ucx_perftest are timed too


def _maximum(library: Library, value: float) -> float:
    return float(library.maxima(np.array([value], np.float64))[0])


def _distance(library: Library) -> float:
    return _maximum(library, distance.nanoseconds() if library.rank == 0 else 0)


def _batch(library: Library, call: Timer, calls: int) -> tuple[float, float]:
    """The seconds per call and in all, of calls in a row, as the slowest rank saw them."""
    library.barrier()
    seconds = _maximum(library, call.timeit(calls))
    return seconds / calls, seconds


def _fresh_batch(library: Library, call: Timer, calls: int, work: Workload) -> tuple[float, float]:
    """The same for calls whose inputs are rewritten between them, outside the clock.

    A call lasts from the first rank's start to the last rank's end.
    """
    begun = time.perf_counter()
    moments = np.zeros((calls, 2))
    for moment in moments:
        work.flip_signs()
        library.barrier()
        start = time.perf_counter()
        seconds = call.timeit(1)
        library.barrier()  # or rewriting would take the core of a rank that is still in the call
        moment[:] = -start, start + seconds
    each = library.maxima(moments).sum(axis=1).mean()
    return float(each), _maximum(library, time.perf_counter() - begun)


def _seconds_per_call(
    library: Library, batch: Callable[[int], tuple[float, float]], sample_seconds: float
) -> list[tuple[float, float]]:
    """Time batches of calls, growing them until long enough.

    Returns the cores' distance with each time. A batch during which that changed is taken again.
    """
    calls, spent = 1, 0.0
    samples: list[tuple[float, float]] = []
    after = None
    while len(samples) < (SAMPLES if spent < ENOUGH_SECONDS else FEWEST_SAMPLES):
        before = after
        each, seconds = batch(calls)
        if seconds < sample_seconds / 2:
            # Earlier batches of this length only seemed long enough, because of a pause.
            samples.clear()
            after, spent = None, 0.0
            calls = math.ceil(calls * min(sample_seconds / seconds, 30))
            continue
        after = _distance(library)
        if before is not None and distance.is_far(before) == distance.is_far(after):
            samples.append((each, after))
            spent += seconds
    return samples


def _all_right(library: Library, work: Workload, seed: int) -> bool:
    library.barrier()  # the target of a one-sided call does not know when that has ended
    return _maximum(library, not work.is_right(seed)) == 0


def _time(
    library: Library,
    case: Case,
    work: Workload,
    call: Timer,
    variant: str,
    sample_seconds: float,
    forced: bool = False,
) -> Iterator[Measurement]:
    work.fill(seed=0)
    library.barrier()
    before = library.call_counts(case.operation)
    call.timeit(1)
    after = library.call_counts(case.operation)
    algorithms = [name for name, count in after.items() if count > before.get(name, 0)]
    if forced and _maximum(library, variant not in algorithms):
        return  # It does not apply at this size: the time would be another algorithm's.
    batch = partial(_fresh_batch, work=work) if case.fresh else _batch
    timed = _seconds_per_call(library, partial(batch, library, call), sample_seconds)
    samples = [seconds / work.transfers for seconds, _ in timed]
    # Rewritten inputs may have either sign by now.
    right = case.fresh or _all_right(library, work, seed=0)
    # Once more with new values, so that data left over from an earlier call cannot pass.
    work.fill(seed=1)
    library.barrier()
    call.timeit(1)
    right &= _all_right(library, work, seed=1)
    distances = [nanoseconds for _, nanoseconds in timed]
    yield Measurement(case, "time", samples, right, variant, "+".join(algorithms), distances)


def _idle(library: Library, case: Case, work: Workload, call: Timer) -> Iterator[Measurement]:
    """Rank 0 joins the call late. On Linux all processes share the clock of `perf_counter`."""
    call.timeit(1)
    work.fill(seed=0)
    library.barrier()
    late = library.rank == 0
    if late:
        time.sleep(IDLE_SECONDS)
    cpu_start, start = time.process_time(), time.perf_counter()
    call.timeit(1)
    end, cpu_end = time.perf_counter(), time.process_time()
    share = _maximum(library, 0 if late else (cpu_end - cpu_start) / (end - start))
    delay = _maximum(library, 0 if late else end) - _maximum(library, start if late else 0)
    right = _all_right(library, work, seed=0)
    yield Measurement(case, "CPU share", [100 * share], right)
    yield Measurement(case, "wake-up delay", [1e6 * delay], right)


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _memory(library: Library, case: Case, work: Workload, call: Timer) -> Iterator[Measurement]:
    """The call is the job's first, so shared segments made on first use are counted."""
    work.fill(seed=0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak from the present size
    before = _peak_resident_bytes()
    call.timeit(1)
    extra = _maximum(library, _peak_resident_bytes() - before)
    yield Measurement(case, "extra memory", [extra / MIB], _all_right(library, work, seed=0))


def measure(
    library: Library, case: Case, broken: Container[str], settings: Settings
) -> Iterator[Measurement]:
    """Measure a case in every way that the library offers, and verify the results."""
    work = make_workload(case, library.rank)
    for variant, call in library.calls(case, work).items():
        if variant in broken:
            continue
        if case.method == "idle":
            yield from _idle(library, case, work, call)
        elif case.method == "memory":
            yield from _memory(library, case, work, call)
        else:
            yield from _time(library, case, work, call, variant, settings.sample_seconds)
        for algorithm in library.algorithms(case.operation) if settings.each_algorithm else []:
            library.force(case.operation, algorithm)
            yield from _time(
                library, case, work, call, algorithm, settings.sample_seconds, forced=True
            )
            library.force(case.operation, None)
    library.end_case()
