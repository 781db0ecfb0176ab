"""The key-value exchange of MPICH's launcher, and of ``srun --mpi=pmi2``."""

import atexit
import ctypes
import os
import select
import socket
import sys
import time
from contextlib import suppress

from ucomm.bootstrap.announcements import number
from ucomm.bootstrap.boards import KEY, NOT_ALL_CAME, Board
from ucomm.core.errors import ConfigError
from ucomm.core.mappings import mapped_libraries

_FAREWELL_SECONDS = 5.0


def _mpi_has_started() -> bool:
    for path in mapped_libraries("libmpi"):
        with suppress(OSError, AttributeError):
            flag = ctypes.c_int(0)
            ctypes.CDLL(path, mode=os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
            if flag.value:
                return True
    return False


class Pmi(Board):
    """Version 1 of the protocol, on the socket that the launcher has left open in this process.

    An MPI library may use that too, before or after ucomm.
    """

    place = "the launcher's PMI exchange"

    def __init__(self, deadline: float) -> None:
        try:
            descriptor = os.dup(number(os.environ["PMI_FD"]))
            try:
                self._socket = socket.socket(fileno=descriptor)
            except OSError:
                os.close(descriptor)
                raise
        except (OSError, OverflowError):
            raise ConfigError(
                f"its connection, PMI_FD={os.environ['PMI_FD']}, is not open in this process; "
                "a wrapper or a container may have closed it"
            ) from None
        if not _mpi_has_started():
            self._ask("init pmi_version=1 pmi_subversion=1", deadline)
            atexit.register(self._finalize, os.getpid())  # after that, MPI could not start
        self._space = self._ask("get_my_kvsname", deadline).get("kvsname", "")

    def post(self, text: str, deadline: float) -> None:
        self._ask(f"put kvsname={self._space} key={KEY} value={text}", deadline)
        self._ask("barrier_in", deadline)

    def read(self, deadline: float) -> str | None:
        self._ask("barrier_in", deadline)
        return self._ask(f"get kvsname={self._space} key={KEY}", deadline).get("value", "")

    def _finalize(self, pid: int) -> None:
        """Without this the launcher ends the job, which is right for a rank that has raised."""
        if os.getpid() == pid and not hasattr(sys, "last_value") and not _mpi_has_started():
            with suppress(ConfigError):
                self._ask("finalize", time.monotonic() + _FAREWELL_SECONDS)

    def _ask(self, command: str, deadline: float) -> dict[str, str]:
        name = command.partition(" ")[0]
        line = b""
        try:
            self._socket.sendall(f"cmd={command}\n".encode(), socket.MSG_NOSIGNAL)
            waiting = select.poll()  # a timeout on the socket would change it for MPI too
            waiting.register(self._socket, select.POLLIN)
            while not line.endswith(b"\n"):
                if not waiting.poll(max(deadline - time.monotonic(), 1) * 1000):
                    silent = f"the launcher does not answer PMI's {name}"
                    raise ConfigError(NOT_ALL_CAME if name == "barrier_in" else silent)
                if not (data := self._socket.recv(4096)):
                    raise ConfigError("the launcher has closed its PMI connection")
                line += data
        except OSError as error:
            raise ConfigError(f"its PMI connection has failed ({error.strerror})") from None
        words = line.decode(errors="replace").split()
        reply = {key: value for key, _, value in (word.partition("=") for word in words)}
        if reply.get("rc", "0") != "0":
            raise ConfigError(
                f"the launcher refused PMI's {name} ({reply.get('msg', reply['rc'])})"
            )
        return reply
