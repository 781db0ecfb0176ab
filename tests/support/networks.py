"""Hosts on a private network, each in namespaces of its own, with no route to anything else."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.jobs import clean_environment
from support.processes import LIMIT, Process

PRELUDE = """\
import contextlib, os, signal, sys, time
import numpy as np, ucomm
def pause():
    print("ready", flush=True)
    input()
@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
"""
JOIN = "comm = ucomm.world()\nrank = comm.rank\n"
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
_TC = shutil.which("tc") or "/sbin/tc"  # Debian has it only on root's PATH
NO_NAMESPACES = "need user namespaces and iproute2"


@functools.cache
def obstacle_to_namespaces():
    """Why this user cannot make hosts, as in most containers; empty if nothing is in the way."""
    script = f"mount -t sysfs sysfs /sys; ip link add type veth; {_TC} qdisc; nsenter --version"
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", script]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    except FileNotFoundError as error:
        return str(error)
    return trial.stderr.strip() or f"status {trial.returncode}" if trial.returncode else ""


def require_namespaces():
    """Leave the test out where it cannot run. A test marked "cluster" fails there instead."""
    if obstacle := obstacle_to_namespaces():
        pytest.skip(f"{NO_NAMESPACES} ({obstacle})")


def address(host):
    return f"192.0.2.{host + 1}"


def _hardware_address(host):
    return f"02:00:00:00:00:{host + 1:02x}"


def host_name(host):
    return f"host{host}"


def await_pause(ranks):
    """Wait until each of these ranks has called ``pause()``."""
    for rank in ranks:
        try:
            rank.read_until(b"ready\n")
        except AssertionError as error:
            rank.kill()
            raise AssertionError(f"{error}\n{rank.finish().err}") from None


def resume(ranks):
    for rank in ranks:
        os.write(rank.stdin.fileno(), b"\n")


class Network:
    """Hosts on one switch. They know each other's hardware addresses, so an outage is silent."""

    def __init__(self, host_count, *, as_root=False, sharing_memory=False):
        """With ``as_root``, which needs root, the hosts have all of the machine's users."""
        self._users = [] if as_root else ["--user", "--preserve-credentials"]
        self._host_count = host_count
        self._own_memory = [] if sharing_memory else ["--ipc"]
        self._processes = []
        self._hosts = []

    def __enter__(self):
        require_namespaces()
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for host in range(len(self._hosts)):
            for pid in self.stores_on(host):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for process in reversed(self._processes):
            with process:
                process.kill()

    def start_job(self, hosts, code, limit=3, join=JOIN, ranks=None):
        """Start a rank on each of these hosts. The store is on the first one's."""
        job = {
            "UCOMM_STORE": f"{address(hosts[0])}:29400",
            "UCOMM_SIZE": str(len(hosts)),
            "UCOMM_TOKEN": "secret",
            "UCOMM_FAILURE_TIMEOUT": str(limit),
        }
        command = [sys.executable, "-c", PRELUDE + join + textwrap.dedent(code)]
        return [
            self._start(
                [*self._inside(self._hosts[hosts[rank]]), *command],
                env=clean_environment(**job, UCOMM_RANK=str(rank)),
            )
            for rank in ranks or range(len(hosts))
        ]

    def unplug(self, host):
        self._configure(self._switch, f"link set port{host} nomaster")

    def plug_in(self, host):
        self._configure(self._switch, f"link set port{host} master switch")

    def separate(self, *hosts):
        """These hosts no longer reach each other, but still reach the rest."""
        lines = [f"link set port{host} type bridge_slave isolated on" for host in hosts]
        self._configure(self._switch, *lines)

    def throttle(self, host, kilobytes_per_second):
        """Limit what a host can receive. Call this before it has connections.

        Their windows then fit the switch's queue, so nothing is dropped. At the shortest failure
        timeout, one lost keepalive probe would end a job.
        """
        self._configure(self._hosts[host], "route replace 192.0.2.0/24 dev eth0 window 48000")
        rate = f"rate {kilobytes_per_second}kbps burst 16kb limit 1mb"
        self._configure(self._switch, f"qdisc add dev port{host} root tbf {rate}", tool=_TC)

    def stores_on(self, host):
        """The ids of the store processes that this network's ranks have started there."""
        namespace = os.readlink(f"/proc/{self._hosts[host].pid}/ns/net")
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_there = os.readlink(folder / "ns/net") == namespace
                if is_there and b"bootstrap.store.daemon" in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    def await_end_of_store(self, host):
        deadline = time.monotonic() + LIMIT / 2
        while self.stores_on(host):
            assert time.monotonic() < deadline, "the store lingers"
            time.sleep(0.1)

    def _inside(self, holder):
        spaces = ["--net", "--mount", "--ipc", "--uts", *self._users]
        return ["nsenter", f"--target={holder.pid}", *spaces]

    def _start(self, command, **options):
        self._processes.append(Process(command, **_PIPES | options))
        return self._processes[-1]

    def _hold_namespaces(self, name, *before):
        # UCX lists the interfaces in /sys, which shows those of whoever mounted it.
        script = f"mount -t sysfs sysfs /sys && hostname {name} && echo ready && exec cat"
        holder = self._start([*before, "--net", "--mount", "--uts", "sh", "-c", script])
        await_pause([holder])
        return holder

    def _configure(self, holder, *lines, tool="ip"):
        command = [*self._inside(holder), tool, "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True, timeout=LIMIT)

    def _build(self):
        self._switch = self._hold_namespaces(
            "switch", "unshare", "--ipc", *["--map-root-user"] * bool(self._users)
        )
        wiring = ["link add switch up type bridge"]
        hosts = range(self._host_count)
        for host in hosts:
            before = [*self._inside(self._switch), "unshare", *self._own_memory]
            self._hosts.append(self._hold_namespaces(host_name(host), *before))
            wiring.append(
                f"link add port{host} up master switch type veth peer name eth0 "
                f"address {_hardware_address(host)} netns {self._hosts[host].pid}"
            )
        self._configure(self._switch, *wiring)
        for host in hosts:
            self._configure(
                self._hosts[host],
                "link set lo up",
                "link set eth0 up",
                f"address add {address(host)}/24 dev eth0",
                *(
                    f"neighbor add {address(other)} lladdr {_hardware_address(other)} dev eth0"
                    for other in hosts
                    if other != host
                ),
            )


# Runs a command where there is only loopback. Its processes all end when it does.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"),
    'mount -t sysfs sysfs /sys && ip link set lo up && "$@"',
    "sh",
]
