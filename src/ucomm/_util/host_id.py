"""Identifies this host and its Linux namespaces, to decide which ranks can share memory."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ucomm._util import env_vars

_ROOT_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's fixed number for its own namespace


def host_identity() -> str:
    """A string that is equal for processes that can share memory and wake each other.

    It consists of the kernel's boot id, the IPC, network and pid namespaces, and ``UCOMM_HOST``. So
    containers on one machine may count as separate hosts. No name service is asked.
    """
    try:
        parts = [_boot_id()]
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("ipc", "net", "pid")]
    except OSError:
        parts = [os.uname().nodename]
    return " ".join([*parts, os.environ.get(env_vars.HOST, "")])


def machine_of(identity: str) -> str:
    """The part of a `host_identity` that is equal for all processes of one running kernel."""
    return identity.partition(" ")[0]


def share_ipc_across_net_namespaces(identities: Iterable[str]) -> bool:
    """Whether two of these hosts share an IPC namespace, but not a network namespace.

    They can then share memory, but cannot reach each other's abstract Unix sockets.
    """
    return bool(_share_ipc_across("net:", identities))


def share_ipc_across_pid_namespaces(identities: Sequence[str]) -> list[int]:
    """The indices of the hosts that share an IPC namespace with one in another pid namespace.

    UCX would use System V memory between them, and then fail to look up the other's process.
    """
    return _share_ipc_across("pid:", identities)


def _share_ipc_across(kind: str, identities: Iterable[str]) -> list[int]:
    spaces = {
        host: (tuple(parts[:2]), namespace)  # the kernel and its IPC namespace come first
        for host, parts in enumerate(map(str.split, identities))
        for namespace in parts[2:4]
        if namespace.startswith(kind)
    }
    counts = Counter(memory for memory, _ in set(spaces.values()))
    return [host for host, (memory, _) in spaces.items() if counts[memory] > 1]


def is_in_pid_namespace() -> bool:
    """Whether this process is in a pid namespace below the machine's, as in a container."""
    return any(
        part.startswith("pid:") and part != _ROOT_PID_NAMESPACE for part in host_identity().split()
    )


def host_label() -> str:
    """The name of this host in reports: ``UCOMM_HOST``, or else its host name."""
    return os.environ.get(env_vars.HOST) or os.uname().nodename


@functools.cache
def clock_name() -> str:
    """A string that is equal for processes whose monotonic clocks agree.

    Those are the processes of one running kernel that have the same time namespace offsets.
    """
    try:
        name = _boot_id()
    except OSError:
        return os.urandom(16).hex()
    with suppress(OSError), open("/proc/self/timens_offsets") as file:
        name += f" {file.read()}"
    return " ".join(name.split())


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
