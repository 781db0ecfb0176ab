"""Takes the supervisor's place in a job that spans hosts.

It serves the store, and has an agent on each host run a supervisor there. The ranks' output ends
up in the launcher's pipes, and signals go the other way, so the launcher sees no difference.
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
from ucomm.bootstrap.launcher.job_spec import Plan
from ucomm.bootstrap.launcher.mux import INPUT, attend, output_streams
from ucomm.bootstrap.launcher.ssh import Login, ssh_command
from ucomm.bootstrap.launcher.supervisor import (
    ENDING_SIGNALS,
    FAILED_ELSEWHERE,
    WATCHED_SIGNALS,
    Exit,
    request_dumps,
    serve_store,
)
from ucomm.bootstrap.store.address import EVERYWHERE, LOOPBACK, is_wildcard, listen
from ucomm.bootstrap.wireup.environment import failure_seconds
from ucomm.bootstrap.wireup.interfaces import offered_ips
from ucomm.errors import Error

_START_SECONDS = 180.0  # for a login, and for a driver to list its GPUs
_HANG_UP_SECONDS = 2.0
_CARRIED_NAMES = ("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_CARRIED_PREFIXES = ("UCOMM_", "UCX_", "PYTHON", "OMP_")
_OWN_TO_A_HOST = (env_vars.HOST, env_vars.SSH)


class _Host:
    def __init__(self, login: Login, ranks: list[int]) -> None:
        self.login = login
        self.tunnel = login.tunnel
        self.running = set(ranks)
        self.is_ready = self.is_done = False


class Conductor:
    """Runs one job. `WATCHED_SIGNALS` must be blocked in the calling process.

    ``layout`` has each host's ranks, and ``own`` those of its names that mean this host.
    """

    def __init__(
        self, plan: Plan, launcher: int, layout: dict[str, list[int]], own: set[str]
    ) -> None:
        self._plan = plan
        self._launcher = launcher
        self._layout = layout
        self._own = own
        self._hosts: list[_Host] = []
        self._exits: list[Exit] = []
        self._problem = ""
        self._started = self._ending = self._given_up = False
        self._token = os.urandom(16).hex()
        self._store = ""
        self._silence_seconds = 0.0

    def run(self, outputs: list[tuple[int, int]]) -> list[Exit] | str:
        """List the ranks that ended by themselves, or say what went wrong otherwise."""
        os.setsid()
        processes.signal_when_parent_dies(signal.SIGCHLD, self._launcher)  # only to wake us
        signals = _signal_pipe()
        try:
            self._log_in(outputs)
            deadline = time.monotonic() + _START_SECONDS
            while self._has_work() and os.getppid() == self._launcher:
                interests = [each for host in self._hosts for each in host.login.interests()]
                interests.append((signals, select.POLLIN, lambda: self._pass_on(signals)))
                attend(interests, self._silence_seconds)
                for host in self._hosts:
                    self._hear(host)
                if not self._started:
                    self._start_if_ready(deadline)
        except Error as error:
            self._problem = str(error)
        finally:
            for host in self._hosts:
                host.login.hang_up()
            deadline = time.monotonic() + _HANG_UP_SECONDS
            for host in self._hosts:
                host.login.end(deadline if host.running and self._started else 0)
        return self._problem or self._exits

    def _has_work(self) -> bool:
        unfinished = any(not host.is_done or host.tunnel.has_unwritten for host in self._hosts)
        return unfinished and not self._given_up

    def _log_in(self, outputs: list[tuple[int, int]]) -> None:
        self._silence_seconds = failure_seconds()
        ssh = ssh_command(self._plan)
        listener = listen(self._plan.store or f"{EVERYWHERE}:0")
        ip, port = listener.getsockname()[:2]
        own_ip = LOOPBACK if is_wildcard(ip) else ip
        self._store = f"[{own_ip}]:{port}"
        order = self._order(merged=outputs[0][0] == outputs[0][1]) | {"store_port": port}
        offered = (offered_ips() if is_wildcard(ip) else []) or [own_ip]
        threading.Thread(
            target=serve_store, args=(listener.detach(), self._token), daemon=True
        ).start()
        if self._plan.collector:
            self._plan.collector.start(self._store, self._token, self._plan.size)
        for name, ranks in self._layout.items():
            is_own = name in self._own
            login = Login(name, None if is_own else ssh, self._plan, self._silence_seconds)
            self._hosts.append(_Host(login, ranks))
            ips = [own_ip] if is_own else offered
            login.tunnel.send("order", order | {"ranks": ranks, "store_ips": ips})
            for rank in ranks:
                for stream, sink in output_streams(rank, outputs[rank]).items():
                    login.tunnel.add_sink(stream, sink)

    def _order(self, *, merged: bool) -> dict[str, Any]:
        carried = {
            name: value
            for name, value in os.environ.items()
            if (name in _CARRIED_NAMES or name.startswith(_CARRIED_PREFIXES))
            and name not in _OWN_TO_A_HOST
        }
        carried |= self._plan.variables
        settings = ("variables", "bind", "grace", "gpu_request", "keep_going")
        return {
            "programs": [vars(program) for program in self._plan.programs],
            "settings": {name: getattr(self._plan, name) for name in settings},
            "variables": carried,
            "directory": _working_directory(),
            "python": sys.executable,
            "merged": merged,
            "silence_seconds": self._silence_seconds,
            "keep_order": env_vars.INTERFACE in carried,
            "token": self._token,
        }

    def _start_if_ready(self, deadline: float) -> None:
        late = [host for host in self._hosts if not host.is_ready]
        if late and time.monotonic() > deadline:
            said = "".join(f"; {line}" for line in late[0].login.last_words())
            self._fail(late[0], f"not ready after {_START_SECONDS:g} s{said}")
        if not late and not self._given_up:
            self._started = True
            for host in self._hosts:
                host.tunnel.send("start")
                if 0 in host.running:
                    host.tunnel.add_source(INPUT, 0, self._may_read_input)

    def _may_read_input(self) -> bool:
        """What is typed while the job is suspended or in the background belongs to the shell."""
        return not os.isatty(0) or processes.is_in_foreground(self._launcher)

    def _hear(self, host: _Host) -> None:
        if problem := host.login.version_problem():
            self._fail(host, problem)
        while host.tunnel.inbox and not host.is_done:
            match host.tunnel.inbox.pop(0):
                case ["ready"]:
                    host.is_ready = True
                case ["exit", rank, status]:
                    self._note_exit(host, rank, status)
                case ["finished", problem]:
                    if host.running and not (problem or self._ending):
                        problem = "the job's supervisor process was told to end it"
                    host.is_done = True
                    host.running.clear()
                    host.login.hang_up()
                    if problem:
                        self._fail(host, problem)
        if host.is_done:
            return
        if not host.tunnel.is_open:
            self._lose(host, host.login.explain_end())
        elif host.is_ready and host.tunnel.is_silent():
            host.login.end(0)
            limit = f"{env_vars.FAILURE_TIMEOUT} is {self._silence_seconds:g} s"
            self._lose(host, f"it has stopped answering ({limit})")

    def _note_exit(self, host: _Host, rank: int, status: int) -> None:
        host.running.discard(rank)
        self._exits.append((rank, status, time.monotonic()))
        if status != 0 and not self._plan.keep_going:
            self._end_job()

    def _lose(self, host: _Host, reason: str) -> None:
        host.is_done = True
        lost = sorted(host.running)
        if self._started and lost and self._plan.keep_going and not self._ending:
            notice = f"ucomm.run: lost {name_ranks(lost)} on host {host.login.host}: {reason}\n"
            host.tunnel.deliver(f"{lost[0]}/1", notice.encode(errors="replace"))
            for rank in lost:
                self._note_exit(host, rank, -signal.SIGHUP)
        elif lost:
            self._fail(host, reason)

    def _fail(self, host: _Host, reason: str) -> None:
        self._problem = self._problem or f"host {host.login.host}: {reason}"
        self._end_job()

    def _end_job(self) -> None:
        if not self._ending:
            self._signal_hosts(FAILED_ELSEWHERE)
        self._ending = True
        self._given_up = not self._started

    def _signal_hosts(self, number: int) -> None:
        for host in self._hosts if self._started else ():
            host.tunnel.send("signal", number)

    def _pass_on(self, signals: int) -> None:
        for number in os.read(signals, 256):
            if number == signal.SIGUSR1:
                running = {rank for host in self._hosts for rank in host.running}
                arguments = self._store, self._token, running
                threading.Thread(target=request_dumps, args=arguments, daemon=True).start()
            if number != signal.SIGCHLD:
                self._signal_hosts(number)
            if number in ENDING_SIGNALS:
                self._ending = True
                self._given_up = not self._started


def _signal_pipe() -> int:
    """Unblock the signals, and have their numbers arrive on a descriptor."""
    signals, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
    for number in WATCHED_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, WATCHED_SIGNALS)
    return signals


def _working_directory() -> str:
    """As the user spells it, since links to a shared folder may lead elsewhere on each host."""
    spelled = os.environ.get("PWD", "")
    is_valid = os.path.isabs(spelled) and os.path.isdir(spelled) and os.path.samefile(spelled, ".")
    return spelled if is_valid else os.getcwd()
