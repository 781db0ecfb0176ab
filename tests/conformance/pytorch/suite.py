"""Loads the tests that ship in PyTorch's wheel, and runs one of them on a backend.

They choose what to do by the backend's name, so ucomm's passes for Gloo's, and both get the same
cases. Ranks are forked, since importing PyTorch takes much longer than a case.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import unittest
from typing import NamedTuple

MODULE = "torch.testing._internal.distributed.distributed_test"
FORK = multiprocessing.get_context("fork")


class Result(NamedTuple):
    outcome: str
    detail: str = ""


class LikeGloo(str):
    """A backend's name that also equals "gloo"."""

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash("gloo")


class Suite:
    def __init__(self, ranks):
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        self._module = module = importlib.import_module(MODULE)
        importlib.import_module("torch._dynamo")  # which DDP would import in every rank

        class Cases(module.TestDistBackend, module.DistributedTest._DistTestBase):
            def setUp(self):
                super().setUp()
                self._start_processes(FORK.Process)

        self._cases = Cases
        self.names = unittest.defaultTestLoader.getTestCaseNames(Cases)
        gc.freeze()  # or each rank's collections would copy all of PyTorch's pages

    def start(self, name, backend):
        """Start a case in a process group of its own, and return its handle."""
        return Running(lambda: self._run(name, backend))

    def _run(self, name, backend):
        self._module.BACKEND = LikeGloo(backend)
        result = unittest.TestResult()
        unittest.TestSuite([self._cases(name)]).run(result)
        if problems := result.errors + result.failures:
            return Result("failed", problems[0][1])
        return Result("skipped", result.skipped[0][1]) if result.skipped else Result("passed")


class Running:
    """A case under way. ``reader`` becomes readable when it has ended."""

    def __init__(self, function):
        self.reader, writer = FORK.Pipe(duplex=False)
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

        def main():
            os.setpgid(0, 0)
            tempfile.tempdir = self._folder.name
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            writer.send(function())

        self._process = FORK.Process(target=main)
        self._process.start()
        writer.close()

    def finish(self):
        """End what is left of its processes, and return the result."""
        result = Result("failed", "it ran out of time, or crashed")
        with contextlib.suppress(EOFError):
            if self.reader.poll():
                result = self.reader.recv()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.reader.close()
        self._folder.cleanup()
        return result
