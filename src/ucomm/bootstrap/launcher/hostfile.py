"""Parses host lists and hostfiles of MPIs and batch systems, and maps ranks to hosts."""

import ipaddress
import itertools
import json
import math
import os
import re

from ucomm._util.format import parse_natural
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS, Host
from ucomm.bootstrap.store.address import is_loopback
from ucomm.bootstrap.wireup.interfaces import list_interfaces
from ucomm.errors import ConfigError

_MAX_BYTES = 16 << 20
_MAX_HOSTS = 1 << 20
_QUOTED_CHARACTERS = 100
_FORMS = "write 'host', 'host:4' or 'host slots=4'"
_USER = re.compile(r"\w[\w.@\\$-]*")
_NAME = re.compile(r"\w[\w.-]*")
_RANGES = re.compile(r"\[([\d,-]+)\]")  # as in Slurm's node[01-04,07]
# A comma outside brackets, or a space before another host: a word that is no count or setting
_SEPARATOR = re.compile(r",(?![^\[\],]*(?:,[\d-]*)*\])| (?![+-]?\d+(?:[ ,]|$)|[\w-]+=)")
_SGE_COLUMNS = re.compile(r"(?<=\d) (?:\S+@\S+(?: \S+)?|\S+ (?:UNDEFINED|<NULL>))$")  # queue, CPUs
_SETTINGS = {
    **dict.fromkeys(["slots", "slot", "count", "cpu", "cpus"], "slots"),
    **dict.fromkeys(["max_slots", "slots_max", "max_count", "max_cpu"], "max_slots"),
    **dict.fromkeys(["user", "username", "user_name"], "user"),
}
_UNSUPPORTED_SETTINGS = {
    "binding": "use --bind",
    "ifhn": "use --interface",
    "port": "put it in ~/.ssh/config, or use --ssh 'ssh -p PORT'",
}


def parse_hosts(text: str) -> list[Host]:
    """Read a list such as ``a:4,b:4``, ``node[1-4]:2`` or ``a 4 b 4``. Raises ConfigError."""
    hosts: list[Host] = []
    for item in _split_entries(_tidy(text)):
        try:
            _add_hosts(hosts, item)
        except ValueError as error:
            raise ConfigError(f"bad host {_quote(item)}: {error}") from None
    if not hosts:
        raise ConfigError("the list of hosts is empty")
    return hosts


def read_lines(path: str, kind: str) -> list[str]:
    """The lines of a text file, which errors call a ``kind``. Raises ConfigError."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {kind} {path!r}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{kind} {path!r} is larger than {_MAX_BYTES >> 20} MiB")
    text = data.decode(json.detect_encoding(data), errors="replace")
    return [line.lstrip("\ufeff") for line in re.split(r"\r\n?|\n", text)]


def read_hostfile(path: str) -> list[Host]:
    """Read a file with a host on each line. Raises ConfigError."""
    hosts: list[Host] = []
    for number, line in enumerate(read_lines(path, "hostfile"), 1):
        if entry := _tidy(line.partition("#")[0]):
            # Only Slurm's lists have several hosts on a line. "a,4" must not be read as two.
            items = _split_entries(entry) if _RANGES.search(entry) else [entry]
            try:
                for item in items:
                    _add_hosts(hosts, _SGE_COLUMNS.sub("", item))
            except ValueError as error:
                raise ConfigError(f"{path}, line {number}: {_quote(line)}: {error}") from None
    if not hosts:
        raise ConfigError(f"hostfile {path!r} names no host")
    return hosts


def map_ranks(hosts: list[Host], size: int) -> dict[str, list[int]]:
    """Map ranks to hosts by slot, and return the ranks of each host that gets any.

    Ranks beyond the slots are spread in proportion to the slots, up to each host's ``max_slots``.
    """
    counts, left = [0] * len(hosts), size
    for index, host in enumerate(hosts):
        counts[index] = min(host.slots, left)
        left -= counts[index]
    while left:
        not_full = [i for i, host in enumerate(hosts) if host.slots and counts[i] < host.max_slots]
        if not not_full:
            raise ConfigError(f"the hosts have room for only {size - left} of {size} ranks")
        total = sum(hosts[index].slots for index in not_full)
        for index in not_full:
            host = hosts[index]
            extra = min(math.ceil(left * host.slots / total), host.max_slots - counts[index])
            counts[index] += extra
            left -= extra
            total -= host.slots
    rank_map: dict[str, list[int]] = {}
    first = 0
    for host, count in zip(hosts, counts, strict=True):
        if count:
            rank_map.setdefault(host.name, []).extend(range(first, first + count))
        first += count
    return rank_map


def local_names(names: list[str]) -> set[str]:
    """The names that clearly mean this host, and so need no ssh. No name service is asked."""
    own = os.uname().nodename.lower()
    known = {"localhost", own, own.partition(".")[0], *(each.ip for each in list_interfaces())}
    return {name for name in names if name.lower() in known or (as_ip(name) and is_loopback(name))}


def merge_aliases(rank_map: dict[str, list[int]], aliases: set[str]) -> dict[str, list[int]]:
    """Merge the ranks of several names for one host under the first of those names."""
    first = next((name for name in rank_map if name in aliases), "")
    merged: dict[str, list[int]] = {}
    for name, ranks in rank_map.items():
        merged.setdefault(first if name in aliases else name, []).extend(ranks)
    return {name: sorted(ranks) for name, ranks in merged.items()}


def as_ip(text: str) -> str | None:
    """The usual spelling of an IP address; None for any other text."""
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return None


def _tidy(text: str) -> str:
    return re.sub(r" ?= ?", "=", " ".join(text.split()))


def _split_entries(text: str) -> list[str]:
    return [entry.strip() for entry in _SEPARATOR.split(text) if entry.strip()]


def _add_hosts(hosts: list[Host], entry: str) -> None:
    """Add the hosts that an entry stands for, once its ranges are expanded. Raises ValueError."""
    parts = _RANGES.split(entry)
    choices = [expand_ranges(part) if i % 2 else [part] for i, part in enumerate(parts)]
    if len(hosts) + math.prod(map(len, choices)) > _MAX_HOSTS:
        raise ValueError(f"that makes more than {_MAX_HOSTS} hosts")
    hosts += (_parse_host("".join(each)) for each in itertools.product(*choices))


def expand_ranges(text: str) -> list[str]:
    """The numbers in a list such as ``08-10,12``, with their leading zeros. Raises ValueError."""
    numbers: list[str] = []
    for item in text.split(","):
        first, dash, last = item.partition("-")
        low, high = parse_natural(first), parse_natural(last if dash else first)
        if not 0 <= low <= high:
            raise ValueError(f"{_quote(item)} is no number, or range such as 1-4")
        if len(numbers) + high - low >= MAX_RANKS:
            raise ValueError(f"{_quote(text)} has more than {MAX_RANKS} numbers")
        numbers += (str(number).zfill(len(first)) for number in range(low, high + 1))
    return numbers


def _parse_host(entry: str) -> Host:
    """Parse one entry, such as ``user@host:4`` or ``host slots=4``. Raises ValueError."""
    first, *words = entry.split()
    user, _, location = first.rpartition("@")
    name, fields = _split_name(location)
    given = {"user": user} if user else {}
    for field in filter(None, [*fields, *words]):
        key, equals, value = field.partition("=") if "=" in field else ("slots", "", field)
        key = key.lower().replace("-", "_")
        if key in _UNSUPPORTED_SETTINGS:
            raise ValueError(f"ucomm does not take {key}= here; {_UNSUPPORTED_SETTINGS[key]}")
        if key not in _SETTINGS or not (equals or value.lstrip("+-")[:1].isdigit()):
            raise ValueError(f"{_quote(field)} is not understood; {_FORMS}")
        if given.setdefault(_SETTINGS[key], value) != value:
            raise ValueError(f"it gives {key} twice")
    if "user" in given:
        if not _USER.fullmatch(given["user"]):
            raise ValueError(f"{_quote(given['user'])} is no user name")
        name = f"{given['user']}@{name}"
    slots = _count(given.get("slots", given.get("max_slots", "1")))
    max_slots = _count(given.get("max_slots", str(MAX_RANKS)))
    if slots > max_slots:
        raise ValueError("slots is above max_slots")
    return Host(name, slots, max_slots, is_counted="slots" in given or "max_slots" in given)


def _split_name(location: str) -> tuple[str, list[str]]:
    """Split ``host:field:field`` into the host, which may be an IPv6 address, and the fields."""
    if ip := as_ip(location):
        return ip, []
    if bracketed := re.fullmatch(r"\[([^]]*)\](?::(.*))?", location):
        if ip := as_ip(bracketed[1]):
            return ip, (bracketed[2] or "").split(":")
    elif "::" in location or location.count(":") > 6:
        raise ValueError("an IPv6 address with a count is written '[address]:4'")
    name, *fields = location.split(":")
    if not _NAME.fullmatch(name) or len(name) > 253 or name.isdigit():
        raise ValueError(f"{_quote(name)} is no host name or address; {_FORMS}")
    return name, fields


def _count(text: str) -> int:
    if not 0 <= parse_natural(text) <= MAX_RANKS:
        raise ValueError(f"a number of slots is from 0 to {MAX_RANKS}, not {_quote(text)}")
    return int(text)


def _quote(text: str) -> str:
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}...")
