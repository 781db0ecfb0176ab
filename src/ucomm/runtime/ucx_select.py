"""Chooses a rank's transports and network interface, from where the job's ranks are."""

import os

from ucomm._util import env_vars
from ucomm._util.format import log_info, warn
from ucomm._util.host_id import is_in_pid_namespace
from ucomm.bootstrap.store.address import format_address, is_loopback, is_wildcard, listen
from ucomm.bootstrap.store.client import Store
from ucomm.core.ucx import config, resource_limits, tls, worker_settings
from ucomm.errors import ConfigError
from ucomm.runtime.rendezvous import JobMap


def choose(
    store: Store | None, job_map: JobMap, rank: int, failure_seconds: float
) -> tuple[str, dict[str, str]]:
    """Return the rank's IP address, which is empty if it uses no network, and its UCX settings."""
    lacking = _unusable_memory(job_map, job_map.hosts[rank])
    _report_shortage(job_map, rank, lacking)
    ip, distant_ip = _network_ends(store, job_map)
    settings = worker_settings.worker_defaults(
        one_host=not ip,
        loopback_only=not distant_ip,
        failure_seconds=failure_seconds,
        lacking=lacking,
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


def _unusable_memory(job_map: JobMap, host: int) -> list[str]:
    """The kinds of shared memory that UCX must not use on a host."""
    lacking = job_map.lacking[host]
    # A job that is yet to connect may be in a container that shares this one's System V memory.
    may_share_ipc = bool(os.environ.get(env_vars.REACHABLE_AT)) and is_in_pid_namespace()
    if host in job_map.without_system_v or (may_share_ipc and not lacking):
        return list(dict.fromkeys(["sysv", *lacking]))
    return lacking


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


def _report_shortage(job_map: JobMap, rank: int, lacking: list[str]) -> None:
    """Raise or warn if the host is short of shared memory.

    One rank warns for its host. If only /dev/shm is short, nothing is lost.
    """
    host = job_map.hosts[rank]
    short, ranks = job_map.lacking[host], job_map.hosts.count(host)
    chosen = config.given("TLS")
    usable = set((chosen or "").split(",")) - {"self", "cma", *short}
    if len(short) == 2:
        usable -= {"sm", "shm", "mm"}
    if ranks > 1 and short and not usable:
        raise ConfigError(
            f"UCX_TLS={chosen} allows only shared memory, which this host is short of. "
            f"{resource_limits.shared_memory_remedy(ranks)}"
        )
    is_affected = short and "sysv" in lacking and tls.allows(chosen, "sysv")
    if ranks > 1 and rank == job_map.hosts.index(host) and is_affected:
        route = "the network stack, which is slower" if "posix" in lacking else "/dev/shm"
        warn(
            f"the host of rank {rank} is short of shared memory, so its {ranks} ranks talk "
            f"through {route}. {resource_limits.shared_memory_remedy(ranks)}"
        )
