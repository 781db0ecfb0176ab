"""Reads the profiling options from the environment."""

import os
from typing import NamedTuple, Self

from ucomm._util import env_vars
from ucomm._util.format import parse_natural
from ucomm.errors import ConfigError

DEFAULT_LIMIT = 250_000
MAX_LIMIT = 100_000_000


class ProfileOptions(NamedTuple):
    """What to record: the table, a trace, NVTX ranges, or several of them."""

    stats: bool
    trace: str
    """The trace file's path; empty for no trace."""
    limit: int
    """The most events that one rank may have in the trace."""
    nvtx: bool

    @classmethod
    def from_environment(cls) -> Self:
        """Read the options. Raises ConfigError for a bad value."""
        limit = os.environ.get(env_vars.TRACE_LIMIT, "").strip() or str(DEFAULT_LIMIT)
        if not 1 <= parse_natural(limit) <= MAX_LIMIT:
            raise ConfigError(
                f"{env_vars.TRACE_LIMIT} is {limit!r}, but must be a whole number from 1 to "
                f"{MAX_LIMIT}"
            )
        trace = os.environ.get(env_vars.TRACE, "")
        return cls(_switch(env_vars.STATS), trace, int(limit), _switch(env_vars.NVTX))


def _switch(name: str) -> bool:
    value = os.environ.get(name, "").strip()
    if value not in ("", "0", "1"):
        raise ConfigError(f"{name} is {value!r}, but must be 1 or 0")
    return value == "1"
