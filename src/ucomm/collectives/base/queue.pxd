from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from ucomm.collectives.base.signature cimport Signature
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.p2p.connection cimport ControlHandler
from ucomm.core.sys.list cimport Entry, ListNode, is_empty
from ucomm.core.transport.engine cimport Completion, Engine, Peer, ProgressHook


cdef enum:  # kinds of message in a route agreement
    QUERY  # to a child: the parent wants a GPU route
    ROUTE_CHOICE  # to the parent: the sender and all below it do
    DECISION  # to a child: all ranks do
    DECLINE  # some rank does not

cdef enum:
    RADIX = 16  # of the tree of ranks

cdef struct RouteHeader:  # what each message starts with
    uint64_t context
    int64_t sequence
    int32_t kind
    int32_t rank

cdef struct RouteMessage:  # its data follows it
    ListNode link
    Peer* sender
    RouteHeader header
    size_t length

cdef struct RouteMailbox:  # a communicator's
    Entry entry  # whose owner is the queue
    ListNode waiting
    bint declines_unasked  # where a rank that has moved on leaves no trace in shared memory

cdef enum:
    REMEMBERED = 64  # signatures
    EVERYONE = -2  # as the peer of an outgoing block
    NOBODY = -1

cdef struct Revocation:  # why a queue's collectives fail; also the control message that says so
    int64_t outcome  # PENDING in a probe, which only asks whether the first signature is agreed
    int64_t sequence  # of the first collective that it ends
    int32_t ranks[2]
    Signature signatures[2]

cdef struct CollQueue:  # a communicator's collectives, which run one at a time in call order
    ProgressHook hook
    ControlHandler listener
    Engine* engine
    uint64_t context
    int rank
    int size
    Peer** peers
    ListNode tasks
    int64_t sequence
    int64_t moves  # changes whenever the first task makes progress
    int64_t idle_rounds  # how often it has been advanced in vain since
    uint32_t history
    uint32_t refusals  # of calls since the last task
    ListNode probes  # about the current collective, or a later one
    Revocation revocation
    int64_t* sleepers  # a bit for each rank, in shared memory; or NULL
    int awaited  # the rank that a task on shared memory has last found behind
    void* segments
    RouteMailbox route_mailbox
    Signature remembered[REMEMBERED]

cdef struct Task:  # what the queue knows of one collective
    ListNode place
    Completion operation
    CollQueue* queue
    void* request
    Signature signature
    bint (*advance)(Task* task) noexcept nogil  # NULL if it only keeps a place
    bint (*proceed)(Task* task) noexcept nogil  # takes over once the devices are ready
    void (*halt)(Task* task) noexcept nogil
    bint (*awaits)(const Task* task, int rank) noexcept nogil  # NULL unless only it can tell
    const void* steps  # of its schedule
    void* run  # its transfers, and the executor's state
    uint32_t refusals  # of calls since the task before
    bint done
    uint32_t probed_at  # tells how far it was at its last probes; 0 before any
    bint has_told_peers  # of its transfers, that it is revoked
    bint leaked  # UCX may still use its memory
    bint retained  # so its request has an extra reference, until UCX has finished

cdef struct ReduceTask:  # a reduction, the barrier, or a large broadcast
    Task task
    BufferView input
    BufferView output
    bint has_input
    bint has_output
    bint overwrites_input  # of reduce_scatter: the output is the start of the input
    int op
    int dtype
    int64_t itemsize
    int64_t count
    const int64_t* displacements  # of reduce_scatter: where each rank's items start, and the end
    void* kernel  # that reduces on the device; NULL to work on the host
    bint widens  # its schedule works on float32, and its views hold 16-bit floats
    bint sent_memory_type
    bint fell_back  # from shared memory to a schedule, since some rank has a device array
    # Progress on shared memory
    bint announced
    int checked
    int64_t published
    int64_t reduced
    int64_t gathered
    int next_peer

cdef struct ExchangeTask:  # a collective that only moves data
    Task task
    BufferView* views  # outgoing, incoming, then in transit
    int sends
    int receives
    int capacity
    # Device arrays that the result is for, which must be ready first
    const BufferView* stream_dependency
    bint by_occurrence  # a position counts only the sender's blocks for this rank
    # Progress on shared memory
    bint planned
    bint announced
    bint chunked
    bint only_root
    bint copied_own
    int unread
    int own_copy_delay  # in rounds of progress
    int64_t* offsets  # of each block in its sender's stream; then how much of each is read
    int64_t stream_bytes
    int64_t published

ctypedef bint (*Visitor)(CollQueue* queue, int rank, void* argument) noexcept nogil


cdef inline int parent_of(int rank) noexcept nogil:
    return (rank - 1) // RADIX if rank else -1


cdef inline int first_child(int rank) noexcept nogil:
    return RADIX * rank + 1


cdef inline int child_count(int rank, int size) noexcept nogil:
    return max(0, min(<int>RADIX, size - first_child(rank)))


cdef inline Signature* signature_at(CollQueue* queue, int64_t sequence) noexcept nogil:
    """Where a collective's signature is remembered, until a later one takes its place."""
    return &queue.remembered[<size_t>sequence % REMEMBERED]


cdef inline Task* running_task(CollQueue* queue) noexcept nogil:
    """The first task, if that has begun; else NULL."""
    cdef Task* first = <Task*>queue.tasks.next
    return NULL if is_empty(&queue.tasks) or first.signature.sequence == 0 else first


cdef bint send_route_message(RouteMailbox* box, int rank, int kind, const char* data,
                             size_t length) noexcept nogil
cdef void decline_around(RouteMailbox* box) noexcept nogil
cdef void open_queue(CollQueue* queue) noexcept nogil
cdef void close_queue(CollQueue* queue) noexcept nogil
cdef void enqueue(Task* task, Task* before) noexcept nogil
cdef void release_place(Task* task) noexcept nogil
cdef void visit_neighbors(CollQueue* queue, Visitor visit, void* argument) noexcept nogil
cdef bint tell(CollQueue* queue, int rank, void* revocation) noexcept nogil
cdef void probe_peers(
    CollQueue* queue, bint (*is_awaited)(const Task* task, int rank) noexcept nogil) noexcept nogil
cdef void fail(CollQueue* queue, int64_t outcome, int rank) noexcept nogil
cdef void fail_from_next(CollQueue* queue, int64_t outcome, int rank) noexcept nogil
cdef void disagree(CollQueue* queue, int rank, const Signature* theirs) noexcept nogil
cdef void abandon(CollQueue* queue) noexcept nogil
cdef void revoke_for_failed_rank(CollQueue* queue) noexcept nogil
cdef BufferView* own_source(ExchangeTask* exchange, const BufferView* target) noexcept nogil
cdef bint copy_own_blocks(ExchangeTask* exchange) noexcept nogil
