"""Long-lived jobs that run one test function after another, so that the suite stays quick."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import cloudpickle

TESTS = Path(__file__).parent.parent
LIMIT = 120

TRANSPORTS = {"shm": {}, "tcp": {"UCX_TLS": "tcp,self"}}


def clean_environment(**added):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "UCOMM_CACHES" or not name.startswith(("UCOMM_", "UCX_"))
    }
    return inherited | {"PYTHONPATH": str(TESTS)} | added


class Job:
    """Real ranks under the launcher. ``hosts`` names a pretended host for each."""

    def __init__(self, size, transport="shm", hosts=None, environment=None):
        self.size = size
        self.transport = transport
        self._connections = [None] * size
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output")
        with Listener(f"{self._folder.name}/socket", backlog=size) as listener:
            command = ["-m", "ucomm.run", "-n", str(size), "-m", __name__, listener.address]
            with self._output.open("wb") as output:
                self._launcher = subprocess.Popen(
                    [sys.executable, *command, *map(str, hosts or ())],
                    env=clean_environment(**TRANSPORTS[transport] | (environment or {})),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            for _ in range(size):
                self._await([listener._listener._socket], time.monotonic() + LIMIT)
                connection = listener.accept()
                self._connections[connection.recv()] = connection

    @property
    def alive(self):
        return self._launcher.poll() is None

    def _fail(self, reason):
        raise AssertionError(f"{reason}\nThe job's output:\n{self.close()}")

    def _await(self, sources, deadline):
        while not (ready := wait(sources, 0.2)):
            if not self.alive or time.monotonic() > deadline:
                self._fail("the job has ended" if not self.alive else "the job hangs")
        return ready

    def run(self, function, *args, limit=LIMIT):
        """Return ``function(comm, *args)`` of each rank, where ``comm`` is a fresh communicator."""
        module = sys.modules.get(function.__module__)
        if module is not None and not module.__name__.startswith("support."):
            cloudpickle.register_pickle_by_value(module)
        call = cloudpickle.dumps((function, args))
        deadline = time.monotonic() + limit
        results = {}
        try:
            for connection in self._connections:
                connection.send_bytes(call)
            while len(results) < self.size:
                waiting = [c for rank, c in enumerate(self._connections) if rank not in results]
                for connection in self._await(waiting, deadline):
                    rank = self._connections.index(connection)
                    failure, results[rank] = pickle.loads(connection.recv_bytes())
                    if failure:
                        self._fail(f"rank {rank} of {self.size} raised:\n{failure}")
        except (EOFError, OSError):
            self._fail("a rank has died")
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def close(self):
        """End the job, and return what it printed."""
        if self.alive:
            self._launcher.terminate()
        self._launcher.wait(LIMIT)
        for connection in filter(None, self._connections):
            connection.close()
        output = self._output.read_text(errors="replace") if self._output.exists() else ""
        self._folder.cleanup()
        return output


class JobPool:
    """Running jobs, which tests share until one fails."""

    def __init__(self):
        self._jobs = {}  # the one that was used longest ago first

    def get(self, size, transport="shm", hosts=None, environment=None, prepare=None):
        """Return such a Job. A new one first runs ``prepare``."""
        key = repr((size, transport, hosts and list(hosts), environment, prepare))
        job = self._jobs.pop(key, None)
        if not (job and job.alive):
            job = Job(size, transport, hosts, environment)
            if prepare:
                job.run(prepare)
        self._jobs[key] = job
        return job

    def shrink(self, most_ranks):
        while sum(job.size for job in self._jobs.values()) > most_ranks:
            self._jobs.pop(next(iter(self._jobs))).close()


def serve(address, *hosts):
    import faulthandler
    import signal

    import ucomm

    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a hung rank is
    if hosts:
        os.environ["UCOMM_HOST"] = hosts[int(os.environ["UCOMM_RANK"])]
    world = ucomm.world()
    with Client(address) as connection:
        connection.send(world.rank)
        while True:
            call = connection.recv_bytes()
            try:
                function, args = pickle.loads(call)
                result = function(world.dup(), *args)
                world.barrier()  # so that no rank stops driving transfers that another needs
                reply = cloudpickle.dumps((None, result))
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            connection.send_bytes(reply)


if __name__ == "__main__":
    serve(*sys.argv[1:])
