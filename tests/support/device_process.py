"""One process with a CUDA driver, which runs test functions that need no communicator.

The driver is the simulated one, unless UCOMM_TEST_HARDWARE is 1.
"""

import faulthandler
import os
import pickle
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from support import simulator
from support.jobs import LIMIT, TESTS, clean_environment

ON_HARDWARE = os.environ.get("UCOMM_TEST_HARDWARE") == "1"


def device_environment():
    """What a process needs beyond `clean_environment` to have devices and array libraries."""
    added = {"UCOMM_CACHE_DIR": str(TESTS.parent / "build/kernel-cache")}
    if ON_HARDWARE:
        return added | {"UCOMM_TEST_HARDWARE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    path = os.pathsep.join(map(str, [TESTS, TESTS / "gpu/stand_ins"]))
    return added | simulator.environment() | {"PYTHONPATH": path}


class DeviceProcess:
    def __init__(self):
        self._process = None

    def _start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=clean_environment(**device_environment()),
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def run(self, function, *args):
        """Call the function there. After a failure, the next call gets a new process."""
        if self._process is None:
            self._start()
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        try:
            self._connection.send_bytes(cloudpickle.dumps((function, args)))
            assert self._connection.poll(LIMIT), "the device process hangs"
            failure = self._connection.recv()
            if failure:
                raise AssertionError(failure)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._process is not None:
            self._connection.close()
            self._process.kill()
            self._process.wait()
            self._process = None


def serve(descriptor):
    faulthandler.enable()
    with Connection(int(descriptor)) as connection:
        while True:
            call = connection.recv_bytes()
            try:
                function, args = pickle.loads(call)
                function(*args)
                connection.send(None)
            except BaseException:
                connection.send(traceback.format_exc())


if __name__ == "__main__":
    serve(sys.argv[1])
