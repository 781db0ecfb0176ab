"""Starts the proxy on one host through ssh, and explains why if that fails."""

import os
import select
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from subprocess import PIPE, Popen, TimeoutExpired

from ucomm._util import env_vars
from ucomm._util.version import VERSION, describe_mismatch
from ucomm.bootstrap.launcher.job_spec import JobSpec
from ucomm.bootstrap.launcher.mux import Multiplexer, PollEntry
from ucomm.bootstrap.launcher.root_cause import describe_status
from ucomm.errors import ConfigError

# The banner marks the end of a login script's output. It needs only what every version has.
_BANNER = b"ucomm proxy, version "
_PROGRAM = (
    'import ucomm; print("\\nucomm proxy, version", ucomm.__version__, flush=True); '
    "from ucomm.bootstrap.launcher.proxy import main; main()"
)
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
_CONNECT_SECONDS = 10
_TAIL_BYTES = 4096
_QUOTED_LINES = 3
_SSH_FAILED = 255
_REMEDIES = {
    "Permission denied": "ssh must be able to log in without a prompt, as with a key in ssh-agent",
    "Host key verification failed": "log in once by hand, to check and accept the host's key",
}


def ssh_command(spec: JobSpec) -> list[str]:
    """The ssh command and its options, to be followed by a host and a remote command."""
    setting = spec.ssh or os.environ.get(env_vars.SSH, "")
    try:
        words = shlex.split(setting) or ["ssh"]
    except ValueError as error:
        raise ConfigError(f"the ssh command {setting!r} is not understood: {error}") from None
    if os.path.basename(words[0]) == "ssh":  # of two values for an option, it takes the first
        words += ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_CONNECT_SECONDS}"]
    return words


def _remote_command(python: str) -> str:
    """The command line that starts the proxy, in a form that any login shell understands.

    It is visible in process lists, so the token and all other settings go through the pipe.
    """
    settings = [
        f"{name}={shlex.quote(':'.join(map(os.path.abspath, value.split(':'))))}"
        for name in _NEEDED_TO_START
        if (value := os.environ.get(name))
    ]
    script = " ".join([*settings, 'exec "$0" -P -c "$1"'])
    return shlex.join(["exec", "/bin/sh", "-c", script, python, _PROGRAM])


class SshSession:
    """The ssh process that runs one host's proxy, and the `Multiplexer` on its pipes.

    ``ssh`` is None for the launcher's own host, whose proxy is started directly. The coordinator
    keeps the host's progress in ``running``, ``is_ready`` and ``is_done``.
    """

    def __init__(
        self, host: str, ssh: list[str] | None, spec: JobSpec, failure_timeout: float
    ) -> None:
        self.host = host
        self.running: set[int] = set()  # the ranks
        self.is_ready = self.is_done = False
        self.version: str | None = None
        self._python = spec.python if ssh and spec.python else sys.executable
        self._before_banner = self._errors = b""
        self._errors_ended = False
        local = [self._python, "-P", "-c", _PROGRAM]
        command = [*ssh, host, _remote_command(self._python)] if ssh else local
        self._name = os.path.basename(command[0])
        try:
            self._process = process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        except (FileNotFoundError, PermissionError) as error:
            raise ConfigError(
                f"cannot run {command[0]!r} to reach host {host}: {error.strerror}; see --ssh"
            ) from None
        assert process.stdin and process.stdout and process.stderr
        self._outgoing = process.stdin
        self._incoming, self._error_pipe = process.stdout.fileno(), process.stderr.fileno()
        os.set_blocking(self._error_pipe, False)
        self.mux = Multiplexer(self._incoming, self._outgoing.fileno(), failure_timeout)

    def poll_entries(self) -> Iterator[PollEntry]:
        if not self._errors_ended:
            yield self._error_pipe, select.POLLIN, self._read_errors
        if self.version is None and self.mux.is_open:
            yield self._incoming, select.POLLIN, self._read_banner
        else:
            yield from self.mux.poll_entries()

    def disconnect(self) -> None:
        """Close the proxy's input, which ends it and its ranks."""
        self.mux.is_open = False
        self._outgoing.close()

    def end(self, deadline: float) -> int:
        """Disconnect, kill ssh if it still runs at the deadline, and return its exit status."""
        self.disconnect()
        with suppress(TimeoutExpired):
            return self._process.wait(max(deadline - time.monotonic(), 0))
        self._process.kill()
        return self._process.wait()

    def explain_end(self) -> str:
        """Explain why the connection has closed early, with a remedy if one is known."""
        status = self.end(time.monotonic() + 1)
        self._read_errors()
        lines = self.last_output()
        output = "; ".join(lines) or f"{self._name} {describe_status(status)}"
        if self.version is not None:
            return f"the connection has ended ({output})"
        if status == _SSH_FAILED:
            remedies = [remedy for symptom, remedy in _REMEDIES.items() if symptom in output]
            return "; ".join([f"cannot log in ({output})", *remedies])
        if status in (126, 127):
            return f"cannot run Python at {self._python} ({output}); --python names another"
        if lines and "No module named 'ucomm'" in lines[-1]:
            return f"the Python at {self._python} lacks ucomm; install it, or see --python"
        return f"cannot start ucomm ({output})"

    def last_output(self) -> list[str]:
        """The last lines that ssh or the remote shell has printed."""
        text = (self._errors or self._before_banner).decode(errors="replace")
        return [line.strip() for line in text.splitlines() if line.strip()][-_QUOTED_LINES:]

    def version_problem(self) -> str:
        """An error message if the proxy has reported another version of ucomm; else empty."""
        if self.version is None or self.version == VERSION:
            return ""
        return describe_mismatch(f"the Python at {self._python}", self.version, "the launcher")

    def _read_errors(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._error_pipe, 1 << 16)
            self._errors = (self._errors + data)[-_TAIL_BYTES:]
            self._errors_ended = not data

    def _read_banner(self) -> None:
        """Skip the login's output up to the proxy's banner, and read the version from that."""
        data = os.read(self._incoming, 1 << 16)
        self.mux.is_open = bool(data)
        seen = self._before_banner + data
        version, newline, rest = seen.partition(_BANNER)[2].partition(b"\n")
        self._before_banner = b"" if newline else seen[-_TAIL_BYTES:]
        if newline:
            self.version = version.decode(errors="replace").strip()
            self.mux.feed(rest)
