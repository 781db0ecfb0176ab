"""Times calls with float32 device arrays on 2 ranks, beside ucomm's peers and a plain copy."""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from bench.gpu import limited, report
from bench.gpu.contenders import CONTENDERS
from bench.gpu.report import SIZES, Result

RANKS = 2
JOB_SECONDS = 45

# All traffic stays on this host. Each library reads its own of these.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_FOR_MPI = {
    "MPI4PY_RC_THREAD_LEVEL": "single",
    "OMP_NUM_THREADS": "1",
    "UCX_TLS": "^tcp,ib",
    "FI_TCP_IFACE": "lo",
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "OMPI_MCA_btl": "^tcp",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def _measure(name: str, memory: str, sizes: list[int], seconds: float) -> dict[str, Result]:
    """The rows of one contender. If its job fails, that stands under the contender's name."""
    ranks = 1 if name == "copy" else RANKS
    launcher, defaults = [sys.executable, "-m", "ucomm.run", "-n", ranks], _ON_LOOPBACK
    if name == "over-nccl":
        launcher += ["-m", "bench.gpu.apart"]
    if name.startswith("mpi4py"):
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        if not (mpiexec := shutil.which("mpiexec", path=path)):
            return {name: Result(absence="there is no mpiexec")}
        launcher, defaults = [mpiexec, "-n", ranks, sys.executable], _FOR_MPI
    with tempfile.TemporaryDirectory(prefix="ucomm-bench-") as folder:
        records = Path(folder, "results")
        records.touch()
        command = [*launcher, "-m", "bench.gpu.rank", folder, name, memory, ranks, *sizes]
        output, failure = limited.run(command, seconds, defaults | dict(os.environ))
        results: dict[str, Result] = defaultdict(Result)
        for record in map(json.loads, records.read_text().splitlines()):
            result = results[record["row"]]
            if "absent" in record:
                result.absence = record["absent"]
                continue
            result.samples[record["nbytes"]], result.version = record["samples"], record["version"]
            result.has_own_size = record["alone"]
            if not record["right"]:
                result.wrong.add(record["nbytes"])
    if failure:
        results[name].failure = failure
        print(f"{name} printed:\n{output[-2000:]}", file=sys.stderr)
    return results


def _bytes(text: str) -> int:
    if not text.isdecimal() or int(text) == 0 or int(text) % 4:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive multiple of 4")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--bytes", nargs="+", type=_bytes, default=SIZES, help="array sizes")
    add("--memory", choices=["cuda", "host"], default="cuda", help="host needs no GPU")
    add("--seconds", type=float, default=300, help="time limit for all contenders together")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    results: dict[str, Result] = {}
    for name in options.contenders:
        seconds = min(JOB_SECONDS, deadline - time.monotonic() - limited.GRACE_SECONDS)
        results |= _measure(name, options.memory, options.bytes, seconds)
    print(f"An allreduce unless named, of float32 on {RANKS} ranks, in {options.memory} memory\n")
    print(*report.tables(results, options.bytes), sep="\n")
    if options.memory == "cuda":
        print(*report.targets(results), sep="\n")
    return int(any(result.failure or result.wrong for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
