"""The codes and limits of the store's key-value protocol.

The server starts a connection with `MAGIC`, and both sides authenticate (``_util/auth.py``). Then
the client sends requests, and each gets one reply. Both are frames (``_util/framing.py``). The same
connections carry the requests in ``monitor/protocol.py``, whose codes are 8 to 16.
"""

MAGIC = b"ucomm/1\n"

MAX_KEY_BYTES = 4096
MAX_VALUE_BYTES = 16 << 20
MAX_FRAME_BYTES = 2 * MAX_VALUE_BYTES + 2 * MAX_KEY_BYTES  # compare_and_set sends two values
MAX_RANGE = 512  # keys in one PEEK_RANGE, whose reply is a marshalled list

# Requests. CANCEL has no reply of its own: it makes a waiting request answer CANCELLED.
SET, GET, ADD, COMPARE_AND_SET, DELETE, BARRIER, CANCEL = range(1, 8)
CLOSE_UNUSED_LISTENERS, PEEK_RANGE = 17, 18
# Replies.
DONE, CANCELLED, INVALID = range(128, 131)
