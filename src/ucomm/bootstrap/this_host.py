"""How this host is told from others."""

import os
from collections.abc import Iterable

from ucomm.bootstrap import variables


def host_identity() -> str:
    """Equal for processes that can share memory and wake each other. Needs no name service."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            marks = [file.read().strip()]
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("ipc", "net", "pid")]
    except OSError:
        marks = [os.uname().nodename]
    return " ".join([*marks, os.environ.get(variables.HOST, "")])


def share_memory_only(identities: Iterable[str]) -> bool:
    """Whether two of these hosts have their shared memory in common, but not their Unix sockets."""
    networks: dict[tuple[str, str], str] = {}
    for identity in identities:
        match identity.split():
            case [boot, memory, network, *_] if network.startswith("net:"):
                if networks.setdefault((boot, memory), network) != network:
                    return True
    return False


def host_label() -> str:
    """What a report calls this host."""
    return os.environ.get(variables.HOST) or os.uname().nodename
