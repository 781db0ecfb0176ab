"""Runs the store, a job's key-value server, as a detached process.

It serves jobs that no single ``ucomm.run`` has started. Rank 0 starts it, or else one host's
launcher or an integration does. It is not a thread, because the ranks still need the store if the
process that started it dies.
"""

import os
import resource
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ucomm._util import processes
from ucomm._util.auth import token_key
from ucomm._util.interpreter import helper_command
from ucomm.bootstrap.store.address import bound_address, listen_on_all
from ucomm.errors import ConfigError

FIRST_CLIENT_SECONDS = 60.0
_KEY_VARIABLE = "UCOMM_STORE_KEY"  # unlike its arguments, a process's environment is private


def start_store_process(
    address: str, token: str, ranks_done_fd: int | None = None, more_ips: Sequence[str] = ()
) -> str:
    """Start a store process on ``address``, and return the address that it is bound to.

    It exits when its last client has disconnected. It holds a copy of ``ranks_done_fd`` open until
    the last rank has left, so the caller can wait for that on the pipe's other end. It also
    listens on ``more_ips``, until it is told to close the listeners that nobody has used.
    """
    with held_store_process(address, token, ranks_done_fd, more_ips) as bound:
        return bound


@contextmanager
def held_store_process(
    address: str, token: str, ranks_done_fd: int | None = None, more_ips: Sequence[str] = ()
) -> Iterator[str]:
    """Like `start_store_process`, but the store stays at least until the block ends.

    If others know the address, they could otherwise connect and leave, and so end the store, before
    the caller has connected.
    """
    hold, release = os.pipe()
    try:
        pipes = [hold] if ranks_done_fd is None else [hold, ranks_done_fd]
        yield _start(address, more_ips, token, pipes)
    finally:
        os.write(release, b"+")  # closing would not do, if another thread has forked
        os.close(release)
        os.close(hold)


def _start(address: str, more_ips: Sequence[str], token: str, pipes: list[int]) -> str:
    """Bind the addresses here, so that errors reach the caller, and pass the sockets on."""
    import subprocess  # only rank 0 pays for this import

    key = token_key(token)
    with ExitStack() as stack:
        listeners = [stack.enter_context(each) for each in listen_on_all(address, more_ips)]
        sockets = [listener.fileno() for listener in listeners]
        arguments = str(FIRST_CLIENT_SECONDS), ",".join(map(str, sockets)), *map(str, pipes)
        try:
            subprocess.run(
                helper_command(__name__, *arguments),
                pass_fds=sockets + pipes,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**os.environ, _KEY_VARIABLE: key.hex()},
                start_new_session=True,
                check=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else error.stderr.decode(errors="replace")
            raise ConfigError(f"cannot start a store process for {address!r}: {cause}") from None
        return bound_address(listeners[0])


def main() -> None:
    """The store process.

    Its arguments are the seconds to wait for a first client, the listening sockets, the pipe by
    which `held_store_process` keeps it alive, and ``ranks_done_fd`` if there is one.
    """
    from ucomm.bootstrap.store.server import StoreServer

    processes.block_checkpoint_signals()
    key = bytes.fromhex(os.environ[_KEY_VARIABLE])
    seconds, sockets, hold, *ranks_done_fds = sys.argv[1:]
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    os.chdir("/")
    if os.fork() == 0:  # the caller reaps the first process at once, and init reaps this one
        os.dup2(1, 2)
        server = StoreServer([socket.socket(fileno=int(fd)) for fd in sockets.split(",")], key)
        server.serve_while_used(int(hold), float(seconds), list(map(int, ranks_done_fds)))
    os._exit(0)
