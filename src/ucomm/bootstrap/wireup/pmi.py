"""A PMI-1 client, for the key-value exchange of MPICH's Hydra and of ``srun --mpi=pmi2``."""

import atexit
import ctypes
import fcntl
import os
import select
import socket
import time
from contextlib import suppress

from ucomm._util.format import parse_natural
from ucomm._util.interpreter import uncaught_exception
from ucomm._util.proc_maps import mapped_libraries
from ucomm.bootstrap.wireup.launcher_env import PMI
from ucomm.bootstrap.wireup.oob import KEY, NOT_ALL_JOINED, OobExchange
from ucomm.errors import ConfigError

_FINALIZE_SECONDS = 5.0

# Descriptor 3 closes when the rank exits. The round trip lets Hydra forward its output first.
_ABORT_AFTER_EXIT = "read end <&3; echo cmd=get_my_kvsname; read reply; echo cmd=abort exitcode=1"


def _mpi_has_started() -> bool:
    """Whether an MPI library in this process has been initialized, and so owns the PMI session."""
    for path in mapped_libraries("libmpi"):
        with suppress(OSError, AttributeError):
            flag = ctypes.c_int(0)
            ctypes.CDLL(path, mode=os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
            if flag.value:
                return True
    return False


class Pmi(OobExchange):
    """An exchange by the PMI-1 wire protocol, on the socket that the launcher passes as PMI_FD.

    An MPI library in this process may use the same socket, before or after ucomm.
    """

    location = "the launcher's PMI exchange"

    def __init__(self, deadline: float) -> None:
        try:
            descriptor = os.dup(parse_natural(os.environ["PMI_FD"]))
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
            self._request("init pmi_version=1 pmi_subversion=1", deadline)
            atexit.register(self._finalize, os.getpid())  # after that, MPI could not start
        self._kvs_name = self._request("get_my_kvsname", deadline).get("kvsname", "")

    def put(self, text: str, deadline: float) -> None:
        self._request(f"put kvsname={self._kvs_name} key={KEY} value={text}", deadline)
        self._request("barrier_in", deadline)

    def get(self, deadline: float) -> str | None:
        self._request("barrier_in", deadline)
        return self._request(f"get kvsname={self._kvs_name} key={KEY}", deadline).get("value", "")

    def _finalize(self, pid: int) -> None:
        """At exit: end the PMI session, or abort the job if the rank ends with an exception."""
        if os.getpid() != pid or _mpi_has_started():
            return
        with suppress(ConfigError, OSError):
            if uncaught_exception() is None:
                self._request("finalize", time.monotonic() + _FINALIZE_SECONDS)
            elif PMI.local_size in os.environ:  # which srun does not set
                self._abort_after_exit()

    def _abort_after_exit(self) -> None:
        """Start a child process that sends PMI's abort once this rank has exited.

        Hydra needs the abort, because it ends no other rank if it reaps this one before it sees its
        socket close. Sending it later lets the rank's other exit handlers run.
        """
        end, _open_until_exit = os.pipe()
        end = fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 4)  # it may have been 0 or 1
        sources = self._socket.fileno(), self._socket.fileno(), end
        actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(sources, (0, 1, 3), strict=True)]
        os.posix_spawn("/bin/sh", ["sh", "-c", _ABORT_AFTER_EXIT], {}, file_actions=actions)

    def _request(self, command: str, deadline: float) -> dict[str, str]:
        """Send one PMI command, and return the fields of its reply."""
        name = command.partition(" ")[0]
        line = b""
        try:
            self._socket.sendall(f"cmd={command}\n".encode(), socket.MSG_NOSIGNAL)
            waiting = select.poll()  # a timeout on the socket would change it for MPI too
            waiting.register(self._socket, select.POLLIN)
            while not line.endswith(b"\n"):
                if not waiting.poll(max(deadline - time.monotonic(), 1) * 1000):
                    silent = f"the launcher does not answer PMI's {name}"
                    raise ConfigError(NOT_ALL_JOINED if name == "barrier_in" else silent)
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
