# The state of one rank's engine: its UCX worker, its peers, and its queues of messages.
# One lock guards all of it. Its holder never takes the GIL, so a thread may wait for the lock with
# or without the GIL.

from libc.stdint cimport int64_t, uint64_t

from ucomm.core.datatype.layout cimport CopyTuner
from ucomm.core.datatype.view cimport BufferView, ScratchBlock
from ucomm.core.sys.list cimport Entry, ListNode, Table, detach, insert_before, is_empty
from ucomm.core.sys.system cimport (
    add_relaxed, eventfd_write, exchange_acquire, load_acquire, sched_yield, store_release)
from ucomm.core.ucx.ucp cimport (
    ucp_am_recv_callback_t, ucp_context_h, ucp_datatype_t, ucp_ep_h, ucp_worker_h)


cdef enum:  # how an operation ends
    PENDING
    DONE
    CANCELLED
    DOES_NOT_FIT  # the matching message does not fit; it stays queued
    DISAGREED  # the matching message has another signature; it stays queued
    PEER_LEFT
    PEER_FAILED
    UNREACHABLE
    NO_MEMORY
    ABANDONED  # its communicator has been revoked
    DEVICE_FAILED
    PEER_DEVICE_FAILED
    PROTOCOL_ERROR  # the peer has broken the protocol
    OUTCOMES  # how many there are

cdef struct Completion:  # the completion of one piece of work, which waits watch
    ListNode link  # in the engine's held list, and then in its finished one
    int64_t outcome
    void* holder  # a request that the engine keeps alive until this has finished

cdef enum:
    MAX_HANDLERS = 8

cdef struct Secret:  # see ``passwords``
    uint64_t low
    uint64_t high

cdef struct Handler:  # of the active messages with one id, once their password is checked
    Engine* engine
    ucp_am_recv_callback_t call

cdef struct Peer:  # another process, or this one
    ListNode deferred  # in the engine's list of peers with deferred work
    Engine* engine
    bint is_connected  # we have a way to send to it, which is one of the next two
    bint sends_by_ring
    ucp_ep_h endpoint
    void* shm  # its rings, if it is on this host; see ``shm_endpoint``
    int peer_index  # in our table
    int our_peer_index  # in its table
    uint64_t password  # that it asks for; 0 if none
    int64_t departure  # PENDING while it is there; else what an operation on it ends with
    int64_t lost  # the same, set without the lock as soon as its connection has ended
    int64_t suspicion  # the transport's error at first contact; see ``mark_unreachable``
    void* parked_sends  # the transfers that have met that error, until ``departure`` is known
    int64_t full_credit  # bytes that either may send to the other ahead of their receives
    int64_t credit  # bytes that we may still send ahead of their receives
    int64_t credit_due  # bytes of credit that we have yet to return to it
    int64_t fragment  # the most data that UCX sends in one piece
    int64_t queued  # sends that wait for the transport
    int64_t in_flight  # those, and rendezvous in both directions
    ListNode rendezvous  # UCX's requests for the latter
    int64_t waiting_sends  # those of them that are ours to send
    int64_t messages_sent
    int64_t bytes_sent
    # Events that could unblock the other side: messages, control messages and rendezvous fetches.
    # The deadlock detector compares one side's count with the other's, to see if any is in flight.
    int64_t events_sent
    int64_t events_received
    int64_t pipelines_sent  # device messages sent to it, which numbers them
    int64_t pipelines_received  # received from it
    void* address  # from its connect message, until we connect
    char* detached_header  # of its next envelope, received ahead of that
    size_t detached_header_length
    void* filling_transfer  # where its next fragment goes: a receive,
    void* filling_message  # or an unexpected message; neither if it is discarded
    int64_t filled
    int64_t unfilled  # bytes of its latest message that fragments have yet to bring
    CopyTuner copy_tuner  # of our writes into its shared memory
    bint shares_memory
    bint takes_device_memory  # by CUDA IPC or RDMA, without staging
    bint broken  # nothing more can be sent to it
    bint has_connected  # to us, so it cannot leave without saying so
    bint departure_handled
    bint failed_second  # it knew of another rank's failure when it ended with an error
    bint discarded  # it left without taking our large messages
    bint sent_leaving
    bint sent_closed
    bint closed
    char transport[16]

cdef struct Transfer:  # one send or receive
    Completion operation
    Entry entry  # what it matches
    BufferView* view
    Peer* peer  # NULL for a receive from anyone
    const char* extra_header  # a string key, or a collective's signature
    size_t extra_header_length
    bint collective
    bint is_probe  # a receive that ends when a message matches, and leaves that queued
    bint exposed  # the transport gets the view's device address, which lies in a block of the pool
    bint ordered  # its call has a stream, and must not wait for a device
    bint stays_on_device  # however small it is
    bint synchronous  # a send of host data that finishes only once a receive has matched it
    # Of a receive: device arrays that its data is for, which must be ready first
    const BufferView* stream_dependency
    void* request  # it knows where new device arrays belong; may be NULL for a send
    int rank  # the sender's, in the communicator
    int posts  # its messages and rendezvous that are under way
    int64_t failure
    Transfer* next_parked  # see ``Peer.parked_sends``
    uint64_t order  # of posting
    char* matched_extra_header  # what a wildcard matched; the owner frees it

cdef struct ProgressHook:  # work that needs polling beside UCX
    ListNode link
    bint (*advance)(ProgressHook* hook) noexcept nogil  # whether anything happened
    void (*announce_sleep)(ProgressHook* hook) noexcept nogil  # may be NULL

cdef struct Mapping:  # registered or shared memory, which goes before the worker does
    ListNode link
    void (*release)(Mapping* mapping) noexcept nogil

cdef struct Sleeper:  # a thread that sleeps in the wait loop, and the eventfd that wakes it
    ListNode link
    int fd

cdef struct ShmTransport:  # an engine's state for the peers on its host; see ``shm_endpoint``
    ListNode segments  # of its inboxes
    ListNode polled  # the endpoints that each round of progress looks at
    unsigned rounds
    int wake_socket  # -1 before the first segment
    uint64_t wake_name
    int64_t sleeps  # how often the engine has asked to be woken
    bint allows_single_copy
    bint allows_cuda_ipc
    int64_t copies  # how many single copies this rank is making
    int64_t bytes_read  # by single copies, ever
    int64_t bytes_written

cdef struct Engine:
    Engine* older  # in the list of all this process has made
    int64_t locked
    int64_t contenders
    ucp_context_h context
    ucp_worker_h worker  # NULL once destroyed
    ucp_datatype_t strided
    int event_fd  # an epoll set of UCX's descriptors and the wake-up socket
    void* address
    size_t address_length
    Secret secret
    uint64_t password  # that we ask for; 0 if none
    Handler handlers[MAX_HANDLERS]
    int64_t fragment
    int64_t tcp_fragment  # where we set the segment size, and so know it
    int64_t shm_fragment
    bint oversubscribed  # ranks outnumber cores
    bint core_is_idle  # yet the ranks on this core wait for the same thing, so yielding is futile
    bint finalizing  # Python has finished with this rank
    double finalizing_since
    bint leaving
    bint leaves_at_once  # without waiting for its peers to confirm
    bint inherited  # by a forked child

    Peer** peers
    int peer_count
    Peer* own_peer
    int departures  # how many peers have left or failed
    int closing  # how many endpoints are being closed
    ListNode deferred_peers
    ShmTransport shm
    bint polls_rings  # in this round of progress, something waits for a peer that will not wake us
    bint allows_sysv  # for our own segments

    Table receives  # posted
    Table unexpected
    bint keeps_unwanted  # of those, because their senders have no endpoint yet; see ``drop_closed``
    int64_t receives_by_pattern[4]  # how many have no wildcard, any tag, any source, and both
    uint64_t receives_posted

    bint moves_device_memory  # UCX can send and receive it
    bint polls_device  # in this round of progress, something waits for a device's work
    int (*current_device)(int* ordinal) noexcept nogil  # NULL where there is no CUDA driver
    void (*open_send_pipeline)(Transfer* send, int64_t number, int flags) noexcept nogil
    void (*open_receive_pipeline)(Transfer* receive, const void* message) noexcept nogil
    ListNode pipelines  # of the device messages under way
    int64_t pipeline_count
    int64_t waiting_loops  # those of them that are sends to this rank itself
    int64_t device_bytes_sent
    void* block_handles
    void* handoffs  # a ``DelegateStarter``; see ``delegation``
    # A dummy completion. The engine cannot allocate a device array without the GIL, so it puts
    # this among the finished to have a Python thread do that.
    Completion gil_work

    ListNode hooks
    Table control_handlers  # by context
    ListNode mappings
    void* peer_sockets

    int store_socket  # -1 if there is none
    bint store_lost
    double failure_seconds
    int watchdog_fd  # wakes the watchdog thread
    bint dump_wanted
    bint giving_up  # on the collectives that are left at exit

    int64_t events  # changes with every arrival and completion
    int64_t outstanding  # work that must go on though nobody may be waiting for it
    ListNode held  # operations, while they are pending
    ListNode finished  # held operations, for a thread with the GIL to collect
    ListNode sleepers

    int64_t waiters  # application threads in the wait loop
    int64_t waits  # how often one has entered it
    bint progress_thread_parked  # the progress thread sleeps until it is woken
    bint progress_thread_stopping
    int progress_thread_fd


cdef inline void lock(Engine* engine) noexcept nogil:
    if exchange_acquire(&engine.locked, 1):
        add_relaxed(&engine.contenders, 1)
        while exchange_acquire(&engine.locked, 1):
            sched_yield()
        add_relaxed(&engine.contenders, -1)


cdef inline void unlock(Engine* engine) noexcept nogil:
    store_release(&engine.locked, 0)


cdef inline void unlock_after_change(Engine* engine) noexcept nogil:
    """Unlock, and have sleeping threads look again: the change may be what they wait for."""
    cdef Sleeper* sleeper
    while not is_empty(&engine.sleepers):
        sleeper = <Sleeper*>engine.sleepers.next
        detach(&sleeper.link)
        eventfd_write(sleeper.fd, 1)
    unlock(engine)


cdef inline bint is_pending(const Completion* operation) noexcept nogil:
    return load_acquire(&operation.outcome) == PENDING


cdef inline int64_t departure_of(const Peer* peer) noexcept nogil:
    """Return whether and how a peer has departed, without taking the lock."""
    return load_acquire(&peer.departure) or load_acquire(&peer.lost)


cdef inline void signal_event(Engine* engine) noexcept nogil:
    store_release(&engine.events, engine.events + 1)


cdef inline void complete(Engine* engine, Completion* operation, int64_t outcome) noexcept nogil:
    """End an operation. Unless it is held, its memory may be freed from here on."""
    if operation.holder != NULL:
        detach(&operation.link)
        insert_before(&engine.finished, &operation.link)
        engine.outstanding -= 1
    store_release(&operation.outcome, outcome)
    signal_event(engine)


cdef inline void defer_peer_work(Peer* peer) noexcept nogil:
    """Have the peer's deferred work run after this round of progress, outside UCX's callbacks."""
    if peer.deferred.next == NULL:
        insert_before(&peer.engine.deferred_peers, &peer.deferred)


cdef inline bint is_ready(Engine* engine, const BufferView* view) noexcept nogil:
    """Whether the work that the program had queued on a view's device memory has finished."""
    if view == NULL or view.mem_info == NULL or view.mem_info.backend.is_ready(view.mem_info):
        return True
    engine.polls_device = True
    return False


cdef inline bint is_idle(Engine* engine, ScratchBlock* block) noexcept nogil:
    if block == NULL or block.mem_info.backend.is_idle(block):
        return True
    engine.polls_device = True
    return False
