"""Finds and loads UCX, and applies the settings that it reads as it loads."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator, Mapping

from ucomm._util.proc_maps import mapped_libraries
from ucomm.core.ucx import config
from ucomm.core.ucx.config import given
from ucomm.errors import ConfigError

_LIBRARIES = ("libucs.so.0", "libuct.so.0", "libucp.so.0")
OLDEST_VERSION = (1, 19)
RDMA_DEVICES = "/sys/class/infiniband"


# These are read once, as libucs loads.
_PROCESS_DEFAULTS = {
    "DEBUG_SIGNO": "0",  # UCX would swallow SIGHUP
    "HANDLE_ERRORS": "none",  # and displace faulthandler
    "LOG_FILE": "stderr",
    "MEMTYPE_CACHE": "n",
    "VFS_ENABLE": "n",
}

# Only RDMA's registration cache needs UCX to patch mmap, which takes half a second.
_WITHOUT_RDMA = {"MEM_EVENTS": "n", "MEM_MMAP_HOOK_MODE": "none"}

# Sites set these for other programs. A rank opens none of those transports, so UCX would warn.
_SHARED_MEMORY_SETTINGS = tuple(f"UCX_{kind}_" for kind in ("MM", "POSIX", "SYSV", "CMA", "KNEM"))

_environment_lock = threading.Lock()


@contextlib.contextmanager
def defaults_applied(defaults: Mapping[str, str]) -> Iterator[None]:
    """Put our defaults in the environment for UCX to read, and remove them again afterwards.

    The environment is the only way to reach every transport's settings in every UCX version. The
    user's own settings win, except for ``TLS``, since ours is derived from the user's.
    """
    with _environment_lock:
        added = [name for name in defaults if name == "TLS" or given(name) is None]
        for name in added:
            os.putenv(f"UCX_{name}", defaults[name])
        try:
            yield
        finally:
            for name in added:
                if (before := os.environ.get(f"UCX_{name}")) is None:
                    os.unsetenv(f"UCX_{name}")
                else:
                    os.putenv(f"UCX_{name}", before)


def has_rdma() -> bool:
    return os.path.isdir(RDMA_DEVICES) and bool(os.listdir(RDMA_DEVICES))


def _process_defaults() -> dict[str, str]:
    defaults = _PROCESS_DEFAULTS | ({} if has_rdma() else _WITHOUT_RDMA)
    if any(name.startswith(_SHARED_MEMORY_SETTINGS) for name in os.environ):
        defaults["WARN_UNUSED_ENV_VARS"] = "n"
    return defaults


def _loaded_copy() -> ctypes.CDLL | None:
    """Return the libucp that this process has loaded already, if any."""
    try:
        return ctypes.CDLL(_LIBRARIES[-1], mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def _library_folder() -> str:
    """Return the folder of UCX's libraries: under UCOMM_UCX_DIR, or else in its wheel."""
    prefix = os.environ.get("UCOMM_UCX_DIR")
    if prefix:
        for folder in (os.path.join(prefix, "lib"), os.path.join(prefix, "lib64"), prefix):
            if os.path.exists(os.path.join(folder, _LIBRARIES[-1])):
                return folder
        raise ConfigError(
            f"UCOMM_UCX_DIR is {prefix!r}, but there is no {_LIBRARIES[-1]} in it or in its lib "
            "folder; name the prefix that UCX was installed to"
        )
    wheel = importlib.util.find_spec("libucx")
    if wheel is None or wheel.origin is None:
        raise ConfigError("UCX was not found: pip install libucx-cu12, or set UCOMM_UCX_DIR")
    return os.path.join(os.path.dirname(wheel.origin), "lib")


@functools.cache
def load() -> ctypes.CDLL:
    """Load UCX, unless the process has it already. It must precede any compiled module's import."""
    library = _loaded_copy()
    if library is None:
        folder = _library_folder()
        config.read_files(os.path.join(folder, _LIBRARIES[0]), None)
        try:
            with defaults_applied(_process_defaults()):
                library = [ctypes.CDLL(os.path.join(folder, name)) for name in _LIBRARIES][-1]
        except OSError as error:
            raise ConfigError(f"the UCX in {folder} cannot be loaded: {error}") from None
    major, minor, release = ctypes.c_uint(), ctypes.c_uint(), ctypes.c_uint()
    library.ucp_get_version(ctypes.byref(major), ctypes.byref(minor), ctypes.byref(release))
    if (major.value, minor.value) < OLDEST_VERSION:
        raise ConfigError(
            f"UCX {major.value}.{minor.value} is loaded, but ucomm needs "
            f"{'.'.join(map(str, OLDEST_VERSION))} or later"
        )
    for path in mapped_libraries("libucs.so")[:1]:
        config.read_files(path, library)
    return library


def address_of(name: str) -> int:
    """Return the address of a UCX function, which identifies its library; 0 if it is missing."""
    function = getattr(load(), name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
