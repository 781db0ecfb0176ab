from libc.stdint cimport int32_t, int64_t, uint64_t

from ucomm.core.sys.list cimport Entry, ListNode
from ucomm.core.transport.engine cimport Completion, Engine, Mapping, ProgressHook
from ucomm.core.ucx.ucp cimport ucp_ep_h


# Identifies a MemoryHandle. It is random, so knowing it is also the permission to access it.
cdef struct HandleId:
    uint64_t high
    int64_t low

# The memory that a MemoryHandle exposes.
cdef struct ExposedMemory:
    Entry entry  # in the engine's table of control handlers, until it is revoked
    char* data
    int64_t nbytes

# The header of one chunk of a put or get, and of its answer.
cdef struct RkeyHeader:
    HandleId handle
    int64_t serial  # of the put or get
    int64_t start  # in the handle's memory
    int64_t length
    uint64_t remote  # the origin's number for its endpoint
    int32_t writes  # it is a put
    int32_t refused  # in an answer: the handle is closed, or the range invalid

# One put or get. Its outcome is `DOES_NOT_FIT` if the owner refuses it.
cdef struct RkeyAccess:
    Completion operation
    ListNode link  # in its endpoint's `unsent` or `unanswered`
    HandleId handle
    char* data  # the local buffer
    int64_t start  # the offset in the handle's memory
    int64_t nbytes
    bint writes
    bint refused
    int64_t serial
    int64_t sent  # bytes whose chunks have been sent
    int64_t answered  # bytes whose chunks have been answered

# An endpoint to the worker of one owner, with its pending puts and gets.
cdef struct RkeyEndpoint:
    ProgressHook hook
    Mapping mapping  # has the engine close it before the worker is destroyed
    Entry entry  # by which answers find it
    Engine* engine
    ucp_ep_h endpoint
    bint broken
    ListNode unsent  # accesses with chunks still to send
    ListNode unanswered  # those that only wait for answers
    int64_t unanswered_cost  # the cost of the chunks that the owner has yet to answer
    int64_t serials  # the last serial number used
