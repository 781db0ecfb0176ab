"""Identifies this host and its Linux namespaces, to decide which ranks can share memory."""

import functools
import os
from contextlib import suppress

from ucomm._util import env_vars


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


def memory_domain(identity: str) -> str:
    """The part of a `host_identity` that is equal for processes that can talk through rings.

    That takes one kernel, one IPC namespace, and one network namespace for the wake-ups.
    """
    return " ".join(identity.split(" ")[:3]) if " ipc:" in identity else machine_of(identity)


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
