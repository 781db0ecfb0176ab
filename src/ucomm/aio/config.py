"""The options of ``init``, and the creation of UCX workers with them."""

import contextlib
import enum
import operator
import os
import re
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ucomm.aio import ucx_info
from ucomm.aio.exceptions import UCXConfigError
from ucomm.aio.transport import prepare_worker
from ucomm.bootstrap.store.address import is_loopback
from ucomm.bootstrap.wireup import interfaces
from ucomm.bootstrap.wireup.interfaces import Interface
from ucomm.core.ucx import config, resource_limits, worker_settings
from ucomm.core.ucx.tls import SHARED_MEMORY, allows
from ucomm.core.worker.worker import Worker
from ucomm.errors import ConfigError
from ucomm.runtime.rendezvous import Timeouts

MAX_MESSAGE_SIZE = 4 << 30
CONNECT_SECONDS = 30.0

_environment_lock = threading.RLock()


class Scope(enum.Enum):
    """The peers that a worker serves, when it listens on no network interface."""

    HOST = enum.auto()  # by shared memory
    LOOPBACK = enum.auto()  # by TCP


class UcxInfo(NamedTuple):
    """UCX's description of a context and worker that have every transport."""

    context: str
    worker: str
    moves_device_memory: bool


def size_limit(value: Any, default: int) -> int:
    """Return a valid ``max_message_size``, or the default for None."""
    if value is None:
        return default
    with contextlib.suppress(TypeError):
        if operator.index(value) >= 0 and not isinstance(value, bool):
            return operator.index(value)
    raise UCXConfigError(f"max_message_size is {value!r}, but must be a number of bytes")


def time_limit(value: Any, default: float) -> float:
    """Return a valid ``connect_timeout``, or the default for None."""
    if value is None:
        return default
    if not (isinstance(value, int | float) and value > 0):
        raise UCXConfigError(f"connect_timeout is {value!r}, but must be a number of seconds")
    return float(value)


class Settings:
    """The arguments of ``init``, validated, and a factory of workers that follow them."""

    def __init__(
        self,
        options: Mapping[str, object] | None = None,
        env_takes_precedence: bool = False,
        connect_timeout: float | None = None,
        max_message_size: int | None = None,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"init: options must be a dict, not {options!r}")
        self.connect_seconds = time_limit(connect_timeout, CONNECT_SECONDS)
        self.max_message_size = size_limit(max_message_size, MAX_MESSAGE_SIZE)
        self.failure_seconds = Timeouts.from_environment().failure
        self._options = dict(_option(*item) for item in (options or {}).items())
        for name in self._options if env_takes_precedence else ():
            self._options[name] = os.environ.get(f"UCX_{name}", self._options[name])

    def check(self) -> None:
        """Raise ConfigError for an option that UCX does not know, or refuses."""
        if not self._options:
            return
        with contextlib.suppress(ConfigError):  # the options may override what is wrong
            Settings().info  # noqa: B018  # loads UCX's modules, which bring options of their own
        for name, value in self._options.items():
            if problem := ucx_info.option_error(name, value):
                raise UCXConfigError(f"init: option {name}={value!r}: {problem}")
        try:
            self.info  # noqa: B018  # a transport reads its values only as it starts
        except ConfigError as error:
            given = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
            raise UCXConfigError(f"init: with {given}: {error}") from None

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        """Put the options in the environment, where UCX reads them, for the block."""
        with _environment_lock:
            names = [f"UCX_{name}" for name in self._options]
            before = {name: os.environ[name] for name in names if name in os.environ}
            os.environ.update(zip(names, self._options.values(), strict=True))
            try:
                yield
            finally:
                for name in names:
                    del os.environ[name]
                os.environ.update(before)

    def shared_memory(self) -> list[str]:
        """List the shared-memory transports for a worker of this host.

        That is only the first usable one, unless the user has set UCX_TLS.
        """
        with self._applied():
            lacking = resource_limits.lacking_queue_memory()
            chosen = config.given("TLS")
        kinds = [kind for kind in SHARED_MEMORY if allows(chosen, kind) and kind not in lacking]
        return kinds if chosen else kinds[:1]

    def scope_for(self, own_ip: str, peer_ip: str) -> Scope | Interface:
        """Choose where UCX listens for a peer, from the two ends of the handshake's socket."""
        if is_loopback(own_ip):
            return Scope.LOOPBACK
        if interface := interfaces.for_connection(own_ip, peer_ip):
            return Scope.LOOPBACK if interface.name == "lo" else interface
        with self._applied():
            if config.given("NET_DEVICES") is not None:
                return Scope.LOOPBACK  # which that setting overrides
        raise UCXConfigError(
            f"the interface that leads from {own_ip} to {peer_ip} has no address for UCX to listen "
            "on; name another in UCX_NET_DEVICES"
        )

    def _defaults(self, scope: Scope | Interface | None) -> dict[str, str]:
        kinds = self.shared_memory() if scope is Scope.HOST else () if scope else SHARED_MEMORY
        defaults = worker_settings.worker_defaults(
            one_host=scope is Scope.HOST,
            loopback_only=not isinstance(scope, Interface),
            failure_seconds=self.failure_seconds,
            lacking=[kind for kind in SHARED_MEMORY if kind not in kinds],
        )
        if isinstance(scope, Interface) and "TCP_CONN_NB" in defaults:
            defaults |= worker_settings.interface_defaults(
                scope.name, is_bridge=scope.is_bridge, is_ipv6=":" in scope.ip
            )
        # Liveness sockets report a death sooner, and UCX's probes would wake an idle process.
        return defaults | {"KEEPALIVE_INTERVAL": "inf"}

    def new_worker(self, scope: Scope | Interface | None) -> Worker:
        """Create a worker. With no scope it has every transport, but listens only on loopback."""
        oversubscribed = os.cpu_count() == 1  # else a yield could cost the loop a whole time slice
        with self._applied():
            try:
                worker = Worker(None, self._defaults(scope), oversubscribed, self.failure_seconds)
            except ConfigError as error:
                raise UCXConfigError(*error.args) from None
        prepare_worker(worker)
        return worker

    @cached_property
    def info(self) -> UcxInfo:
        """Start a temporary worker, and return what UCX reports about it."""
        worker = self.new_worker(None)
        try:
            return UcxInfo(*ucx_info.describe(worker))
        finally:
            worker.leave()

    def active_transports(self) -> set[str]:
        return set(re.findall(r"^#\s+resource\b.*\s(\w+)/\S+\s*$", self.info.context, re.M))

    def in_effect(self) -> dict[str, str]:
        """Return UCX's options, without our defaults for TLS and NET_DEVICES, which vary."""
        with self._applied():
            defaults = self._defaults(None)
            ours = {
                name: config.given(name) or value
                for name, value in defaults.items()
                if name not in ("TLS", "NET_DEVICES")
            }
            return ucx_info.current_settings() | ours | self._options


def _option(name: object, value: object) -> tuple[str, str]:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Z][A-Z0-9_]*", name)):
        raise UCXConfigError(f"init: {name!r} is no option of UCX; those look like 'TLS'")
    if isinstance(value, bool):
        value = "y" if value else "n"
    if not (isinstance(value, str | int | float) and str(value).isprintable()):
        raise UCXConfigError(f"init: option {name} is {value!r}, but must be text or a number")
    return name.removeprefix("UCX_"), str(value)
