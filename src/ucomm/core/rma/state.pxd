# One rank's state in a window: the memory that it exposes as a target, and its work as an origin.
#
# Ranks that map each other's memory work on it directly. Otherwise an origin sends RMA requests,
# which the target's engine carries out one at a time and answers in order. Either way a lock guards
# each atomic operation on a rank's memory, so any dtype and op is atomic. UCX's own atomics cover
# only integers, and not on endpoints that report failures.

from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcmp, memcpy

from ucomm.core.datatype.layout cimport Node
from ucomm.core.datatype.reduction cimport CLONGDOUBLE, LONGDOUBLE, reduce_inputs
from ucomm.core.datatype.view cimport BufferView, download_view, pack_view
from ucomm.core.p2p.connection cimport ControlHandler
from ucomm.core.rma.ucx_rma cimport RemoteMemory, Rma
from ucomm.core.sys.list cimport ListNode, insert_before
from ucomm.core.transport.engine cimport Completion, Engine, Peer, ProgressHook, Transfer


cdef enum:  # kinds of message
    ACCESS
    LOCK
    UNLOCK
    EVICT  # a rank that the sender knows to have left or failed, from the lock queue
    ANSWER  # to an access or an unlock
    LOCK_STATE
    BULK_REQUEST  # see ``bulk``. Data: a put's RTS
    BULK_ANSWER  # to a get. Data: its RTS, unless the target declines

cdef enum:  # ops, beside those of reductions
    REPLACE = 100
    KEEP
    SWAP_IF  # the data is the new item, and then the expected one

cdef enum:  # modes of a lock
    UNLOCKED
    SHARED
    EXCLUSIVE

cdef enum:  # states of a lock request; otherwise it is the rank to wait for
    GRANTED = -1
    UNDECIDED = -2
    ORPHANED = -3  # minus the rank that has left or failed with the lock

cdef enum:
    MESSAGE_BYTES = 131072  # at most
    MAX_ATOMIC_ITEM = 1024

cdef struct RmaHeader:  # of a message. Its runs of bytes follow, and then its data.
    int32_t kind
    int32_t rank  # the sender's
    int32_t op
    int32_t dtype
    uint32_t fingerprint
    int32_t fetches
    int32_t run_count
    int32_t outcome  # in an answer
    int64_t serial  # of the access; in LOCK_STATE, of the lock request
    int64_t low  # the bounds of the whole access; or a lock request's serial; or the lock's rank
    int64_t high
    int64_t offset  # of this chunk in the access's data
    int64_t length
    int64_t value  # the size of an item, a lock's mode or state, or the rank to evict

cdef struct Iov:  # a run of bytes in the window
    int64_t start
    int64_t length

cdef struct LockRequest:  # a rank's place in the queue for a lock
    int64_t ticket  # 0 if the rank has not asked for the lock
    int64_t serial
    int32_t mode
    int32_t state

cdef struct Locks:  # of one rank's memory. A LockRequest for every rank follows.
    int64_t spinlock  # in a direct window, for atomics and this queue: 1 + its holder's rank, or 0
    int64_t tickets
    char padding[48]

cdef struct RmaArgs:  # one put, get or atomic operation, as either API describes it
    int rank  # the target
    int op
    bint atomic
    bint fetches
    int dtype
    uint32_t fingerprint
    int64_t itemsize
    const Node* layout  # of the target's items; NULL if they are one run
    int64_t start  # in bytes, like the bounds
    int64_t low
    int64_t high
    int64_t nbytes
    BufferView source
    BufferView result  # where the old items go, if it fetches
    long double operands[4]  # the source and the result of an operation on one number
    long double old[2]
    int64_t outcome  # PENDING if it takes messages

cdef struct Access:  # an access or a lock operation that takes messages, at its origin
    Completion operation
    ListNode link
    int kind
    int bulk_state  # see ``bulk``
    bint confirms  # it finishes only when the target has answered
    int64_t value
    int64_t serial
    int64_t sent
    int64_t failure
    RmaArgs args

cdef struct Bulk:  # one end of the rendezvous that moves most of a large put or get
    Transfer transfer
    BufferView view
    int64_t serial  # of the access, at its target

cdef struct Target:  # one rank of the window, as this origin sees it
    ListNode busy  # in `busy_targets` while anything is unsent or unanswered
    Peer* peer
    char* data  # where this rank has it mapped, if the window is direct
    Locks* locks  # the same
    int64_t nbytes
    int64_t count  # of its items
    int64_t itemsize
    int64_t disp_unit  # in MPI, the bytes that one step of a displacement stands for
    int dtype
    uint32_t fingerprint
    bint started  # it is in the access epoch that `start` opened
    int lock_mode  # what this rank holds
    bint locking
    bint unlocking  # it has given up the lock, but `unlock` has yet to return
    int64_t lock_serial  # the serial of this rank's latest lock request
    int lock_state
    ListNode unsent
    ListNode unanswered
    int64_t in_flight  # the cost of the requests that it has yet to answer
    int64_t answered  # the serial of the latest access that it has worked on
    int64_t failure  # of an access that had finished here
    const char* packed_key  # NULL where UCX's RMA does not apply
    RemoteMemory remote
    Rma* rdma
    Bulk* own_bulk  # of our accesses to it; NULL until that is needed
    Bulk* served_bulk  # of its accesses to us

cdef struct Region:  # exposed memory
    int64_t address  # as origins name it
    bint written  # since the owner's last look
    BufferView view

cdef struct RmaState:  # everything of a window that the engine needs
    ProgressHook hook
    ControlHandler listener
    Engine* engine
    int rank
    int size
    bint direct
    bint dynamic
    bint has_rma  # its worker has UCX's RMA enabled
    bint fenced  # a fence has opened an epoch
    bint closing  # this rank starts nothing more
    Target* targets
    ListNode busy_targets
    void* regions  # a tree for `tsearch`, in the order of `compare_regions`
    ListNode backlog  # of requests from ranks that are not connected yet
    Locks* locks
    int64_t serials
    char* outgoing  # each of these three can hold one message
    char* answer
    char* operands


cdef inline LockRequest* queue_of(Locks* locks) noexcept nogil:
    return <LockRequest*>(locks + 1)


cdef inline size_t locks_bytes(int size) noexcept nogil:
    return (sizeof(Locks) + size * sizeof(LockRequest) + 127) // 128 * 128


cdef inline const BufferView* origin_view(const RmaArgs* args) noexcept nogil:
    """Return the origin's memory in a put or a get."""
    return &args.result if args.fetches else &args.source


cdef inline void keep_advancing(RmaState* rma) noexcept nogil:
    if rma.hook.link.next == NULL:
        insert_before(&rma.engine.hooks, &rma.hook.link)


cdef inline bint read_any(
        char* packed, const BufferView* view, int64_t offset, int64_t nbytes) noexcept nogil:
    """Read bytes of a view, whether on the host or a device. False if that failed."""
    if view.mem_info != NULL:
        return download_view(packed, view, offset, nbytes)
    pack_view(packed, view, offset, nbytes)
    return True


cdef inline bint same_item(
        int dtype, const char* first, const char* second, int64_t nbytes) noexcept nogil:
    """Compare two items bit by bit, but long doubles by value, since they have padding."""
    cdef long double[2] ours, theirs
    if dtype == LONGDOUBLE or dtype == CLONGDOUBLE:
        nbytes = min(nbytes, <int64_t>sizeof(ours))
        memcpy(ours, first, nbytes)  # which need not be aligned
        memcpy(theirs, second, nbytes)
        return ours[0] == theirs[0] and (dtype == LONGDOUBLE or ours[1] == theirs[1])
    return memcmp(first, second, nbytes) == 0


cdef inline void combine(
        int op, int dtype, char* operands, const char* old, int64_t nbytes,
        int64_t itemsize) noexcept nogil:
    """Apply an atomic operation to the old items, and leave the new ones in ``operands``."""
    cdef const void* sources[2]
    if op == SWAP_IF:
        if not same_item(dtype, old, operands + nbytes, nbytes):
            memcpy(operands, old, nbytes)
    elif op != REPLACE:
        sources[0], sources[1] = old, operands
        reduce_inputs(op, dtype, operands, NULL, sources, 2, nbytes // itemsize, 1)
