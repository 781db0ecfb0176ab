"""How a case is measured. Every rank of every contender runs this same code."""

import math
import time
from collections.abc import Container, Iterator
from pathlib import Path
from timeit import Timer

from bench import distance
from bench.cases import MIB, Case
from bench.library import Library
from bench.results import Measurement
from bench.workloads import Workload, make_workload

SAMPLES = 3
SAMPLE_SECONDS = 0.012
IDLE_SECONDS = 3


def _distance(library: Library) -> float:
    return library.maximum(distance.nanoseconds() if library.rank == 0 else 0)


def _seconds_per_call(library: Library, call: Timer) -> list[tuple[float, float]]:
    """Time batches of calls, each as the slowest rank saw it, growing them until long enough.

    Returns the cores' distance with each time. A batch during which that changed is taken again.
    """
    batch = 1
    samples: list[tuple[float, float]] = []
    after = None
    while len(samples) < SAMPLES:
        before = after
        library.barrier()
        seconds = library.maximum(call.timeit(batch))
        if seconds < SAMPLE_SECONDS / 2:
            # Earlier batches of this length only seemed long enough, because of a pause.
            samples.clear()
            after = None
            batch = math.ceil(batch * min(SAMPLE_SECONDS / seconds, 30))
            continue
        after = _distance(library)
        if before is not None and distance.is_far(before) == distance.is_far(after):
            samples.append((seconds / batch, after))
    return samples


def _all_right(library: Library, work: Workload, seed: int) -> bool:
    library.barrier()  # the target of a one-sided call does not know when that has ended
    return library.maximum(not work.is_right(seed)) == 0


def _time(
    library: Library, case: Case, work: Workload, call: Timer, variant: str, forced: bool = False
) -> Iterator[Measurement]:
    work.fill(seed=0)
    library.barrier()
    before = library.call_counts(case.operation)
    call.timeit(1)
    after = library.call_counts(case.operation)
    algorithms = [name for name, count in after.items() if count > before.get(name, 0)]
    if forced and library.maximum(variant not in algorithms):
        return  # It does not apply at this size: the time would be another algorithm's.
    timed = _seconds_per_call(library, call)
    samples = [seconds / work.transfers for seconds, _ in timed]
    right = _all_right(library, work, seed=0)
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
    share = library.maximum(0 if late else (cpu_end - cpu_start) / (end - start))
    delay = library.maximum(0 if late else end) - library.maximum(start if late else 0)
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
    extra = library.maximum(_peak_resident_bytes() - before)
    yield Measurement(case, "extra memory", [extra / MIB], _all_right(library, work, seed=0))


def measure(
    library: Library, case: Case, broken: Container[str], each_algorithm: bool
) -> Iterator[Measurement]:
    """Measure a case in every way that the library offers, and verify the results."""
    work = make_workload(case, library.rank)
    for variant, call in library.calls(case.operation, work).items():
        if variant in broken:
            continue
        if case.method == "idle":
            yield from _idle(library, case, work, call)
        elif case.method == "memory":
            yield from _memory(library, case, work, call)
        else:
            yield from _time(library, case, work, call, variant)
        for algorithm in library.algorithms(case.operation) if each_algorithm else []:
            library.force(case.operation, algorithm)
            yield from _time(library, case, work, call, algorithm, forced=True)
            library.force(case.operation, None)
    library.end_case()
