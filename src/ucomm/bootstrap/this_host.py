"""How this host is told from others."""

import os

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


def host_label() -> str:
    """What a report calls this host."""
    return os.environ.get(variables.HOST) or os.uname().nodename
