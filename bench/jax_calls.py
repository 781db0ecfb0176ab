"""Times JAX's allreduce beside the communicator's: `ucomm.run -n 2 -m bench.jax_calls`.

The cases take turns. A sample is the slowest rank's mean over a run of calls.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ucomm
from bench.cases import KIB, MIB, size_label
from ucomm.integrations import jax as ujax

SIZES = (4 * KIB, MIB, 64 * MIB)
SAMPLES = 7
BYTES_PER_SAMPLE, MOST_CALLS = 256 * MIB, 300

Case = Callable[[int], Any]  # makes that many calls, and returns the last result


def _repeated(call: Callable[[Any], Any], x: Any) -> Case:
    def run(count: int) -> Any:
        for _ in range(count - 1):
            call(x)
        return call(x)

    return run


def _cases(comm: ucomm.Comm, x: np.ndarray) -> dict[str, Case]:
    def mean(x: Any) -> Any:
        return ujax.allreduce(x, "mean")

    out, array = np.empty_like(x), jax.numpy.array(x)
    donating = jax.jit(mean, donate_argnums=0)
    loop = jax.jit(
        lambda count, x: jax.lax.fori_loop(0, count, lambda _, x: mean(x), x), donate_argnums=1
    )
    state = [array.copy()]

    def donated(step: Callable[..., Any], *arguments: int) -> Any:
        state[0] = step(*arguments, state[0])
        return state[0]

    return {
        "`comm.allreduce`, NumPy, with `out`": _repeated(
            lambda x: comm.allreduce(x, "mean", out=out), x
        ),
        "`comm.allreduce`, NumPy": _repeated(lambda x: comm.allreduce(x, "mean"), x),
        "In a compiled loop": lambda count: donated(loop, count),
        "Alone in a jitted function, input donated": _repeated(donated, donating),
        "Alone in a jitted function": _repeated(jax.jit(mean), array),
        "Outside `jit`": _repeated(mean, array),
    }


def _seconds(comm: ucomm.Comm, case: Case, count: int) -> float:
    comm.barrier()
    start = time.perf_counter()
    result = jax.block_until_ready(case(count))
    seconds = time.perf_counter() - start
    if (np.asarray(result.copy()) != (comm.size - 1) / 2).any():
        raise RuntimeError("an allreduce has given a wrong result")
    return float(comm.allreduce(seconds, "max")) / count


def _column(comm: ucomm.Comm, nbytes: int) -> dict[str, float]:
    cases = _cases(comm, np.full(nbytes // 4, comm.rank, np.float32))
    count = min(MOST_CALLS, BYTES_PER_SAMPLE // nbytes)
    samples = [[_seconds(comm, case, count) for case in cases.values()] for _ in range(1 + SAMPLES)]
    medians = map(statistics.median, zip(*samples[1:], strict=True))  # the first one compiles
    return dict(zip(cases, medians, strict=True))


def main() -> None:
    """Print a Markdown table on rank 0."""
    comm = ucomm.world()
    columns = [_column(comm, nbytes) for nbytes in SIZES]
    if comm.rank == 0:
        print("| µs per call |", *(f"{size_label(nbytes)} |" for nbytes in SIZES))
        print("|---|" + "--:|" * len(SIZES))
        for name in columns[0]:
            print(f"| {name} |", *(f"{1e6 * column[name]:,.1f} |" for column in columns))


if __name__ == "__main__":
    main()
