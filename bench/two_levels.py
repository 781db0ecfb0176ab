"""Times reductions on two hosts beside those within each: `ucomm.run -n 4 -m bench.two_levels`.

The two halves of the job are only labelled as hosts, so the ratio shows what the second level costs
without a network. Both halves work at once in either case, and the cases take turns.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import ucomm
from bench.cases import KIB, MIB, size_label

SIZES = (8, 64 * KIB, MIB, 16 * MIB)
SAMPLES = 9
BYTES_PER_SAMPLE, MOST_CALLS = 64 * MIB, 500


def _seconds(world: ucomm.Comm, call: Callable[[], object], calls: int) -> float:
    world.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return float(world.allreduce(time.perf_counter() - start, "max")) / calls


def _row(world: ucomm.Comm, host: ucomm.Comm, name: str, nbytes: int, dtype: str) -> str:
    x = np.ones(max(world.size, nbytes // np.dtype(dtype).itemsize), dtype)
    outputs = [getattr(comm, name)(x) for comm in (world, host)]
    calls = [
        partial(getattr(comm, name), x, out=out)
        for comm, out in zip((world, host), outputs, strict=True)
    ]
    count = min(MOST_CALLS, BYTES_PER_SAMPLE // nbytes)
    samples = [[_seconds(world, call, count) for call in calls] for _ in range(SAMPLES)]
    if (outputs[0] != world.size).any() or (outputs[1] != host.size).any():
        raise RuntimeError(f"{name} of {nbytes} bytes of {dtype} has given a wrong result")
    both, alone = (1e6 * statistics.median(times) for times in zip(*samples, strict=True))
    case = f"`{name}`, {size_label(nbytes)} of {dtype}"
    return f"| {case} | {both:,.1f} | {alone:,.1f} | {both / alone:.2f} |"


def main() -> None:
    """Print a Markdown table on rank 0."""
    half = 2 * int(os.environ["UCOMM_RANK"]) // int(os.environ["UCOMM_SIZE"])
    os.environ |= {"UCOMM_HOST": str(half), "UCX_NET_DEVICES": "lo"}
    world = ucomm.world()
    host = world.split(half)
    cases = [("allreduce", nbytes, "float32") for nbytes in SIZES]
    cases += [("allreduce", SIZES[-1], "float16"), ("reduce_scatter", SIZES[-1], "float32")]
    rows = [_row(world, host, *case) for case in cases]
    if world.rank == 0:
        print(
            "| Case | Both hosts, µs | Each alone, µs | Ratio |\n|---|--:|--:|--:|", *rows, sep="\n"
        )


if __name__ == "__main__":
    main()
