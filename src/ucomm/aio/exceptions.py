"""UCX-Py's and UCXX's exceptions. All but the warning derive from ``ucomm.Error``."""

from ucomm import errors

__all__ = [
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
]


class UCXBaseException(errors.Error):
    """Base of the exceptions of ``ucomm.aio``."""


class UCXError(UCXBaseException):
    """Catches the same as ``UCXBaseException``."""


class UCXConfigError(UCXError, errors.ConfigError):
    """An option is unknown or has a bad value, or a listener cannot have its address."""


class UCXCloseError(UCXError, errors.ClosedError):
    """The endpoint has been closed, at either end."""


class UCXCanceled(UCXError):
    """The endpoint has ended, for whatever reason, before the operation could finish."""


class UCXConnectionReset(UCXError, errors.TransportError, ConnectionResetError):
    """The other process has died, or the connection to it is lost."""


class UCXMsgTruncated(UCXError, errors.MismatchError, ValueError):
    """The buffer is too small for the message, which stays queued."""


class UCXExceedsLimitError(UCXError):
    """A message is larger than ``max_message_size``."""


class UCXNotConnected(UCXError, errors.TransportError, ConnectionError):
    """No connection could be made."""


class UCXUnreachable(UCXNotConnected):
    """Nothing listens at the address, or UCX has no transport to the process that does."""


class UCXRejectedError(UCXNotConnected):
    """The two sides have different tokens, or the other is no ucomm listener."""


class UCXTimedOutError(UCXNotConnected, TimeoutError):
    """The listener has not answered within ``connect_timeout``."""


class UCXWarning(UserWarning):
    """Never raised; programs written for UCX-Py may filter it."""


UCXCanceledError = UCXCanceled
UCXConnectionResetError = UCXConnectionReset
UCXEndpointTimeoutError = UCXTimedOutError
UCXMessageTruncatedError = UCXMsgTruncated
UCXNotConnectedError = UCXNotConnected
UCXUnreachableError = UCXUnreachable


# These are also UCXCanceled, because timing alone decides whether an operation starts before or
# after the endpoint ends, and a program must be able to catch both cases alike.


class EndpointClosed(UCXCloseError, UCXCanceled):
    """One of the two sides has closed the endpoint."""


class ConnectionLost(UCXConnectionReset, UCXCanceled):
    """The endpoint has ended without being closed."""
