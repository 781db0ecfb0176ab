"""Runs each check that stdin names in a fork, so that the imports are paid for once."""

import multiprocessing
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

from . import graphs, launches, memory, sharing, stalls, streams, values

CHECKS = {
    name: check
    for module in (graphs, launches, memory, sharing, stalls, streams, values)
    for name, check in vars(module).items()
    if name.startswith("check_")
}
FORK = multiprocessing.get_context("fork")


def run(name):
    signal.alarm(60)
    CHECKS[name]()


# NVRTC initialises the driver, after which forks could not use it.
with ProcessPoolExecutor(1, FORK) as compiler:
    launches.images.update(compiler.submit(launches.compile_images).result(60))

for line in sys.stdin:
    process = FORK.Process(target=run, args=[line.strip()])
    process.start()
    process.join()
    print(process.exitcode, flush=True)
