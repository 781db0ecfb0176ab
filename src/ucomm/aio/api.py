"""The functions of ``ucomm.aio``."""

import asyncio
import os
from asyncio.events import _get_running_loop
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ucomm.aio import addresses, handshake, ucx_info
from ucomm.aio.addresses import UCXAddress
from ucomm.aio.config import Settings, size_limit, time_limit
from ucomm.aio.context import get_app_context
from ucomm.aio.endpoint import Endpoint
from ucomm.aio.exceptions import UCXConfigError
from ucomm.aio.listener import Handler, Listener, ListenSocket, current_or_default_loop
from ucomm.aio.recv_queue import LOCK, RecvTicket
from ucomm.aio.tags import Kind, context_of, tag_number
from ucomm.aio.transport import raw_output
from ucomm.bootstrap.store.address import LOOPBACK, is_wildcard

_PROGRESS_MODES = (None, "blocking", "polling", "thread", "thread-polling")

_own_listener: ListenSocket | None = None
_own_token = b""


def init(
    options: Mapping[str, object] | None = None,
    env_takes_precedence: bool = False,
    progress_mode: str | bool | None = None,
    enable_delayed_submission: bool | None = None,
    enable_python_future: bool | None = None,
    connect_timeout: float | None = None,
    *,
    blocking_progress_mode: bool | None = None,
    max_message_size: int | None = None,
) -> None:
    """Choose UCX's options, such as ``{"TLS": "tcp"}``, before anything else is called.

    They override the environment, unless ``env_takes_precedence``. Raises ConfigError for an
    unknown option or a bad value. The arguments about progress and futures have no effect.
    """
    if not isinstance(progress_mode, bool) and progress_mode not in _PROGRESS_MODES:
        raise UCXConfigError(f"init: progress_mode is {progress_mode!r}, which is none of UCXX's")
    app = get_app_context()
    with LOCK:
        if app.chosen is not None:
            raise RuntimeError("ucomm.aio is in use already; call reset() before init()")
        settings = Settings(options, env_takes_precedence, connect_timeout, max_message_size)
        settings.check()
        app.chosen = settings


def reset() -> None:
    """Close every listener and endpoint and release UCX, so that ``init`` may be called again.

    It first delivers what was sent, and raises UCXConnectionReset at the end if it could not.
    """
    get_app_context().reset()


def progress() -> bool:
    """Drive UCX once, and return whether anything happened. A running loop does this itself."""
    if (loop := _get_running_loop()) is not None:
        get_app_context().poller.attach(loop)
    return get_app_context().progress()


def continuous_ucx_progress(event_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Have a loop serve the listeners and endpoints. Any other call in the loop does so too."""
    loop = event_loop or current_or_default_loop()
    if loop is None:
        raise RuntimeError("continuous_ucx_progress needs an event loop, and this thread has none")
    if loop is _get_running_loop():
        get_app_context().poller.attach(loop)
    else:
        loop.call_soon_threadsafe(get_app_context().poller.attach, loop)


def stop_notifier_thread() -> None:
    """Do nothing: there is no such thread."""


def fence() -> None:
    """Do nothing: the messages to a process start in the order in which they were sent."""


async def flush() -> None:
    """Call ``Endpoint.flush`` on every endpoint of the process."""
    app = get_app_context()
    app.poller.attach(asyncio.get_running_loop())
    for connection in list(app.connections.values()):
        for channel in list(connection.channels.values()):
            await channel.wait_for(list(channel.sends))
        await connection.wait_delivered()


def _current_settings() -> Settings:
    """Return the settings without fixing them, so that ``init`` can still be called."""
    return get_app_context().chosen or Settings()


def get_config() -> dict[str, str]:
    """Return UCX's options, by their names without ``UCX_``."""
    return _current_settings().in_effect()


def get_ucx_version() -> tuple[int, int, int]:
    """Return the version of the UCX that is loaded."""
    return ucx_info.version()


def get_active_transports() -> set[str]:
    """Return the names of the transports that UCX can use here, with these options."""
    return _current_settings().active_transports()


def get_ucp_context_info() -> str:
    """Return UCX's description of its memory domains and transports, with TCP kept to loopback."""
    return _current_settings().info.context


def get_ucp_worker_info() -> str:
    """Return UCX's description of a worker with those transports."""
    return _current_settings().info.worker


def register_am_allocator(allocator: Callable[[int], Any], allocator_type: str) -> None:
    """Have ``am_recv`` use ``allocator(nbytes)`` for what is sent from "host" or "cuda" memory."""
    if allocator_type not in ("host", "cuda"):
        raise ValueError(f"allocator_type is {allocator_type!r}, but must be 'host' or 'cuda'")
    if not callable(allocator):
        raise TypeError(f"an allocator is a function of a size, not {allocator!r}")
    get_app_context().allocators[allocator_type] = allocator


def _listen(
    handler: Handler,
    host: str | None,
    port: int,
    key: bytes,
    connect_timeout: float | None = None,
    max_message_size: int | None = None,
) -> ListenSocket:
    app = get_app_context()
    address = addresses.default_host() if host is None else addresses.checked_host(host), port
    with LOCK:
        seconds = time_limit(connect_timeout, app.settings.connect_seconds)
        limit = size_limit(max_message_size, app.settings.max_message_size)
        listener = ListenSocket(app, handler, address, key, seconds, limit)
    if (loop := current_or_default_loop()) is not None:
        continuous_ucx_progress(loop)
    return listener


def create_listener(
    callback_func: Handler,
    port: int | None = 0,
    endpoint_error_handling: bool = True,
    connect_timeout: float | None = None,
    *,
    host: str | None = None,
    token: str | bytes | None = None,
    max_message_size: int | None = None,
) -> Listener:
    """Listen, and call ``callback_func(endpoint)`` for each client; a coroutine runs as a task.

    ``host`` is the address to bind, by default 127.0.0.1. Port 0 picks a free one. With a
    ``token``, clients that have the same are admitted; without, only this user's on this host.
    Failures are always detected, whatever ``endpoint_error_handling`` says.
    """
    if not callable(callback_func):
        raise TypeError(f"create_listener needs a function to call, not {callback_func!r}")
    number, key = addresses.checked_port(port or 0), addresses.checked_token(token)
    return Listener._create(
        _listen(callback_func, host, number, key, connect_timeout, max_message_size)
    )


def get_endpoint(
    ip_address: str,
    port: int,
    endpoint_error_handling: bool = True,
    connect_timeout: float | None = None,
    *,
    token: str | bytes | None = None,
    max_message_size: int | None = None,
) -> Endpoint:
    """Return an endpoint at once. It connects on first use, or when it is awaited."""
    app = get_app_context()
    connect = partial(
        handshake.connect,
        app,
        addresses.checked_host(ip_address) or LOOPBACK,
        addresses.checked_port(port),
        addresses.checked_token(token),
        time_limit(connect_timeout, app.settings.connect_seconds),
    )
    return Endpoint._create(connect, size_limit(max_message_size, app.settings.max_message_size))


async def create_endpoint(
    ip_address: str,
    port: int,
    endpoint_error_handling: bool = True,
    connect_timeout: float | None = None,
    *,
    token: str | bytes | None = None,
    max_message_size: int | None = None,
) -> Endpoint:
    """Connect to a listener. Raises UCXNotConnected, or a subclass that says why not."""
    lazy = get_endpoint(
        ip_address, port, True, connect_timeout, token=token, max_message_size=max_message_size
    )
    assert lazy._connector is not None
    return Endpoint._create(await lazy._connector(), lazy.max_message_size)


def _keep_open(endpoint: Endpoint) -> None:
    endpoint.set_close_callback(endpoint.abort)  # which holds it until the other side closes


def get_worker_address() -> UCXAddress:
    """Return the address at which other processes can send this one messages with forced tags.

    The first call starts a listener on the default host, which admits only holders of the address.
    """
    global _own_listener, _own_token
    with LOCK:
        if _own_listener is None or _own_listener.socket.fileno() < 0:
            _own_token = os.urandom(32)
            _own_listener = _listen(_keep_open, None, 0, _own_token)
        elif (loop := _get_running_loop()) is not None:
            get_app_context().poller.attach(loop)
        host = addresses.get_address() if is_wildcard(_own_listener.ip) else _own_listener.ip
        return addresses.pack_worker_address(host, _own_listener.port, _own_token)


def get_ucx_address_from_buffer(buffer: Any) -> UCXAddress:
    """Rebuild a worker address from its bytes. Raises ValueError if they are not one."""
    return UCXAddress(buffer)


async def create_endpoint_from_worker_address(
    address: Any, endpoint_error_handling: bool = True
) -> Endpoint:
    """Connect to a process by its ``get_worker_address``. Every tag counts as forced."""
    host, port, token = addresses.unpack_worker_address(UCXAddress(address))
    endpoint = await create_endpoint(host, port, token=token)
    endpoint._forces_tags = True
    return endpoint


async def recv(buffer: Any, tag: Any) -> int:
    """Receive a message with a forced tag from any process, as ``Endpoint.recv`` does."""
    app, target = get_app_context(), raw_output(buffer)
    key = context_of(0, Kind.TAGGED), tag_number(tag)
    app.poller.attach(asyncio.get_running_loop())
    return await RecvTicket("recv", app.forced, key, None).receive_into(target)
