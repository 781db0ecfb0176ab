"""Times the torch.distributed backend beside Gloo, and prints a Markdown table.

    .venv/bin/python -m bench.torch_backend [--ranks N] [--rounds N]

Gloo's threads may do better where ranks are not bound to cores, so jobs run both ways, and each
backend is credited with its better median.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict

BINDINGS = "core", "none"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Or whichever model lies at the top of the heap faults its gradients in anew at every step.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}
SMALL_CALLS = {
    "all_reduce": "`dist.all_reduce`",
    "idle": "The same on a group that does nothing",
    "method": "`group.allreduce`",
    "tensor": "`comm.allreduce` of the tensor",
    "array": "Of a NumPy array",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.torch_backend", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="jobs with each binding")
    options = parser.parse_args()
    samples: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for binding in BINDINGS * options.rounds:
        launcher = [sys.executable, "-m", "ucomm.run", "-n", str(options.ranks), "--bind", binding]
        output = subprocess.check_output(
            [*launcher, "-m", "bench.torch_backend.rank"],
            env=os.environ | ENVIRONMENT,
            timeout=900,
        )
        for case, backend, seconds in map(json.loads, output.splitlines()):
            samples[case][backend, binding] += seconds

    rows = {case: best_medians(timed) for case, timed in samples.items()}
    print("| Case | ucomm | Gloo | Ratio |\n|---|--:|--:|--:|")
    for case, best in rows.items():
        if "gloo" in best and "silent" not in best:
            ours, gloo = best["ucomm"], best["gloo"]
            print(f"| {case} | {ours:,.1f} | {gloo:,.0f} | {gloo / ours:,.1f} |")
    print("\n| Step | Without DDP | Sending nothing | ucomm | Gloo | Share | Ratio | Bound |")
    print(f"|---|{'--:|' * 7}")
    for case, best in rows.items():
        if "silent" in best:
            times = [best[name] for name in ("alone", "silent", "ucomm", "gloo")]
            _, silent, ours, gloo = times
            ratios = f"{1 - silent / gloo:.0%} | {gloo / ours:.2f} | {gloo / silent:.2f}"
            print(f"| {case} |", *(f"{each:,.0f} |" for each in times), ratios, "|")
    small = {case: best for case, best in rows.items() if "gloo" not in best}
    print(f"\n| Call | {' | '.join(small)} |\n|---|{'--:|' * len(small)}")
    for name, title in SMALL_CALLS.items():
        print(f"| {title} |", *(f"{best[name]:.1f} |" for best in small.values()))


def best_medians(timed: dict[tuple[str, str], list[float]]) -> dict[str, float]:
    """Give each contender the median of its better binding, in microseconds."""
    best: dict[str, float] = {}
    for (contender, _), seconds in timed.items():
        median = 1e6 * statistics.median(seconds)
        best[contender] = min(median, best.get(contender, median))
    return best


if __name__ == "__main__":
    main()
