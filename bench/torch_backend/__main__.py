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
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            timeout=900,
        )
        for case, backend, seconds in map(json.loads, output.splitlines()):
            samples[case][backend, binding] += seconds

    print("| Case | ucomm | Gloo | Ratio | Without communication |\n|---|--:|--:|--:|--:|")
    for case, timed in samples.items():
        best: dict[str, float] = {}
        for (backend, _), seconds in timed.items():
            median = 1e6 * statistics.median(seconds)
            best[backend] = min(median, best.get(backend, median))
        alone = f"{best['alone']:,.0f} " if "alone" in best else ""
        ours, gloo = best["ucomm"], best["gloo"]
        print(f"| {case} | {ours:,.0f} | {gloo:,.0f} | {gloo / ours:.2f} | {alone}|")


if __name__ == "__main__":
    main()
