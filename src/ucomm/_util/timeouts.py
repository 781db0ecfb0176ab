"""Timeouts and deadlines, and the environment variables that set a job's time limits.

A timeout is a number of seconds, and a deadline is a time on the monotonic clock. For both, None
means no limit.
"""

import os
import time

from ucomm._util import env_vars
from ucomm.errors import ConfigError

MAX_SETTING_SECONDS = 86400


def check_timeout(timeout: float) -> float:
    """Return a caller's ``timeout`` argument as a float, or raise TypeError or ValueError."""
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return float(timeout) if timeout < 1e300 else float("inf")  # a huge int would overflow


def deadline_after(timeout: float | None) -> float | None:
    """Turn a timeout into a deadline. One too long for the system's timers counts as no limit."""
    if timeout is None or (seconds := check_timeout(timeout)) >= 1e9:
        return None
    return time.monotonic() + seconds


def time_left(deadline: float | None) -> float | None:
    """Turn a deadline into a timeout, which is 0 once the deadline has passed."""
    return None if deadline is None else max(0.0, deadline - time.monotonic())


def failure_seconds() -> float:
    """How long a host may be silent before its ranks count as failed."""
    return _read_seconds(env_vars.FAILURE_TIMEOUT, 60, minimum=3)


def slow_wait_seconds() -> float:
    """How long a wait may last before it is logged."""
    return _read_seconds(env_vars.SLOW_WAIT, 60, minimum=1)


def join_seconds() -> float:
    """How long to wait for a job's store, and for its other launchers."""
    return _read_seconds(env_vars.JOIN_TIMEOUT, 300, minimum=1)


def _read_seconds(variable: str, default: float, minimum: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = -1
    if not minimum <= seconds <= MAX_SETTING_SECONDS:
        raise ConfigError(
            f"{variable}={text!r} is not a number of seconds from {minimum:g} to "
            f"{MAX_SETTING_SECONDS}"
        )
    return seconds
