"""Asks the loaded UCX what it is, and what it can use on this host."""

import ctypes
import os
import re
import tempfile
from typing import NamedTuple

from ucomm._util.proc_maps import mapped_libraries
from ucomm.core.ucx import loader
from ucomm.errors import ConfigError

_FIELD_FEATURES, _FEATURE_AM = 1, 1 << 6


class Ucx(NamedTuple):
    """A description of the UCX library that ranks would use."""

    version: str
    path: str
    transports: dict[str, list[str]]
    """The devices of each transport, as far as the user's settings allow them."""

    def has_module(self, name: str) -> bool:
        """Return whether UCX was built with this module, usable here or not."""
        return os.path.exists(os.path.join(os.path.dirname(self.path), f"ucx/libuct_{name}.so.0"))


def describe() -> Ucx:
    """Load UCX and describe it. Raises ConfigError if it cannot be loaded or started."""
    library = loader.load()
    library.ucp_get_version_string.restype = ctypes.c_char_p
    path = mapped_libraries("libucp")[0]
    transports: dict[str, list[str]] = {}
    for name, device in re.findall(r"resource \d+ *:.* (\w+)/(\S+)", _context_listing(library)):
        transports.setdefault(name, []).append(device)
    return Ucx(library.ucp_get_version_string().decode(), path, transports)


def _context_listing(library: ctypes.CDLL) -> str:
    """Return UCX's description of a new context, which has no worker and so opens no port."""
    version = [ctypes.c_uint() for _ in range(3)]
    library.ucp_get_version(*map(ctypes.byref, version))
    parameters = (ctypes.c_uint64 * 32)(_FIELD_FEATURES, _FEATURE_AM)  # the rest is not read
    context = ctypes.c_void_p()
    library.ucp_init_version.restype = ctypes.c_int8
    status = library.ucp_init_version(*version[:2], parameters, None, ctypes.byref(context))
    if status:
        library.ucs_status_string.restype = ctypes.c_char_p
        raise ConfigError(
            f"UCX could not start ({library.ucs_status_string(status).decode()}); "
            "check the UCX_ variables"
        )
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    with tempfile.TemporaryFile() as file:
        stream = ctypes.c_void_p(libc.fdopen(os.dup(file.fileno()), b"w"))
        library.ucp_context_print_info(context, stream)
        libc.fclose(stream)
        library.ucp_cleanup(context)
        file.seek(0)
        return file.read().decode(errors="replace")
