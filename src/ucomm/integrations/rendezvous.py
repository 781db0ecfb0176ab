"""Chooses the address of a job's store, when Dask or PyTorch has started the ranks."""

from collections.abc import Sequence

from ucomm._util.host_id import host_identity
from ucomm.bootstrap.store.address import LOOPBACK, format_address, is_loopback, resolve
from ucomm.bootstrap.store.daemon import start_store_process
from ucomm.bootstrap.wireup import interfaces


def locate(known_host: str | None) -> tuple[str, str]:
    """Return this host's identity, and its IP address on the route to a host that all reach."""
    ip = None if known_host is None else resolve(format_address(known_host, 0))[0][1][0]
    return host_identity(), _own_ip_towards(ip)


def open_store(ranks: Sequence[tuple[str, str]], token: str) -> str:
    """Start the store on rank 0, given each rank's `locate`, and return its address.

    Rank 0's own address may be loopback, so the route to another rank's host decides.
    """
    own_host, own_ip = ranks[0]
    other_ips = [ip for host, ip in ranks if host != own_host]
    remote_ip = next((ip for ip in other_ips if not is_loopback(ip)), own_ip)
    ip = _own_ip_towards(remote_ip) if other_ips else LOOPBACK
    return start_store_process(format_address(ip, 0), token)


def _own_ip_towards(ip: str | None) -> str:
    if ip is not None and is_loopback(ip):
        return LOOPBACK
    chosen = None if ip is None else interfaces.choose(LOOPBACK, ip)
    allowed = [*interfaces.advertised_ips(), LOOPBACK]
    return chosen.ip if chosen and chosen.ip in allowed else allowed[0]
