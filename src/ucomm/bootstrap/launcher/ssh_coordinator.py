"""Runs a job on several hosts over ssh, in the place of the launcher's supervisor.

It serves the store, and starts a proxy on each host, which runs a supervisor there. It writes the
ranks' output to the launcher's pipes and forwards signals to the hosts, so the launcher works as it
does for one host.
"""

import os
import select
import signal
import sys
import threading
import time
from typing import Any

from ucomm._util import env_vars, processes
from ucomm._util.format import name_ranks
from ucomm._util.timeouts import failure_seconds
from ucomm.bootstrap.launcher.copy_watch import CopyWatch
from ucomm.bootstrap.launcher.job_spec import JobSpec
from ucomm.bootstrap.launcher.mux import INPUT, output_streams, poll_once
from ucomm.bootstrap.launcher.ssh import SshSession, ssh_command
from ucomm.bootstrap.launcher.supervisor import (
    FAILED_ELSEWHERE,
    TERMINATION_SIGNALS,
    WATCHED_SIGNALS,
    Exit,
    dump_ranks,
    serve_store,
)
from ucomm.bootstrap.store.address import LOOPBACK, is_wildcard, listen_on_all, parse_address
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.wireup.interfaces import advertised_ips
from ucomm.errors import Error

_START_SECONDS = 180.0  # for a login, and for a driver to list its GPUs
_DISCONNECT_SECONDS = 2.0
_FORWARDED_NAMES = ("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_FORWARDED_PREFIXES = ("UCOMM_", "UCX_", "PYTHON", "OMP_")
_NEVER_FORWARDED = (  # they describe this host, or the login to it
    env_vars.HOST,
    env_vars.SSH,
    *("DISPLAY", "HOST", "HOSTNAME", "SLURMD_NODENAME"),
    *("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY"),
)
_NEVER_OVERRIDDEN = (  # a login knows these better
    *("HOME", "LOGNAME", "SHELL", "USER"),
    *("CUDA_VISIBLE_DEVICES", "KRB5CCNAME", "TMPDIR", "XDG_RUNTIME_DIR"),
)


class SshCoordinator:
    """Runs one job over ssh. `WATCHED_SIGNALS` must be blocked in the calling process.

    ``rank_map`` has each host's ranks, and ``local_names`` are the names in it that mean this host.
    """

    def __init__(
        self, spec: JobSpec, launcher: int, rank_map: dict[str, list[int]], local_names: set[str]
    ) -> None:
        self._spec = spec
        self._launcher = launcher
        self._rank_map = rank_map
        self._local_names = local_names
        self._hosts: list[SshSession] = []
        self._addresses: dict[str, list[Any]] = {}  # by host: its IP, the store's, a free port
        self._exits: list[Exit] = []
        self._problem = ""
        self._started = self._ending = self._is_aborted = False
        self._token = os.urandom(16).hex()
        self._store = ""
        self._failure_timeout = 0.0

    def run(self, outputs: list[tuple[int, int]]) -> list[Exit] | str:
        """Run the job. Returns the ranks that ended by themselves, or an error message."""
        os.setsid()
        processes.signal_when_parent_dies(signal.SIGCHLD, self._launcher)  # only to wake us
        signals = _signal_pipe()
        try:
            self._start_proxies(outputs)
            copy_watch = CopyWatch(self._spec, self._store, self._token, {}, speaks=True)
            copy_watch.start()
            deadline = time.monotonic() + _START_SECONDS
            while self._has_work() and os.getppid() == self._launcher:
                entries = [each for host in self._hosts for each in host.poll_entries()]
                entries.append((signals, select.POLLIN, lambda: self._forward_signal(signals)))
                poll_once(entries, self._failure_timeout)
                for host in self._hosts:
                    self._handle_messages(host)
                if not self._started:
                    self._start_if_ready(deadline)
            if not (self._ending or self._has_work()):
                copy_watch.finish()
        except Error as error:
            self._problem = str(error)
        finally:
            for host in self._hosts:
                host.disconnect()
            deadline = time.monotonic() + _DISCONNECT_SECONDS
            for host in self._hosts:
                host.end(deadline if host.running and self._started else 0)
        return self._problem or self._exits

    def _has_work(self) -> bool:
        unfinished = any(not host.is_done or host.mux.unwritten for host in self._hosts)
        return unfinished and not self._is_aborted

    def _start_proxies(self, outputs: list[tuple[int, int]]) -> None:
        """Start the store and every host's proxy, and send each its launch request."""
        self._failure_timeout = failure_seconds()
        ssh = ssh_command(self._spec)
        address, advertised = self._spec.store or "0.0.0.0:0", []
        host, port = parse_address(address)
        if is_wildcard(host):
            address, advertised = f"{LOOPBACK}:{port}", advertised_ips()
        listeners = listen_on_all(address, advertised)
        local_ip, port = listeners[0].getsockname()[:2]
        self._store = f"[{local_ip}]:{port}"
        request = self._launch_request(merged=outputs[0][0] == outputs[0][1]) | {"store_port": port}
        descriptors = [listener.detach() for listener in listeners]
        threading.Thread(target=serve_store, args=(descriptors, self._token), daemon=True).start()
        if self._spec.collector:
            self._spec.collector.start(self._store, self._token, self._spec.size)
        for name, ranks in self._rank_map.items():
            is_local = name in self._local_names
            session = SshSession(name, None if is_local else ssh, self._spec, self._failure_timeout)
            session.running.update(ranks)
            self._hosts.append(session)
            ips = advertised if advertised and not is_local else [local_ip]
            session.mux.send("launch", request | {"ranks": ranks, "store_ips": ips})
            for rank in ranks:
                for stream, sink in output_streams(rank, outputs[rank]).items():
                    session.mux.add_sink(stream, sink)

    def _launch_request(self, *, merged: bool) -> dict[str, Any]:
        """The part of the launch request that is the same for all hosts."""
        own = {name: value for name, value in os.environ.items() if name not in _NEVER_FORWARDED}
        forwarded = {
            name: value
            for name, value in own.items()
            if name in _FORWARDED_NAMES or name.startswith(_FORWARDED_PREFIXES)
        }
        if self._spec.overrides_login:
            forwarded |= {name: own[name] for name in own if name not in _NEVER_OVERRIDDEN}
        forwarded |= self._spec.variables
        settings = ("variables", "grace", "gpu_request", "keep_going")
        return {
            "programs": [vars(program) for program in self._spec.programs],
            "settings": {name: getattr(self._spec, name) for name in settings},
            "bind": vars(self._spec.bind),
            "variables": forwarded,
            "defaults": own if self._spec.exports_all else {},
            "directory": _working_directory(),
            "python": sys.executable,
            "merged": merged,
            "failure_timeout": self._failure_timeout,
            "keep_order": env_vars.INTERFACE in forwarded,
            "token": self._token,
        }

    def _start_if_ready(self, deadline: float) -> None:
        """Tell all hosts to start their ranks, once every one has reported ready."""
        late = [host for host in self._hosts if not host.is_ready]
        if late and time.monotonic() > deadline:
            output = "".join(f"; {line}" for line in late[0].last_output())
            self._fail(late[0], f"not ready after {_START_SECONDS:g} s{output}")
        if not late and not self._is_aborted:
            with Store(self._store, self._token) as store:
                store._close_unused_listeners()
            self._started = True
            hosts = sorted(self._hosts, key=lambda host: min(host.running))
            master, _, port = self._addresses[hosts[0].host]
            if hosts[0].host in self._local_names:  # its own IP towards the store is loopback
                master = self._addresses[hosts[1].host][1]
            for index, host in enumerate(hosts):
                host.mux.send("start", index, len(hosts), master, port)
                if 0 in host.running:
                    host.mux.add_source(INPUT, 0, self._may_read_input)

    def _may_read_input(self) -> bool:
        """Whether to forward standard input to rank 0 now.

        What is typed while the job is suspended or in the background belongs to the shell.
        """
        return not os.isatty(0) or processes.is_in_foreground(self._launcher)

    def _handle_messages(self, host: SshSession) -> None:
        """Handle a proxy's messages, and notice if its connection has closed or timed out."""
        if problem := host.version_problem():
            self._fail(host, problem)
        while host.mux.inbox and not host.is_done:
            match host.mux.inbox.pop(0):
                case ["ready", *addresses]:
                    self._addresses[host.host] = addresses
                    host.is_ready = True
                case ["exit", rank, status]:
                    self._record_exit(host, rank, status)
                case ["finished", problem]:
                    if host.running and not (problem or self._ending):
                        problem = "the job's supervisor process was told to end it"
                    host.is_done = True
                    host.running.clear()
                    host.disconnect()
                    if problem:
                        self._fail(host, problem)
        if host.is_done:
            return
        if not host.mux.is_open:
            self._on_host_lost(host, host.explain_end())
        elif host.is_ready and host.mux.has_timed_out():
            host.end(0)
            limit = f"{env_vars.FAILURE_TIMEOUT} is {self._failure_timeout:g} s"
            self._on_host_lost(host, f"it has stopped answering ({limit})")

    def _record_exit(self, host: SshSession, rank: int, status: int) -> None:
        host.running.discard(rank)
        self._exits.append((rank, status, time.monotonic()))
        if status != 0 and not self._spec.keep_going:
            self._end_job()

    def _on_host_lost(self, host: SshSession, reason: str) -> None:
        """Fail the job, or with ``--keep-going`` count the host's ranks as killed by SIGHUP."""
        host.is_done = True
        lost = sorted(host.running)
        if self._started and lost and self._spec.keep_going and not self._ending:
            notice = f"ucomm.run: lost {name_ranks(lost)} on host {host.host}: {reason}\n"
            host.mux.deliver(f"{lost[0]}/1", notice.encode(errors="replace"))
            for rank in lost:
                self._record_exit(host, rank, -signal.SIGHUP)
        elif lost:
            self._fail(host, reason)

    def _fail(self, host: SshSession, reason: str) -> None:
        self._problem = self._problem or f"host {host.host}: {reason}"
        self._end_job()

    def _end_job(self) -> None:
        if not self._ending:
            self._signal_hosts(FAILED_ELSEWHERE)
        self._ending = True
        self._is_aborted = not self._started

    def _signal_hosts(self, number: int) -> None:
        for host in self._hosts if self._started else ():
            host.mux.send("signal", number)

    def _forward_signal(self, signals: int) -> None:
        for number in os.read(signals, 256):
            if number == signal.SIGUSR1:
                running = {rank for host in self._hosts for rank in host.running}
                arguments = self._store, self._token, running
                threading.Thread(target=dump_ranks, args=arguments, daemon=True).start()
            if number != signal.SIGCHLD:
                self._signal_hosts(number)
            if number in TERMINATION_SIGNALS:
                self._ending = True
                self._is_aborted = not self._started


def _signal_pipe() -> int:
    """Unblock the signals, and have their numbers arrive on a descriptor."""
    signals, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
    for number in WATCHED_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED_SIGNALS)
    return signals


def _working_directory() -> str:
    """The working directory with its symbolic links unresolved, as the shell shows it.

    A link to a shared folder may have a different target on each host.
    """
    logical = os.environ.get("PWD", "")
    is_valid = os.path.isabs(logical) and os.path.isdir(logical) and os.path.samefile(logical, ".")
    return logical if is_valid else os.getcwd()
