# A site is one rank's share in a window: the memory that it exposes, and its state as an origin.
#
# Ranks that map each other's memory work on it directly. Otherwise an origin sends notes, which the
# target's engine carries out one at a time and answers in order. Either way one lock guards every
# atomic operation on a rank's memory, so any dtype and op is atomic. UCX's own atomics cover only
# integers, and not on endpoints that report failures.

from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcmp, memcpy

from ucomm.core.datatype.layout cimport Node
from ucomm.core.datatype.reduction cimport CLONGDOUBLE, LONGDOUBLE, fold
from ucomm.core.datatype.view cimport Part, download_part, read_part
from ucomm.core.p2p.connection cimport Listener
from ucomm.core.rma.ucx_rma cimport RemoteMemory, Rma
from ucomm.core.sys.list cimport Link, insert_before
from ucomm.core.transport.endpoint cimport post_control
from ucomm.core.transport.engine cimport Activity, Engine, Operation, Peer
from ucomm.core.transport.protocol cimport NOTICE


cdef enum:  # kinds of note
    ACCESS
    LOCK
    UNLOCK
    EVICT  # a rank that the sender knows to be gone, from the queue for the lock
    ANSWER  # to an access or an unlock
    LOCK_STATE

cdef enum:  # ops, beside those of reductions
    REPLACE = 100
    KEEP
    SWAP_IF  # the data is the new item, and then the expected one

cdef enum:  # modes of a lock
    UNLOCKED
    SHARED
    EXCLUSIVE

cdef enum:  # states of a claim to a lock; otherwise it is the rank to wait for
    GRANTED = -1
    UNDECIDED = -2
    ORPHANED = -3  # minus the rank that is gone with the lock

cdef enum:
    NOTE_BYTES = 131072  # at most
    MAX_ATOMIC_ITEM = 1024

cdef struct Note:  # then its runs, and then its data
    int32_t kind
    int32_t rank  # the sender's
    int32_t op
    int32_t dtype
    uint32_t fingerprint
    int32_t fetches
    int32_t run_count
    int32_t outcome  # in an answer
    int64_t serial  # of the access; in LOCK_STATE, of the claim
    int64_t low  # the bounds of the whole access; or a claim's serial, or the lock's owner
    int64_t high
    int64_t offset  # of this chunk in the access's data
    int64_t length
    int64_t value  # the size of an item, a lock's mode or state, or the rank to evict

cdef struct Run:
    int64_t start
    int64_t length

cdef struct Claim:
    int64_t ticket  # 0 if the rank has no claim
    int64_t serial
    int32_t mode
    int32_t state

cdef struct Locks:  # of one rank's memory. A claim for every rank follows.
    int64_t guard  # of a direct window: 1 + the rank that is in an atomic operation, or in here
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
    Part source
    Part result  # where the old items go, if it fetches
    long double operands[4]  # room for the source and the result of an operation on one number
    long double old[2]
    int64_t outcome  # PENDING if it takes messages

cdef struct Access:  # an access or a lock operation that takes messages, at its origin
    Operation operation
    Link link
    int kind
    bint confirms  # it finishes only when the target has answered
    int64_t value
    int64_t serial
    int64_t sent
    int64_t failure
    RmaArgs args

cdef struct Target:
    Link busy  # in the site's list while anything is unsent or unanswered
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
    bint claiming
    bint releasing  # it has given up the lock, but `unlock` has yet to return
    int64_t claim  # the serial of this rank's latest claim
    int claim_state
    Link unsent
    Link unanswered
    int64_t owed  # the cost of the notes that it has yet to answer
    int64_t answered  # the serial of the latest access that it has worked on
    int64_t failure  # of an access that had finished here
    const char* packed_key  # NULL where UCX's RMA does not apply
    RemoteMemory remote
    Rma* rma

cdef struct Region:  # exposed memory
    Link link
    int64_t address  # as origins name it
    bint written  # since the owner's last look
    Part part

cdef struct Site:
    Activity activity
    Listener listener
    Engine* engine
    int rank
    int size
    bint direct
    bint has_rma  # its worker has
    bint closing  # this rank starts nothing more
    Target* targets
    Link busy_targets
    Link regions
    Link backlog  # of notes from ranks that are not connected yet
    Locks* locks
    int64_t serials
    char* outgoing  # each of these three has room for a note
    char* answer
    char* operands


cdef inline Claim* claims_of(Locks* locks) noexcept nogil:
    return <Claim*>(locks + 1)


cdef inline size_t locks_bytes(int size) noexcept nogil:
    return (sizeof(Locks) + size * sizeof(Claim) + 127) // 128 * 128


cdef inline const Part* origin_part(const RmaArgs* args) noexcept nogil:
    """Return the origin's memory in a put or a get."""
    return &args.result if args.fetches else &args.source


cdef inline bint is_answered(int kind) noexcept nogil:
    return kind == ACCESS or kind == UNLOCK


cdef inline void keep_advancing(Site* site) noexcept nogil:
    if site.activity.link.next == NULL:
        insert_before(&site.engine.activities, &site.activity.link)


cdef inline void send_note(Site* site, int rank, Note* note, size_t length) noexcept nogil:
    cdef Peer* peer = site.targets[rank].peer
    note.rank = site.rank
    if rank == site.rank:
        site.listener.notify(site, peer, <const char*>note, length)
    else:
        post_control(peer, NOTICE, site.listener.entry.key.context, note, length)


cdef inline bint read_any(
        char* packed, const Part* part, int64_t offset, int64_t nbytes) noexcept nogil:
    """From the host or a device. False if that failed."""
    if part.residence != NULL:
        return download_part(packed, part, offset, nbytes)
    read_part(packed, part, offset, nbytes)
    return True


cdef inline bint same_item(
        int dtype, const char* first, const char* second, int64_t nbytes) noexcept nogil:
    """By their bits, except that a long double has bytes that mean nothing."""
    cdef const long double* ours = <const long double*>first
    cdef const long double* theirs = <const long double*>second
    if dtype == LONGDOUBLE or dtype == CLONGDOUBLE:
        return ours[0] == theirs[0] and (dtype == LONGDOUBLE or ours[1] == theirs[1])
    return memcmp(first, second, nbytes) == 0


cdef inline void combine(
        int op, int dtype, char* operands, const char* old, int64_t nbytes,
        int64_t itemsize) noexcept nogil:
    """Turn the operands into the items that take the place of the old ones."""
    cdef const void* sources[2]
    if op == SWAP_IF:
        if not same_item(dtype, old, operands + nbytes, nbytes):
            memcpy(operands, old, nbytes)
    elif op != REPLACE:
        sources[0], sources[1] = old, operands
        fold(op, dtype, operands, NULL, sources, 2, nbytes // itemsize, 1)
