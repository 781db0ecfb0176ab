"""Finds which of its host's IP addresses a store can be reached at from this host."""

from ucomm._util.auth import token_key
from ucomm._util.timeouts import deadline_after
from ucomm.bootstrap.store.address import format_address, resolve
from ucomm.bootstrap.store.connection import Connection
from ucomm.errors import ConfigError, TransportError

# An address that drops packets must not delay the next by much, but a busy store gets its time.
_ROUND_SECONDS = (2.0, 30.0)


def first_reachable(ips: list[str], port: int, token: str) -> str:
    """Return the first address at which a store proves that it holds the token.

    The proof matters because a private address may lead to another machine from here. Raises
    TransportError if there is none.
    """
    key = token_key(token)
    untried = [format_address(ip, port) for ip in ips]
    problems: dict[str, str] = {}
    for seconds in _ROUND_SECONDS:
        addresses, untried = untried, []
        for address in addresses:
            connection = Connection()
            try:
                connection.open(*resolve(address)[0], key, deadline_after(seconds))
            except (TimeoutError, ConnectionResetError):
                problems[address] = "no answer"
                untried.append(address)
            except (OSError, ConfigError) as error:
                problems[address] = getattr(error, "strerror", None) or str(error)
            else:
                return address
            finally:
                connection.close()
    tried = ", ".join(f"{address} ({problem})" for address, problem in problems.items())
    raise TransportError(f"cannot reach the job's store at {tried}; is a firewall in the way?")
