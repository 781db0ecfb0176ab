"""UCX's own one-way time, from `ucx_perftest`, with no Python in the way.

Its server listens on every interface, so it runs in a network namespace that has only loopback:
`python -m bench.perftest PROGRAM SIZE...` starts inside one.
"""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench import distance, peers
from bench.cases import MIB, Case
from bench.contenders import PERFTEST
from bench.jobs import JobFailed, run_whole
from bench.results import Measurement

PORT = 13337
START_SECONDS = 10
MOST_TRIPS, FEWEST_TRIPS, BYTES_IN_ALL = 2000, 4, 64 * MIB
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_TRANSPORTS = {"shm": "self,posix,sysv,cma", "tcp": "self,tcp"}


def measure(cases: Sequence[Case]) -> list[Measurement]:
    """A time for each of the blocking `oneway` cases, always with unchanged inputs."""
    program = Path(peers.import_path(peers.OURS)[0], "libucx/bin/ucx_perftest")
    alone = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "bench.perftest"]
    measurements = []
    for transport, allowed in _TRANSPORTS.items():
        chosen = [
            case
            for case in cases
            if (case.operation, case.transport, case.nonblocking) == ("oneway", transport, False)
        ]
        if not chosen:
            continue
        environment = {"UCX_TLS": allowed, "LD_LIBRARY_PATH": str(program.parents[1] / "lib")}
        sizes = [str(case.nbytes) for case in chosen]
        try:
            _, printed = run_whole([*alone, str(program), *sizes], environment)
        except FileNotFoundError:
            raise JobFailed("there is no unshare to keep it on loopback") from None
        for case, (seconds, apart) in zip(chosen, json.loads(printed), strict=True):
            measurements.append(
                Measurement(case, "time", [seconds], True, distances=[apart], contender=PERFTEST)
            )
    return measurements


def _await_listener() -> None:
    deadline = time.monotonic() + START_SECONDS
    while f":{PORT:04X} 00000000:0000 0A" not in Path("/proc/self/net/tcp").read_text():
        if time.monotonic() > deadline:
            sys.exit("its server did not start")
        time.sleep(0.005)


def _one_way(program: str, size: int) -> float:
    cores = os.environ["BENCH_CORES"].split()
    trips = min(max(BYTES_IN_ALL // size, FEWEST_TRIPS), MOST_TRIPS)
    test = ["-t", "tag_lat", "-s", str(size), "-n", str(trips), "-w", str(trips // 2), "-f", "-v"]
    server, client = ([program, "-p", str(PORT), "-c", core] for core in (cores[0], cores[-1]))
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(server, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        _await_listener()
        printed = subprocess.check_output([*client, "127.0.0.1", *test], text=True)
    return 1e-6 * float(printed.split()[-1].split(",")[3])  # the mean over all trips


def main(program: str, *sizes: str) -> None:
    """Print the seconds and the cores' distance for each size."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    print(json.dumps([(_one_way(program, int(size)), distance.nanoseconds()) for size in sizes]))


if __name__ == "__main__":
    main(*sys.argv[1:])
