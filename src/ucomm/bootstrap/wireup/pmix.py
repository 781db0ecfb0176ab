"""A PMIx client, for the key-value exchange of Open MPI's mpiexec and of ``srun --mpi=pmix``.

Open MPI fails to initialize in a process that has already used the PMIx library. So a child process
makes the calls for the rank, unless the library is initialized already.

The server of OpenPMIx 5 answers ``PMIx_Finalize`` before it notes the call. If it is preempted in
between, it takes the child's exit for the rank's death, and a later ``MPI_Init`` hangs.
"""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ucomm._util import processes
from ucomm._util.interpreter import helper_command
from ucomm._util.proc_maps import mapped_libraries
from ucomm.bootstrap.wireup.oob import KEY, NOT_ALL_JOINED, OobExchange
from ucomm.errors import ConfigError

_STRING, _GLOBAL = 3, 3
_EMPTY_ARRAY = None, ctypes.c_size_t(0)  # an empty array


class _PmixProc(ctypes.Structure):
    """A ``pmix_proc_t``."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _PmixValue(ctypes.Structure):
    """A ``pmix_value_t`` that holds a string."""

    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p), ("rest", ctypes.c_char * 64))


def find_library() -> str | None:
    """The path of libpmix: the one that this process or its launcher has, or the system's."""
    holders = [os.getpid(), *processes.ancestors()]
    paths = [path for pid in holders for path in mapped_libraries("libpmix", pid)]
    for path in [*paths, "libpmix.so.2"]:
        with suppress(OSError):
            if hasattr(ctypes.CDLL(path), "PMIx_Init"):
                return path
    return None


class Pmix(OobExchange):
    """An exchange through the PMIx library at ``path``."""

    location = "the launcher's PMIx exchange"

    def __init__(self, path: str) -> None:
        self._path = path

    def put(self, text: str, deadline: float) -> None:
        self._exchange(text, deadline)

    def get(self, deadline: float) -> str | None:
        return self._exchange("", deadline)

    def _exchange(self, text: str, deadline: float) -> str:
        if ctypes.CDLL(self._path).PMIx_Initialized():
            return _exchange(self._path, text)
        try:
            helper = subprocess.run(
                helper_command(__name__, self._path),
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(deadline - time.monotonic(), 1),
            )
        except subprocess.TimeoutExpired:
            raise ConfigError(NOT_ALL_JOINED) from None
        if helper.returncode != 0:
            raise ConfigError(helper.stderr.strip().rpartition("\n")[2] or f"{self._path} crashed")
        return helper.stdout.rpartition("\n")[2]


def _exchange(path: str, text: str) -> str:
    """Put ``text`` on rank 0, get it on the other ranks, and return it. This is collective."""
    library = ctypes.CDLL(path, mode=os.RTLD_GLOBAL)
    library.PMIx_Error_string.restype = ctypes.c_char_p

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(library, f"PMIx_{name}")(*arguments):
            raise ConfigError(f"PMIx_{name} gave {library.PMIx_Error_string(status).decode()}")

    own = _PmixProc()
    call("Init", ctypes.byref(own), *_EMPTY_ARRAY)
    if text:
        call("Put", _GLOBAL, KEY.encode(), ctypes.byref(_PmixValue(_STRING, text.encode())))
        call("Commit")
    call("Fence", *_EMPTY_ARRAY, *_EMPTY_ARRAY)
    if not text:
        first, value = _PmixProc(own.namespace, 0), ctypes.POINTER(_PmixValue)()
        call("Get", ctypes.byref(first), KEY.encode(), *_EMPTY_ARRAY, ctypes.byref(value))
        text = value.contents.text.decode() if value.contents.type == _STRING else ""
    call("Fence", *_EMPTY_ARRAY, *_EMPTY_ARRAY)  # rank 0's data must stay until all have it
    call("Finalize", *_EMPTY_ARRAY)
    return text


def main() -> None:
    """The child process. It puts the text on its standard input, if any, and prints rank 0's."""
    try:
        print(f"\n{_exchange(sys.argv[1], sys.stdin.read())}", end="")
    except ConfigError as error:
        sys.exit(str(error))
