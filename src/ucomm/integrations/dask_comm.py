"""A Dask communication backend over ``ucomm.aio``, for addresses that start with ``ucomm://``.

Dask finds it by an entry point. Each message is one ``send_multi``, so device frames stay on the
device.
"""

import logging
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import (
    BaseListener,
    Comm,
    CommClosedError,
    Connector,
    FatalCommClosedError,
)
from distributed.comm.tcp import BaseTCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.system import MEMORY_LIMIT
from distributed.utils import nbytes

from ucomm import aio

_PREFIX = "ucomm://"
_SERIALIZERS = ("cuda", "dask", "pickle", "error")
_MAX_MESSAGE_SIZE = MEMORY_LIMIT
_COMPRESSIBLE_BYTES = 64 << 20

logger = logging.getLogger("ucomm")


def _refuse_encryption(address: str, connection_args: dict[str, Any]) -> None:
    if connection_args.get("require_encryption"):
        raise RuntimeError(
            f"Dask's configuration requires encryption, which {_PREFIX}{address} does not have"
        )


def _host_to_bind(given: str) -> str | None:
    """Return the host to listen on, or None for aio's default.

    To Dask an empty host means all interfaces, which is of use only with a token.
    """
    serves_others = os.environ.get("UCOMM_AIO_TOKEN") and not os.environ.get("UCOMM_AIO_HOST")
    return given if given or serves_others else None


def _as_frame(received: Any) -> Any:
    return received if hasattr(received, "__cuda_array_interface__") else memoryview(received)


class UcommComm(Comm):
    """One connection between two of Dask's processes."""

    def __init__(self, endpoint: aio.Endpoint, peer_address: str | None, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        assert endpoint._channel is not None
        ours, theirs = endpoint._channel.socket_addresses
        self._endpoint = endpoint
        self._local_addr: str = _PREFIX + unparse_host_port(*ours)
        self._peer_addr: str = _PREFIX + (peer_address or unparse_host_port(*theirs))

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        return {"transport": self._endpoint.transport}

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        """Abort after any failure, as TCP does, or the pool's next user would get our answer."""
        try:
            yield
        except BaseException as error:
            self.abort()
            if isinstance(error, aio.UCXError):
                raise CommClosedError(f"in {self!r}: {error}") from error
            raise

    async def read(self, deserializers: Any = None) -> Any:
        with self._aborting_on_error():
            frames = await self._endpoint.recv_multi()
        try:
            return await from_frames(
                [_as_frame(frame) for frame in frames],
                deserialize=self.deserialize,
                deserializers=deserializers,
                allow_offload=self.allow_offload,
            )
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self!r}: the data is cut short") from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self.closed():
            raise CommClosedError(f"{self!r} is closed")
        compresses = self.handshake_options.get("compression")
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=_SERIALIZERS if serializers is None else serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            # The receiver would have to copy the pieces of a frame together again.
            frame_split_size=_COMPRESSIBLE_BYTES if compresses else sys.maxsize,
        )
        with self._aborting_on_error():
            await self._endpoint.send_multi(frames)
        return sum(map(nbytes, frames))

    async def close(self) -> None:
        await self._endpoint.close()

    def abort(self) -> None:
        self._endpoint.abort()

    def closed(self) -> bool:
        """Return whether it is closed, and the other side's last messages have been read."""
        return bool(self._endpoint.closed) and not self._endpoint._has_frames()


class UcommConnector(Connector):
    """Connects to a ``UcommListener``."""

    async def connect(self, address: str, deserialize: bool = True, **options: Any) -> UcommComm:
        _refuse_encryption(address, options)
        host, port = parse_host_port(address)
        try:
            endpoint = await aio.create_endpoint(host, port, max_message_size=_MAX_MESSAGE_SIZE)
        except (aio.UCXRejectedError, aio.UCXConfigError) as error:
            raise FatalCommClosedError(str(error)) from error
        except aio.UCXError as error:
            raise CommClosedError(str(error)) from error
        return UcommComm(endpoint, address, deserialize)


class UcommListener(BaseListener):
    """Listens at the address that Dask gives; without a host or a token, on loopback."""

    prefix = _PREFIX

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[UcommComm], Awaitable[None]],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(address, options)
        self.ip, self.port = parse_host_port(address, default_port)
        self.comm_handler = comm_handler
        self.deserialize = deserialize
        self.allow_offload = allow_offload
        self.default_host = default_host
        self.bound_address: tuple[str, int] | None = None
        self._listener: aio.Listener | None = None

    async def start(self) -> None:
        try:
            self._listener = aio.create_listener(
                self._serve,
                self.port,
                host=_host_to_bind(self.ip),
                max_message_size=_MAX_MESSAGE_SIZE,
            )
        except aio.UCXConfigError as error:
            raise error.__cause__ or error from None  # Dask looks at its errno, and tries another
        self.bound_address = self._listener.ip, self._listener.port

    def stop(self) -> None:
        if self._listener is not None:
            self._listener.close()

    async def _serve(self, endpoint: aio.Endpoint) -> None:
        if self._listener is None or self._listener.closed:
            endpoint.abort()
            return
        comm = UcommComm(endpoint, None, self.deserialize)
        comm.allow_offload = self.allow_offload
        try:
            await self.on_connection(comm)
        except CommClosedError:
            logger.debug("ucomm: %s hung up before Dask's handshake", comm.peer_address)
            return
        await self.comm_handler(comm)

    def get_host_port(self) -> tuple[str, int]:
        """Return the address that ``start`` has bound."""
        if self.bound_address is None:
            raise ValueError("this listener has not been started")
        return self.bound_address

    @property
    def listen_address(self) -> str:
        return f"{_PREFIX}{unparse_host_port(*self.get_host_port())}"

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return f"{_PREFIX}{unparse_host_port(ensure_concrete_host(host, self.default_host), port)}"


class UcommBackend(BaseTCPBackend):
    """The backend that Dask loads. Its addresses are a host and a port, like TCP's."""

    _connector_class = UcommConnector
    _listener_class = UcommListener
