"""A store in a process of its own, for jobs that are started without the launcher."""

import os
import resource
import socket
import sys

from ucomm.bootstrap import wire
from ucomm.bootstrap.address import bound_address, listen
from ucomm.bootstrap.interpreter import helper_command
from ucomm.core.errors import ConfigError

FIRST_CLIENT_SECONDS = 60.0
_KEY_VARIABLE = "UCOMM_STORE_KEY"  # unlike its arguments, a process's environment is private


def start_store_process(address: str, token: str, vacancy: int | None = None) -> str:
    """Serve a store on ``address`` until its last client has gone; return the bound address.

    The process is detached from the caller, so the other ranks keep their store if it dies. It
    keeps a copy of the descriptor ``vacancy`` open until the last rank has left.
    """
    import subprocess  # only rank 0 pays for this import

    key = wire.token_key(token)
    kept = [] if vacancy is None else [vacancy]
    with listen(address) as listener:
        try:
            subprocess.run(
                helper_command(__name__, str(FIRST_CLIENT_SECONDS), *map(str, kept)),
                pass_fds=kept,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**os.environ, _KEY_VARIABLE: key.hex()},
                start_new_session=True,
                check=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            cause = error if isinstance(error, OSError) else error.stderr.decode(errors="replace")
            raise ConfigError(f"cannot start a store process for {address!r}: {cause}") from None
        return bound_address(listener)


def main() -> None:
    """Serve on the listening socket that is this process's standard input."""
    from ucomm.bootstrap.server import StoreServer

    key = bytes.fromhex(os.environ[_KEY_VARIABLE])
    listener = socket.socket(fileno=0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.chdir("/")
    if os.fork() == 0:  # the caller reaps the first process at once, and init reaps this one
        os.dup2(1, 2)
        server = StoreServer(listener, key)
        server.await_first_client(float(sys.argv[1]))
        for vacancy in sys.argv[2:]:
            server.serve_until_ranks_have_left()
            os.close(int(vacancy))
        server.serve_while_used()
    os._exit(0)
