"""Finds and loads UCX, and holds the settings that ucomm runs it with."""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from ucomm._util.proc_maps import mapped_libraries
from ucomm.core.ucx import config, private_segments
from ucomm.core.ucx.config import given
from ucomm.core.ucx.tls import SHARED_MEMORY, allows, narrow
from ucomm.errors import ConfigError

_LIBRARIES = ("libucs.so.0", "libuct.so.0", "libucp.so.0")
OLDEST_VERSION = (1, 19)
_RDMA_DEVICES = "/sys/class/infiniband"
_RDMA_ACCESS = "/dev/infiniband"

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

# Long copies are much faster than UCX's default 8 KiB ones. These sizes depend on each other, so
# a user's setting of one replaces all of its group.
_TCP_SIZES = {"TCP_TX_SEG_SIZE": "262144", "TCP_RX_SEG_SIZE": "262144"}
_SHARED_MEMORY_SIZES = {"MM_SEG_SIZE": "33024", "MM_FIFO_SIZE": "64", "MM_RX_BUFS_GROW": "80"}
_LONGEST_SEGMENT = 65535  # of shared memory, whose queue holds lengths in 16 bits

_RC_SEGMENT = 8192  # UCX's default is no less
_RC_RETRIES = 7  # UCX's default, and the most that InfiniBand allows
_RC_TICK = 4.096e-6  # the seconds between them are this times a power of two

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


def worker_defaults(
    *, one_host: bool, loopback_only: bool, failure_seconds: float, lacking: Sequence[str] = ()
) -> dict[str, str]:
    """Return the UCX settings for a rank's worker. A job that needs no network listens on none.

    ``lacking`` names the kinds of shared memory that the worker must do without.
    """
    # With fragments on the device, UCX could take 512 MiB there for good.
    defaults = {"KEEPALIVE_INTERVAL": "1s", "RNDV_FRAG_MEM_TYPES": "host"}
    # A larger unmatched envelope would otherwise take a whole segment.
    defaults["RX_MPOOL_SIZES"] = "64,1K,2K"
    if not _keep_segments_private():
        lacking = [*lacking, "sysv"]
    if transports := narrow(given("TLS"), one_host=one_host, lacking=lacking):
        defaults["TLS"] = transports
    # UCX warns about settings of a transport that it does not open.
    if any(allows(transports, kind) for kind in SHARED_MEMORY):
        _require_short_segments()
        defaults["MM_ERROR_HANDLING"] = "y"  # or endpoints that report failures cannot use it
        defaults |= _unless_set(_SHARED_MEMORY_SIZES, "MM_", "SYSV_", "POSIX_")
    uses_rdma = not (one_host or loopback_only) and _is_rdma_allowed(transports)
    if uses_rdma:
        defaults |= _rdma_timeouts(transports, failure_seconds)
    if allows(transports, "tcp"):
        defaults |= _unless_set(_TCP_SIZES, "TCP_")
        defaults["TCP_CONN_NB"] = "y"  # or a silent host would hold the engine's lock for minutes
        defaults |= _unless_set(_tcp_keepalive(failure_seconds), "TCP_")
        if not (one_host or uses_rdma):
            # The kernel would retransmit UCX's probes for a quarter of an hour, and send none of
            # its own meanwhile. The store reports dead peers anyway.
            defaults["KEEPALIVE_INTERVAL"] = "inf"
        if one_host or loopback_only:
            defaults["NET_DEVICES"] = "lo"
    return defaults


def interface_defaults(name: str, *, is_bridge: bool, is_ipv6: bool) -> dict[str, str]:
    """Return the settings that restrict TCP to one interface, but allow all RDMA devices."""
    defaults = {"NET_DEVICES": ",".join([name, *_rdma_ports()])}
    if is_bridge:
        defaults["TCP_BRIDGE_ENABLE"] = "y"
    if is_ipv6:
        defaults["TCP_AF_PRIO"] = "inet6,inet"
    return defaults


def wants_rma(settings: Mapping[str, str]) -> bool:
    """Whether a worker with these settings should enable UCP_FEATURE_RMA.

    That also enables UCX's software emulation of put, which writes to any address that it is sent.
    So it is only for a worker that uses RDMA and does not listen on TCP.
    """
    return "RC_TIMEOUT" in settings and not allows(settings.get("TLS"), "tcp")


def rc_segment_size() -> int:
    """Return the bytes that InfiniBand's RC and DC send in one piece; 0 if the user has set it."""
    prefixes = "", "IB_", "RC_", "RC_VERBS_", "RC_MLX5_", "DC_", "DC_MLX5_"
    names = [f"{prefix}{field}" for prefix in prefixes for field in ("SEG_SIZE", "TM_ENABLE")]
    return 0 if any(given(name) is not None for name in names) else _RC_SEGMENT


def _rdma_ports() -> list[str]:
    """Return the active RDMA ports, if this UCX can use them. It warns if given any other."""
    if not (_has_rdma() and os.path.isdir(_RDMA_ACCESS) and _has_rdma_module()):
        return []
    ports = []
    for device in sorted(os.listdir(_RDMA_DEVICES)):
        with contextlib.suppress(OSError):
            for port in sorted(os.listdir(f"{_RDMA_DEVICES}/{device}/ports")):
                with open(f"{_RDMA_DEVICES}/{device}/ports/{port}/state") as state:
                    if "ACTIVE" in state.read():
                        ports.append(f"{device}:{port}")
    return ports


def _is_rdma_allowed(transports: str | None) -> bool:
    """Whether the user's settings leave UCX a port that it can use."""
    devices = given("NET_DEVICES") or "all"
    names = devices.removeprefix("^").split(",")
    return any(allows(transports, kind) for kind in ("rc", "ud")) and any(
        devices == "all"
        or devices.startswith("^") != (port in names or port.split(":")[0] in names)
        for port in _rdma_ports()
    )


def _rdma_timeouts(transports: str | None, failure_seconds: float) -> dict[str, str]:
    """Return RDMA timeouts that outlast any outage shorter than ``failure_seconds``.

    They are never below UCX's own defaults.
    """
    timeouts = {"UD_TIMEOUT": f"{max(failure_seconds, 30):g}s"}  # RC connects by way of UD
    if allows(transports, "rc"):
        ticks = max(failure_seconds / _RC_RETRIES, 1) / _RC_TICK
        timeouts["RC_TIMEOUT"] = f"{_RC_TICK * 2 ** math.ceil(math.log2(ticks)):.4g}s"
    return timeouts


def _has_rdma_module() -> bool:
    """Whether the loaded UCX has its InfiniBand module."""
    load()
    folders = [os.path.dirname(path) + "/ucx" for path in mapped_libraries("libuct.so")]
    folders.append(given("MODULE_DIR") or folders[0])
    return any(os.path.exists(f"{folder}/libuct_ib.so.0") for folder in folders)


def _tcp_keepalive(failure_seconds: float) -> dict[str, str]:
    """Return keepalive settings that outlast any outage shorter than ``failure_seconds``.

    They add a margin, so that the store reports a failed rank before TCP does.
    """
    interval = math.ceil(failure_seconds / 10)
    count = math.ceil(failure_seconds / interval) + 2
    pause = f"{interval}s"
    return {"TCP_KEEPIDLE": pause, "TCP_KEEPINTVL": pause, "TCP_KEEPCNT": str(count)}


def _require_short_segments() -> None:
    """Reject a shared-memory segment size that UCX accepts, but then loses messages with."""
    for name in (f"{prefix}SEG_SIZE" for prefix in ("", "MM_", "SYSV_", "POSIX_")):
        text = (given(name) or "").strip().lower().removesuffix("b")
        scale = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}.get(text[-1:], 1)
        digits = text.rstrip("kmg ")
        if digits.isdecimal() and int(digits) * scale > _LONGEST_SEGMENT:
            raise ConfigError(
                f"UCX_{name} is {given(name)}, but UCX's shared memory works only with segments "
                f"of up to {_LONGEST_SEGMENT} bytes"
            )


def _unless_set(group: dict[str, str], *prefixes: str) -> dict[str, str]:
    """Return a group of related settings, or none if the user has set any under these prefixes."""
    fields = [name.partition("_")[2] for name in group]
    names = [prefix + field for prefix in ("", *prefixes) for field in fields]
    return {} if any(given(name) is not None for name in names) else group


def _has_rdma() -> bool:
    return os.path.isdir(_RDMA_DEVICES) and bool(os.listdir(_RDMA_DEVICES))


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
            with defaults_applied(_PROCESS_DEFAULTS | ({} if _has_rdma() else _WITHOUT_RDMA)):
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


@functools.cache
def _keep_segments_private() -> bool:
    """Close the System V segments that UCX makes from now on to other users; False if it cannot."""
    return private_segments.make_private(address_of("ucs_sysv_alloc"))


def address_of(name: str) -> int:
    """Return the address of a UCX function, which identifies its library; 0 if it is missing."""
    function = getattr(load(), name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0
