"""An object's message is no larger than it needs to be, and each array keeps only itself."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.jobs import clean_environment
from support.ranks import PATIENCE, front, noise, on_ranks, passed_on

MIB = 1 << 20

SCRIPT = """
import pickle, numpy as np, ucomm

TABLE = np.zeros(10**6)
WORDS = list(map(str, range(10**5)))

class Job:
    def run(self):
        return TABLE[0], len(WORDS)

def main(comm):
    TABLE[0] = comm.rank
    status = ucomm.Status()
    for x in [Job(), {"kind": Job}, *[Job().run] * (Job is globals().get("Bound"))]:
        got = comm.sendrecv(x, dest=1 - comm.rank, source=1 - comm.rank, status=status)
        assert status.nbytes < 1000, status
        run = got.run if type(got) is Job else got["kind"]().run if type(got) is dict else got
        assert run() == (comm.rank, 10**5)
"""
UNDER_LAUNCHER = """
Bound = Job
main(comm := ucomm.world())
if comm.rank == 0:
    class OnlyHere(Job):
        pass
    comm.send(OnlyHere(), 1)
else:
    try:
        comm.recv()
        raise SystemExit("it arrived")
    except pickle.UnpicklingError as error:
        assert "no class OnlyHere" in str(error)
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("spawns", [False, True])
def test_a_scripts_class_leaves_its_large_globals_behind(tmp_path, spawns):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT + ("ucomm.spawn(main, 2)" if spawns else UNDER_LAUNCHER))
    command = [sys.executable, *([] if spawns else ["-m", "ucomm.run", "-n", "2"]), script]
    subprocess.run(command, env=clean_environment(), timeout=2 * PATIENCE, check=True)


def resident_pages(address, nbytes):
    """Of this process, in a range that need not be mapped."""
    with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        file.seek(address // 4096 * 8)
        return int((np.frombuffer(file.read(nbytes // 4096 * 8), np.uint64) >> 63).sum())


def bytes_kept_by(array):
    while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
        array = base
    return memoryview(array).nbytes


@on_ranks(2, ["shm"])
def test_a_small_array_does_not_lie_in_its_message(native):
    _, comm = front(native)
    x = {"weights": noise(2 * MIB), "loss": np.ones(1), "bias": np.ones(5000)}
    for got in passed_on(native, x), comm.bcast(x):
        for key in "loss", "bias":
            assert np.array_equal(got[key], x[key]) and bytes_kept_by(got[key]) == x[key].nbytes


@on_ranks(2, ["shm"])
def test_a_large_array_keeps_its_values_but_not_the_pages_of_the_others(comm):
    for size, turns in (MIB, 4), (12 * MIB, 1):
        x = [noise(size + 1, seed) for seed in range(3)]
        kept, dropped = [], []
        for _ in range(turns):
            first, middle, last = passed_on(comm, x)
            kept.append(middle)
            dropped.append((first.ctypes.data, last.ctypes.data))
        del first, last
        assert all(np.array_equal(array, x[1]) for array in kept)
        for addresses in dropped[:3]:  # the latest small message may yet be dropped whole
            assert all(resident_pages(address, size) <= 2 for address in addresses)
