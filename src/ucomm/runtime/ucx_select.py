"""Chooses a rank's transports and network interface, from where the job's ranks are."""

import os

from ucomm._util import env_vars
from ucomm._util.format import log_info, warn
from ucomm.bootstrap.store.address import format_address, is_loopback, is_wildcard, listen
from ucomm.bootstrap.store.client import Store
from ucomm.core.ucx import config, resource_limits, tls, worker_settings
from ucomm.errors import ConfigError
from ucomm.runtime.rendezvous import JobMap


def choose(
    store: Store | None, job_map: JobMap, rank: int, failure_seconds: float
) -> tuple[str, dict[str, str]]:
    """Return the rank's IP address, which is empty if it uses no network, and its UCX settings."""
    has_rings = job_map.has_rings(rank)
    if not has_rings:
        _report_shortage(job_map, rank)
    ip, distant_ip = _network_ends(store, job_map)
    settings = worker_settings.worker_defaults(
        one_host=not ip,
        loopback_only=not distant_ip,
        failure_seconds=failure_seconds,
        has_rings=has_rings,
    )
    if ip:
        ip, chosen = _choose_interface(rank, ip, distant_ip, settings)
        settings |= chosen
    return ip, settings


def interface_with(ip: str) -> str:
    """The interface that has an address from `choose`; empty if no network's has it."""
    if not ip or is_loopback(ip):
        return "lo"
    from ucomm.bootstrap.wireup import interfaces

    found = interfaces.for_connection(ip, "")
    return "" if found is None else found.name


def _network_ends(store: Store | None, job_map: JobMap) -> tuple[str, str]:
    """This rank's address, if it uses a network; and one beyond loopback, if there is any."""
    if store is not None and len(job_map.oversubscribed) > 1:
        return store.local_ip, job_map.distant_ip
    if not (host := os.environ.get(env_vars.REACHABLE_AT, "").strip()):
        return "", ""
    try:
        with listen(format_address(host, 0)) as trial:
            ip = trial.getsockname()[0]
    except ConfigError:
        ip = "::"
    if is_wildcard(ip):
        raise ConfigError(f"{env_vars.REACHABLE_AT}={host!r} is not an address of this host")
    return ip, "" if is_loopback(ip) else ip


def _choose_interface(
    rank: int, own_ip: str, distant_ip: str, settings: dict[str, str]
) -> tuple[str, dict[str, str]]:
    """Return the IP address and the settings of the one interface to use.

    Left alone, UCX would also try interfaces that lead nowhere.
    """
    if not (distant_ip or os.environ.get(env_vars.INTERFACE)):
        return own_ip, {}
    from ucomm.bootstrap.wireup import interfaces

    chosen = interfaces.choose(own_ip, distant_ip)
    uses_tcp = "TCP_CONN_NB" in settings
    if chosen is None or not uses_tcp or config.given("NET_DEVICES") is not None:
        return own_ip if chosen is None else chosen.ip, {}
    log_info(
        f"rank {rank} on host {os.uname().nodename} uses interface {chosen.name} ({chosen.ip})"
    )
    return chosen.ip, worker_settings.interface_defaults(
        chosen.name, is_bridge=chosen.is_bridge, is_ipv6=":" in chosen.ip
    )


def _report_shortage(job_map: JobMap, rank: int) -> None:
    """Raise or warn if the user's settings allow the shared memory that a host lacks.

    One rank warns for its host.
    """
    host = job_map.hosts[rank]
    ranks, chosen = job_map.hosts.count(host), config.given("TLS")
    if ranks == 1 or not tls.allows_shared_memory(chosen):
        return
    if not tls.allows_network(chosen):
        raise ConfigError(
            f"UCX_TLS={chosen} allows only shared memory, which this host is short of. "
            f"{resource_limits.SHARED_MEMORY_REMEDY}"
        )
    if rank == job_map.hosts.index(host):
        warn(
            f"the host of rank {rank} is short of shared memory, so its {ranks} ranks talk "
            f"through the network stack, which is slower. {resource_limits.SHARED_MEMORY_REMEDY}"
        )
