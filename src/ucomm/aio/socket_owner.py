"""Finds the owner of a TCP connection's other end, in the kernel's table of local sockets."""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ucomm._util import netlink

_SocketAddress = tuple[netlink.Address, int]

_ESTABLISHED = 1
_ALL_USERS = ["0", "0", str(2**32 - 1)]  # the uid_map of the first user namespace


def is_own_user(addresses: Sequence[tuple[str, int]]) -> bool:
    """Return whether the second end belongs to this user, in this network namespace."""
    ours, theirs = ((netlink.plain_address(ip), port) for ip, port in addresses)
    state, user, inode = netlink.tcp_socket(theirs, ours) or _scan(theirs, ours)
    # A socket that its process has closed, or not yet accepted, is listed as root's.
    return (
        state == _ESTABLISHED and inode != 0 and user == os.geteuid() and not _is_overflow_uid(user)
    )


def _scan(own: _SocketAddress, peer: _SocketAddress) -> tuple[int, int, int]:
    """Do `netlink.tcp_socket` by reading /proc, for kernels and sandboxes that lack it."""
    for table in "tcp", "tcp6":
        with suppress(OSError), open(f"/proc/thread-self/net/{table}") as rows:
            for row in map(str.split, rows):
                has_port = row[1].endswith(f":{own[1]:04X}")  # which is quicker than parsing
                if has_port and [*map(_parse_address, row[1:3])] == [own, peer]:
                    return int(row[3], 16), int(row[7]), int(row[9])
    return 0, 0, 0


def _parse_address(text: str) -> _SocketAddress:
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return netlink.plain_address(struct.pack(f"={len(words)}I", *words)), int(port, 16)


def _is_overflow_uid(user: int) -> bool:
    """Return whether this is the uid that a user namespace shows for all users outside it."""
    try:
        overflow = int(Path("/proc/sys/kernel/overflowuid").read_text())
        return user == overflow and Path("/proc/self/uid_map").read_text().split() != _ALL_USERS
    except OSError:  # a kernel without such namespaces
        return False
