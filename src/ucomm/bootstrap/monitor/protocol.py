"""The requests that the monitor serves, and the events that it sends to ranks.

Requests arrive as frames on connections to the store. Each rank also keeps one connection as its
*liveness socket*, on which it sends REGISTER, then SUBSCRIBE, and DEREGISTER when it leaves. If the
socket closes without that, the rank has failed. After SUBSCRIBE the monitor writes events to it,
which a rank reads in ``core/fault/peer_monitor.pyx``.
"""

import struct

# Requests. SUBSCRIBE and DEREGISTER have no reply.
REGISTER, SUBSCRIBE, DEREGISTER, REPORT, AGREE, ABORT, DUMP, COUNT_LIVE, CLOCK = range(8, 17)
MONITOR_REQUESTS = range(REGISTER, CLOCK + 1)

# Kinds of event. GIVE_UP tells a finalizing rank that its pending collectives can never finish.
LEFT, FAILED, ABORTED, DUMP_WANTED, GIVE_UP = range(1, 6)
EVENT = struct.Struct("<III")  # kind, rank, value

MAX_JOB_SIZE = 1 << 20
MAX_JOB_NAME_BYTES = 4096
LAUNCHERS = "launchers"  # the job name under which per-host launchers register, like ranks


def pack_event(kind: int, rank: int, value: int = 0) -> bytes:
    """Encode an event. Only ABORTED has a value, which is the exit status."""
    return EVENT.pack(kind, rank, value)


def report_interval(size: int) -> float:
    """The seconds between a blocked rank's reports. Large jobs report less, to spare the store."""
    return 0.25 * max(1.0, size / 128)
