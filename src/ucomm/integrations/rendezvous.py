"""Places a job's store, for ranks that another system has started and lets talk to each other."""

from collections.abc import Sequence

from ucomm._util.host_id import host_identity
from ucomm.bootstrap.store.address import LOOPBACK, format_address, is_loopback, resolve
from ucomm.bootstrap.store.daemon import start_store_process
from ucomm.bootstrap.wireup import interfaces


def whereabouts(known_host: str | None) -> tuple[str, str]:
    """This rank's host, and its address on the way to a host that all ranks reach, if any."""
    ip = None if known_host is None else resolve(format_address(known_host, 0))[0][1][0]
    return host_identity(), _own_ip_towards(ip)


def open_store(ranks: Sequence[tuple[str, str]], token: str) -> str:
    """On rank 0, given everybody's whereabouts: start the store, and return its address.

    Rank 0's own address may be loopback, so the way to another host decides.
    """
    own_host, own_ip = ranks[0]
    elsewhere = [ip for host, ip in ranks if host != own_host]
    distant = next((ip for ip in elsewhere if not is_loopback(ip)), own_ip)
    ip = _own_ip_towards(distant) if elsewhere else LOOPBACK
    return start_store_process(format_address(ip, 0), token)


def _own_ip_towards(ip: str | None) -> str:
    if ip is not None and is_loopback(ip):
        return LOOPBACK
    chosen = None if ip is None else interfaces.choose(LOOPBACK, ip)
    return chosen.ip if chosen else [*interfaces.advertised_ips(), LOOPBACK][0]
