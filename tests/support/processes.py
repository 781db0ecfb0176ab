"""Fixtures that start processes, and make sure that none is left behind."""

import os
import select
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from ucomm.bootstrap import Store

LIMIT = 60

# Ranks meet through the store alone, so that these tests need no communicator.
RANK_PRELUDE = """\
import os, signal, subprocess, sys, time
rank, size = int(os.environ["UCOMM_RANK"]), int(os.environ["UCOMM_SIZE"])
def connect():
    from ucomm.bootstrap import Store
    return Store(os.environ["UCOMM_STORE"], os.environ["UCOMM_TOKEN"])
def meet():
    with connect() as store:
        store.barrier("meet", size)
"""


class Process(subprocess.Popen):
    def read_until(self, text, count=1, descriptor=None):
        """Read stdout until ``text`` has come ``count`` times, and return what was read."""
        descriptor = self.stdout.fileno() if descriptor is None else descriptor
        deadline = time.monotonic() + LIMIT
        seen = b""
        while seen.count(text) < count:
            left = max(deadline - time.monotonic(), 0)
            assert select.select([descriptor], [], [], left)[0], f"no {text!r} in {seen!r}"
            byte = os.read(descriptor, 1)
            assert byte, f"output ended without {text!r}: {seen!r}"
            seen += byte
        return seen

    def finish(self, stdin=None):
        out, err = self.communicate(stdin, timeout=LIMIT)
        self.out, self.err = ((data or b"").decode("latin-1") for data in (out, err))
        return self

    def succeed(self):
        """Return the output of a process that must end with status 0 and no complaint."""
        self.finish()
        assert (self.returncode, self.err) == (0, ""), self.out + self.err
        return self.out


@pytest.fixture
def start():
    """Start Python with some arguments."""
    started = []

    def start(*arguments, env=(), before=(), **options):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name == "UCOMM_CACHES"
            or not name.startswith(("UCOMM_", "UCX_", "OMP_", "SLURM_", "PYTHONUNBUFFERED"))
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*before, sys.executable, *map(str, arguments)]
        started.append(Process(command, env=inherited | dict(env), **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def python(start):
    """Start Python on some code."""
    return lambda code, *arguments, **options: start(
        "-c", textwrap.dedent(code), *arguments, **options
    )


@pytest.fixture
def launch(start, tmp_path_factory):
    """Start the launcher on some code."""

    def launch(size, code, *flags, launcher=("-m", "ucomm.run"), **options):
        script = tmp_path_factory.mktemp("job") / "script.py"
        script.write_text(RANK_PRELUDE + textwrap.dedent(code))
        return start(*launcher, "-n", size, *flags, script, **options)

    return launch


@pytest.fixture
def eventually():
    """Wait for a condition to hold."""

    def eventually(condition):
        deadline = time.monotonic() + LIMIT / 3
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)

    return eventually


@pytest.fixture
def state():
    """A process's state letter; None once it has ended."""

    def state(pid):
        try:
            letter = Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return None
        return None if letter in "ZX" else letter

    return state


@pytest.fixture
def store():
    with Store.serve() as store:
        yield store


@pytest.fixture
def unused_address():
    """An address that refuses connections, reserved for this test to listen on later."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
