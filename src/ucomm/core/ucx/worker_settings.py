"""Chooses the UCX settings that a worker is created with: transports, sizes and timeouts."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping, Sequence

from ucomm._util.proc_maps import mapped_libraries
from ucomm.core.ucx import hooks, loader
from ucomm.core.ucx.config import given
from ucomm.core.ucx.tls import SHARED_MEMORY, allows, allows_shared_memory, beside_rings, narrow
from ucomm.errors import ConfigError

_RDMA_ACCESS = "/dev/infiniband"

# Long copies are much faster than UCX's default 8 KiB ones. These sizes depend on each other, so
# a user's setting of one replaces all of its group.
_TCP_SIZES = {"TCP_TX_SEG_SIZE": "262144", "TCP_RX_SEG_SIZE": "262144"}
_SHARED_MEMORY_SIZES = {"MM_SEG_SIZE": "33024", "MM_FIFO_SIZE": "64", "MM_RX_BUFS_GROW": "80"}
_LONGEST_SEGMENT = 65535  # of shared memory, whose queue holds lengths in 16 bits

_RC_SEGMENT = 8192  # UCX's default is no less
_RC_RETRIES = 7  # UCX's default, and the most that InfiniBand allows
_RC_TICK = 4.096e-6  # the seconds between them are this times a power of two


def worker_defaults(
    *,
    one_host: bool,
    loopback_only: bool,
    failure_seconds: float,
    has_rings: bool = False,
    lacking: Sequence[str] = SHARED_MEMORY,
) -> dict[str, str]:
    """Return the UCX settings for a worker. One that needs no network listens on none.

    ``has_rings`` says that ucomm's own shared memory reaches the peers on this host. ``lacking``
    names the kinds of UCX's that the worker must do without. Those are only for a worker with one
    peer, since a peer that dies as it writes to UCX's queue blocks that for all.
    """
    # With fragments on the device, UCX could take 512 MiB there for good.
    defaults = {"KEEPALIVE_INTERVAL": "1s", "RNDV_FRAG_MEM_TYPES": "host"}
    # A larger unmatched envelope would otherwise take a whole segment.
    defaults["RX_MPOOL_SIZES"] = "64,1K,2K"
    if has_rings:
        transports: str | None = beside_rings(given("TLS"), one_host=one_host)
    else:
        if "sysv" not in lacking and not _keep_segments_private():
            lacking = [*lacking, "sysv"]
        transports = narrow(given("TLS"), one_host=one_host, lacking=lacking)
    if transports:
        defaults["TLS"] = transports
    # UCX warns about settings of a transport that it does not open.
    if allows_shared_memory(transports):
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
    if not (loader.has_rdma() and os.path.isdir(_RDMA_ACCESS) and _has_rdma_module()):
        return []
    ports = []
    for device in sorted(os.listdir(loader.RDMA_DEVICES)):
        with contextlib.suppress(OSError):
            for port in sorted(os.listdir(f"{loader.RDMA_DEVICES}/{device}/ports")):
                with open(f"{loader.RDMA_DEVICES}/{device}/ports/{port}/state") as state:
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
    loader.load()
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


@functools.cache
def _keep_segments_private() -> bool:
    """Close the System V segments that UCX makes from now on to other users; False if it cannot."""
    return hooks.make_private(loader.address_of("ucs_sysv_alloc"))
