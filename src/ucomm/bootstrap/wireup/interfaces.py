"""Lists this host's network interfaces, and chooses the one for a job's TCP traffic.

``UCOMM_INTERFACE`` overrides the choice. Nothing here needs a name service.
"""

import ctypes
import fnmatch
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from ucomm._util import env_vars, netlink
from ucomm.bootstrap.store.address import is_loopback
from ucomm.errors import ConfigError

_UP_AND_RUNNING = 0x1 | 0x40
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class Interface(NamedTuple):
    """One IP address of a network interface."""

    name: str
    ip: str
    is_bridge: bool = False


class _Ifaddrs(ctypes.Structure):
    """The start of a ``struct ifaddrs``."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def list_interfaces() -> list[Interface]:
    """The addresses of the interfaces that are up, except IPv6 link-local addresses."""
    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return []
    found = []
    position = first.value
    while position:
        entry = _Ifaddrs.from_address(position)
        position = entry.next
        if not entry.address or entry.flags & _UP_AND_RUNNING != _UP_AND_RUNNING:
            continue
        (family,) = struct.unpack("H", ctypes.string_at(entry.address, 2))
        if ip_bytes := _ADDRESS_BYTES.get(family):
            ip = socket.inet_ntop(family, ctypes.string_at(entry.address, ip_bytes.stop)[ip_bytes])
            name = os.fsdecode(entry.name).partition(":")[0]  # an alias is "eth0:1"
            if not ip.startswith("fe80:"):
                found.append(Interface(name, ip, os.path.isdir(f"/sys/class/net/{name}/bridge")))
    libc.freeifaddrs(first)
    return found


def advertised_ips() -> list[str]:
    """The addresses at which other hosts may reach this one, the most likely first.

    If ``UCX_NET_DEVICES``, or else ``UCOMM_INTERFACE``, selects interfaces, only theirs count.
    """
    interfaces = sorted(list_interfaces(), key=lambda each: (each.is_bridge, ":" in each.ip))
    allowed = _allowed_for_ucx(interfaces) or interfaces
    ips = (each.ip for each in _requested(allowed) or allowed)
    return list(dict.fromkeys(ip for ip in ips if not is_loopback(ip)))


def ips_behind(resolved: list[str]) -> list[str]:
    """The addresses at which clients of this host's name may arrive, given what it resolves to.

    It may lead to loopback here, or to an address that only forwards to this host. Other hosts can
    then arrive at any.
    """
    own = [each.ip for each in list_interfaces() if not is_loopback(each.ip)]
    return resolved + own if set(resolved).isdisjoint(own) else resolved


def choose(own_ip: str, remote_ip: str) -> Interface | None:
    """Choose the interface for a rank's TCP traffic; None leaves the choice to UCX.

    ``own_ip`` is the rank's end of its connection to the store, which is known to work. If that is
    on loopback, the route to ``remote_ip``, an address of another host in the job, decides instead.
    """
    interfaces = sorted(list_interfaces(), key=lambda each: ":" in each.ip)
    if setting := os.environ.get(env_vars.INTERFACE, "").strip():
        if requested := _requested(interfaces):
            return requested[0]
        present = ", ".join(f"{each.name} ({each.ip})" for each in interfaces)
        raise ConfigError(
            f"{env_vars.INTERFACE}={setting} matches no interface of host "
            f"{os.uname().nodename}, which has {present}"
        )
    if is_loopback(own_ip):
        own_ip = own_ip_towards(remote_ip)
    found = for_connection(own_ip, remote_ip) if own_ip else None
    return None if found is None or found.name == "lo" else found


def for_connection(own_ip: str, peer_ip: str) -> Interface | None:
    """The interface of a connection between two addresses; None if UCX could not use it."""
    interfaces = sorted(list_interfaces(), key=lambda each: ":" in each.ip)
    own = netlink.plain_address(own_ip)
    for each in interfaces:
        if each.name != "lo" and netlink.plain_address(each.ip) == own:
            return each
    # A routed host may keep its address on "lo", which UCX offers to no other host.
    name = netlink.interface_towards(netlink.plain_address(peer_ip)) if peer_ip else ""
    return next((each for each in interfaces if each.name == name), None)


def _allowed_for_ucx(interfaces: list[Interface]) -> list[Interface]:
    """The interfaces that ``UCX_NET_DEVICES`` lists, or after a ``^`` does not list."""
    setting = os.environ.get("UCX_NET_DEVICES", "").strip()
    names = setting.removeprefix("^").split(",")
    return [each for each in interfaces if (each.name in names) != setting.startswith("^")]


def _requested(interfaces: list[Interface]) -> list[Interface]:
    """The interfaces that match ``UCOMM_INTERFACE``'s names, patterns and subnets, in order."""
    items = os.environ.get(env_vars.INTERFACE, "").replace(",", " ").split()
    return [each for item in items for each in interfaces if _matches(each, item)]


def _matches(interface: Interface, item: str) -> bool:
    try:
        return ipaddress.ip_address(interface.ip) in ipaddress.ip_network(item, strict=False)
    except ValueError:
        return fnmatch.fnmatchcase(interface.name, item)


def own_ip_towards(ip: str) -> str:
    """The source address that this host would use to reach ``ip``; empty if there is no route."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))  # which only looks up the route, and sends nothing
        return str(probe.getsockname()[0])
    return ""
