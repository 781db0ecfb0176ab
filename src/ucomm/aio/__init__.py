"""Listeners and endpoints for asyncio, with the API of UCX-Py and UCXX; see docs/asyncio.md.

An ``Endpoint`` is one ``Channel`` of the ``PeerConnection`` between two processes, which sends
through a ``UcxEndpoint``. ``handshake`` sets those up, ``recv_queue`` matches receives to
messages, and ``context`` holds the state of the process. None of this belongs to a job.
"""

from ucomm._util.env_registry import warn_of_unknown as _warn_of_unknown
from ucomm.core.ucx import loader as _loader

_warn_of_unknown()
_loader.load()  # the compiled modules cannot be imported without it

from ucomm._util.version import VERSION as _VERSION
from ucomm.aio import exceptions
from ucomm.aio.addresses import UCXAddress, get_address
from ucomm.aio.api import (
    continuous_ucx_progress,
    create_endpoint,
    create_endpoint_from_worker_address,
    create_listener,
    fence,
    flush,
    get_active_transports,
    get_config,
    get_endpoint,
    get_ucp_context_info,
    get_ucp_worker_info,
    get_ucx_address_from_buffer,
    get_ucx_version,
    get_worker_address,
    init,
    progress,
    recv,
    register_am_allocator,
    reset,
    stop_notifier_thread,
)
from ucomm.aio.endpoint import Endpoint, TagProbeResult
from ucomm.aio.exceptions import *
from ucomm.aio.listener import Listener
from ucomm.errors import ConfigError

__version__ = _VERSION
__ucx_version__ = ".".join(map(str, get_ucx_version()))

__all__ = [
    "ConfigError",
    "Endpoint",
    "Listener",
    "TagProbeResult",
    "UCXAddress",
    "UCXBaseException",
    "UCXCanceled",
    "UCXCanceledError",
    "UCXCloseError",
    "UCXConfigError",
    "UCXConnectionReset",
    "UCXConnectionResetError",
    "UCXEndpointTimeoutError",
    "UCXError",
    "UCXExceedsLimitError",
    "UCXMessageTruncatedError",
    "UCXMsgTruncated",
    "UCXNotConnected",
    "UCXNotConnectedError",
    "UCXRejectedError",
    "UCXTimedOutError",
    "UCXUnreachable",
    "UCXUnreachableError",
    "UCXWarning",
    "continuous_ucx_progress",
    "create_endpoint",
    "create_endpoint_from_worker_address",
    "create_listener",
    "exceptions",
    "fence",
    "flush",
    "get_active_transports",
    "get_address",
    "get_config",
    "get_endpoint",
    "get_ucp_context_info",
    "get_ucp_worker_info",
    "get_ucx_address_from_buffer",
    "get_ucx_version",
    "get_worker_address",
    "init",
    "progress",
    "recv",
    "register_am_allocator",
    "reset",
    "stop_notifier_thread",
]
