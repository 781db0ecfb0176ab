"""The store's wire format.

Both sides prove that they hold the token, which itself never travels::

    server: MAGIC, nonce
    client: nonce, proof
    server: ADMITTED, proof        (or REFUSED)

Then each request gets one reply. Either is a frame: its length, a one-byte code, and fields
that each start with their own length. Lengths take four bytes, big-endian.

A rank also keeps one connection as its *line*: it sends ENROL, then START, and FAREWELL when it
leaves. After START the store sends bulletins (see ``store_events.pyx``): a kind, a rank
and a value, in four bytes each, little-endian.
"""

import hmac
from collections.abc import Sequence

from ucomm.errors import ConfigError

MAGIC = b"ucomm/1\n"
NONCE_BYTES = 16
PROOF_BYTES = 32
ADMITTED, REFUSED = b"+", b"-"

MAX_KEY_BYTES = 4096
MAX_VALUE_BYTES = 16 << 20
MAX_FRAME_BYTES = 2 * MAX_VALUE_BYTES + 2 * MAX_KEY_BYTES  # compare_and_set sends two values
MAX_FIELDS = 3
MAX_RANKS = 1 << 20
MAX_FAILURE_SECONDS = 86400
_LENGTH_BYTES = 4

# Requests. CANCEL has no reply of its own: it makes a waiting request answer CANCELLED.
SET, GET, ADD, COMPARE_AND_SET, DELETE, BARRIER, CANCEL = range(1, 8)
# Requests to the monitor. START and FAREWELL have no reply.
REGISTER, SUBSCRIBE, DEREGISTER, REPORT, AGREE, ABORT, DUMP, COUNT_LIVE, CLOCK = range(8, 17)
MONITOR_REQUESTS = range(REGISTER, CLOCK + 1)
# Replies.
DONE, CANCELLED, INVALID = range(128, 131)
# Bulletins.
LEFT, FAILED, ABORTED, DUMP_WANTED, GIVE_UP = range(1, 6)
EVENT_BYTES = 12

LAUNCHERS = "launchers"  # the job that the launchers of a job's hosts enrol as

Frame = tuple[int, list[bytes]]


class ProtocolError(Exception):
    """The other side sent something that is not a valid frame."""


def token_key(token: str) -> bytes:
    """Check a token and turn it into a key for `proof`."""
    if not isinstance(token, str):
        raise TypeError(f"a store token is a string, not {type(token).__name__}")
    if not token:
        raise ConfigError("the store token is empty; give every rank the same random string")
    return token.encode(errors="surrogatepass")


def proof(key: bytes, role: bytes, server_nonce: bytes, client_nonce: bytes) -> bytes:
    """Answer the challenge. ``role`` stops one side's proof from serving as the other's."""
    return hmac.digest(key, role + server_nonce + client_nonce, "sha256")


def pack_frame(code: int, fields: Sequence[bytes] = ()) -> bytes:
    """Encode a request or a reply."""
    parts = [bytes([code])]
    for field in fields:
        parts += [len(field).to_bytes(_LENGTH_BYTES), field]
    return b"".join([sum(map(len, parts)).to_bytes(_LENGTH_BYTES), *parts])


def pack_event(kind: int, rank: int, value: int = 0) -> bytes:
    """Encode what the store sends on a line."""
    return b"".join(number.to_bytes(4, "little") for number in (kind, rank, value))


def unpack_event(event: bytes) -> list[int]:
    """The inverse of `pack_event`."""
    return [int.from_bytes(event[at : at + 4], "little") for at in (0, 4, 8)]


def take_frame(buffer: bytearray) -> Frame | None:
    """Remove the first frame from ``buffer``; None if it is not complete yet."""
    if len(buffer) < _LENGTH_BYTES:
        return None
    length = int.from_bytes(buffer[:_LENGTH_BYTES])
    if not 1 <= length <= MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {length} bytes")
    end = _LENGTH_BYTES + length
    if len(buffer) < end:
        return None
    code = buffer[_LENGTH_BYTES]
    fields: list[bytes] = []
    position = _LENGTH_BYTES + 1
    while position < end:
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(buffer[position:start])
        if position > end or len(fields) == MAX_FIELDS:
            raise ProtocolError("fields that do not fit their frame")
        fields.append(bytes(buffer[start:position]))
    del buffer[:end]
    return code, fields


def report_interval(size: int) -> float:
    """The seconds between a stalled rank's reports."""
    return 0.25 * max(1.0, size / 128)
