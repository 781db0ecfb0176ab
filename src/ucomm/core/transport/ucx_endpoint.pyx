"""UCX endpoints, and the active messages that are sent over them.

This is the only place where a peer's messages are handed to UCX; ``dispatch`` says which are.
Callers hold the engine's lock.
"""

from libc.stdint cimport INT64_MAX, int64_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset, strcmp, strncmp, strncpy

from ucomm.core.datatype.layout cimport LONG_COPY_BYTES, pack_for_peer
from ucomm.core.datatype.view cimport BufferView, ScratchBlock, is_plain_run, pack_view, write_piece
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty
from ucomm.core.sys.system cimport add_relaxed
from ucomm.core.transport.endpoint_params cimport create_endpoint
from ucomm.core.transport.engine cimport (
    DEVICE_FAILED, MAX_HANDLERS, NO_MEMORY, PEER_FAILED, PEER_LEFT, PENDING, Engine, Handler,
    Peer, Transfer, complete, signal_event)
from ucomm.core.transport.passwords cimport PASSWORD_BYTES
from ucomm.core.transport.peer_state cimport (
    count_finished, fail_transfer, finish_post, mark_broken, mark_unreachable)
from ucomm.core.transport.protocol cimport CONTROL, DISCARDING, Control
from ucomm.core.ucx cimport ucp
from ucomm.core.ucx.cuda_calls cimport (
    device_requests, enter_ucx_cuda, leave_ucx_cuda, ucx_cuda_failures)
from ucomm.core.ucx.hooks cimport report_lack_of_descriptors, secure_free_descriptors
from ucomm.core.ucx.ucp cimport ucp_am_recv_callback_t, ucp_mem_h, ucs_status_t

from ucomm.errors import TransportError


# Finds out which transports an endpoint's lanes use, and how messages should be sent over them.

cdef extern from "<linux/futex.h>" nogil:
    enum:
        FUTEX_WAKE_OP_PRIVATE
        FUTEX_OP_OR
        FUTEX_OP_CMP_EQ
    int FUTEX_OP(int op, int operand, int comparison, int compared)

cdef extern from "<sys/syscall.h>" nogil:
    enum:
        SYS_futex

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef enum:
    MAX_LANES = 64

# the fragment size for RC and DC: the least of this process's workers
cdef int64_t rc_fragment = INT64_MAX


cdef void limit_rc_fragment(int64_t nbytes) noexcept:
    global rc_fragment
    rc_fragment = min(rc_fragment, nbytes)


cdef inline bint is_shared_memory(const char* transport) noexcept nogil:
    return strcmp(transport, "sysv") == 0 or strcmp(transport, "posix") == 0


cdef inline bint is_rc_or_dc(const char* transport) noexcept nogil:
    return strncmp(transport, "rc_", 3) == 0 or strncmp(transport, "dc_", 3) == 0


cdef inline bint has_rdma(const char* transport) noexcept nogil:
    return is_rc_or_dc(transport) or strcmp(transport, "srd") == 0


cdef void record_lanes(Peer* peer, const ucp.ucp_transport_entry_t* lanes,
                       unsigned count) noexcept nogil:
    """Set a peer's transport name, fragment size and capabilities from its endpoint's lanes."""
    cdef const char* for_messages = lanes[0].transport_name if count else <const char*>""
    cdef const char* name
    cdef unsigned lane
    for lane in range(count):
        name = lanes[lane].transport_name
        # Over any other, UCX would stage it in small fragments, detecting the memory for each.
        peer.takes_device_memory |= has_rdma(name) or strcmp(name, "cuda_ipc") == 0
        # Lanes for RMA come before that of active messages, which prefers shared memory.
        if is_shared_memory(name) and has_rdma(for_messages):
            for_messages = name
    peer.shares_memory = is_shared_memory(for_messages)
    strncpy(peer.transport, <const char*>"shm" if peer.shares_memory else for_messages,
            sizeof(peer.transport) - 1)
    peer.fragment = peer.engine.fragment  # which on InfiniBand is UD's: one packet
    if peer.shares_memory:
        peer.fragment = max(peer.fragment, peer.engine.shm_fragment)
    elif strcmp(for_messages, "tcp") == 0:
        peer.fragment = max(peer.fragment, peer.engine.tcp_fragment)
    elif is_rc_or_dc(for_messages) and rc_fragment != INT64_MAX:
        peer.fragment = max(peer.fragment, rc_fragment)


cdef void learn_transport(Peer* peer) noexcept nogil:
    """Query a new endpoint's lanes, and update its peer accordingly."""
    cdef ucp.ucp_transport_entry_t[MAX_LANES] lanes
    cdef ucp.ucp_ep_attr_t attributes
    attributes.field_mask = ucp.UCP_EP_ATTR_FIELD_TRANSPORTS
    attributes.transports.entries = lanes
    attributes.transports.num_entries = MAX_LANES
    attributes.transports.entry_size = sizeof(lanes[0])
    if ucp.ucp_ep_query(peer.endpoint, &attributes) != ucp.UCS_OK:
        attributes.transports.num_entries = 0
    record_lanes(peer, lanes, attributes.transports.num_entries)


cdef inline bint is_writable(const char* place) noexcept nogil:
    """Whether the word at this address is writable, found out without changing it or faulting.

    A futex operation has the kernel atomically OR zero into it.
    """
    cdef int unwatched = 0
    cdef uintptr_t word = <uintptr_t>place & ~(<uintptr_t>3)
    return syscall(
        SYS_futex, &unwatched, <long>FUTEX_WAKE_OP_PRIVATE, <long>0, <long>0, word,
        <long>FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) >= 0


cdef bint can_register(const char* data, int64_t nbytes) noexcept nogil:
    """Whether UCX can register this memory. It asks for write access, even to send."""
    return is_writable(data) and is_writable(data + nbytes - 1)


cdef bint must_pack(
        const Peer* peer, const char* data, int64_t nbytes, bint rendezvous) noexcept nogil:
    """Whether to have UCX copy contiguous host data, since registering it could fail or be slow."""
    if peer.shares_memory or strcmp(peer.transport, "tcp") == 0:
        # Only a rendezvous would take a further lane.
        return rendezvous and peer.takes_device_memory and not can_register(data, nbytes)
    return not (rendezvous and can_register(data, nbytes))  # to copy a fragment is quicker


def plan_send(transports, int64_t fragment, size_t address, int64_t nbytes, bint rendezvous):
    """Return the transport, fragment size and ``must_pack`` for made-up lanes; for tests."""
    cdef ucp.ucp_transport_entry_t[MAX_LANES] lanes
    cdef Engine engine
    cdef Peer peer
    cdef list names = [name.encode() for name in transports[:MAX_LANES]]
    memset(&engine, 0, sizeof(engine))
    memset(&peer, 0, sizeof(peer))
    engine.fragment = fragment
    peer.engine = &engine
    for lane, name in enumerate(names):
        lanes[<int>lane].transport_name = <bytes>name
    record_lanes(&peer, lanes, len(names))
    packs = must_pack(&peer, <const char*>address, nbytes, rendezvous)
    return (<char*>peer.transport).decode(), peer.fragment, packs


# UCX's registrations of the pool's device blocks. Callers hold the engine's lock.
#
# Those blocks are the only device memory that UCX is given. Without a handle it would detect and
# export the memory anew for each message, and a peer's UCX never unmaps what it has once mapped.

# The registration of one block, in the engine's list.
cdef struct BlockHandle:
    BlockHandle* next
    const ScratchBlock* block
    ucp_mem_h memory


cdef ucp_mem_h handle_of(Engine* engine, const ScratchBlock* block) noexcept nogil:
    """Return the UCX memory handle of a pool block, which is registered on first use; or NULL."""
    cdef BlockHandle* handle = <BlockHandle*>engine.block_handles
    cdef ucp.ucp_mem_map_params_t params
    while handle != NULL:
        if handle.block == block:
            return handle.memory
        handle = handle.next
    handle = <BlockHandle*>malloc(sizeof(BlockHandle))
    if handle == NULL:
        return NULL
    params.field_mask = (
        ucp.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH
        | ucp.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
    params.address = block.memory
    params.length = block.size
    params.memory_type = ucp.UCS_MEMORY_TYPE_CUDA
    cdef int mode = enter_ucx_cuda()
    cdef ucp.ucs_status_t status = ucp.ucp_mem_map(engine.context, &params, &handle.memory)
    leave_ucx_cuda(mode)
    if status != ucp.UCS_OK:
        free(handle)
        return NULL
    handle.block = block
    handle.next = <BlockHandle*>engine.block_handles
    engine.block_handles = handle
    return handle.memory


cdef void release_handles(Engine* engine) noexcept nogil:
    """Deregister all blocks. The worker must be destroyed first, as its requests use them."""
    cdef BlockHandle* handle
    while engine.block_handles != NULL:
        handle = <BlockHandle*>engine.block_handles
        engine.block_handles = handle.next
        ucp.ucp_mem_unmap(engine.context, handle.memory)
        free(handle)


# Endpoints

cdef extern from "ucx/log.h" nogil:
    void install_log_catcher()
    void start_catching "start_catching_log"()
    const char* stop_catching "stop_catching_log"()

cdef enum:
    TINY = 80  # bytes; the most that fits in one slot of a shared-memory FIFO
    LONG_QUEUE = 256  # queued sends, from which on their memory use matters

# One UCX send or rendezvous receive. In memory, its header and password follow it, and then its
# data if that is copied. UCX cannot cancel one, so it may outlast its transfer: it is *orphaned*
# when its peer is gone, and *abandoned* when a CUDA failure has stalled it.
cdef struct UcxRequest:
    ListNode link  # in `Peer.rendezvous`, if it is one
    Peer* peer
    Transfer* transfer  # NULL if nobody waits for it: its data is copied, or it is orphaned
    int64_t offset  # with `length`, the byte range of the transfer's buffer
    int64_t length
    bint rendezvous
    bint fetching  # it receives a rendezvous
    bint on_device  # UCX was given device memory
    bint abandoned  # it has been accounted as ended, but UCX still has it
    int64_t earlier_failures  # `ucx_cuda_failures` when it was posted
    const char* copy  # its copied data, if UCX is to pack from there


install_log_catcher()


cdef void start_catching_log() noexcept nogil:
    """Keep UCX's error messages on this thread from being printed."""
    start_catching()


cdef const char* stop_catching_log() noexcept nogil:
    """Print them again, and return the first that was caught, or an empty string."""
    return stop_catching()


cdef int check(ucs_status_t status, str action) except -1:
    """Raise TransportError unless a UCX call has succeeded."""
    if status != ucp.UCS_OK:
        raise TransportError(f"UCX could not {action}: {ucp.ucs_status_string(status).decode()}")
    return 0


cdef ucs_status_t check_password(
        void* argument, const void* header, size_t header_length, void* data, size_t length,
        const ucp.ucp_am_recv_param_t* param) noexcept nogil:
    """Drop an active message with the wrong password, and pass any other on without it."""
    cdef const Handler* handler = <const Handler*>argument
    cdef uint64_t password
    if header_length < <size_t>PASSWORD_BYTES:
        return ucp.UCS_OK
    header_length -= PASSWORD_BYTES
    memcpy(&password, <const char*>header + header_length, PASSWORD_BYTES)
    if password != handler.engine.password:
        return ucp.UCS_OK
    return handler.call(handler.engine, header, header_length, data, length, param)


cdef int set_handler(Engine* engine, unsigned kind, ucp_am_recv_callback_t handler) except -1:
    """Set the handler of an active message id. It gets the engine, and only peers' messages."""
    if kind >= <unsigned>MAX_HANDLERS:
        raise ValueError(f"an engine has no room for a handler of id {kind}")
    engine.handlers[kind] = Handler(engine, handler)
    if engine.password == 0:
        return set_unchecked_handler(engine, kind, handler, engine)
    return set_unchecked_handler(engine, kind, check_password, &engine.handlers[kind])


cdef int set_unchecked_handler(
        Engine* engine, unsigned kind, ucp_am_recv_callback_t handler, void* argument) except -1:
    """Set a handler that gets messages without a password check, so must do its own."""
    cdef ucp.ucp_am_handler_param_t param
    param.field_mask = (
        ucp.UCP_AM_HANDLER_PARAM_FIELD_ID | ucp.UCP_AM_HANDLER_PARAM_FIELD_CB
        | ucp.UCP_AM_HANDLER_PARAM_FIELD_ARG)
    param.id = kind
    param.cb = handler
    param.arg = argument
    return check(ucp.ucp_worker_set_am_recv_handler(engine.worker, &param), "set a handler")


# A generic UCX datatype, which packs noncontiguous data straight into the transport's buffers.

cdef void* start_pack(void* _context, const void* request, size_t _count) noexcept nogil:
    return <void*>request


cdef void* start_unpack(void* _context, void* request, size_t _count) noexcept nogil:
    return request


cdef size_t packed_size(void* state) noexcept nogil:
    return (<UcxRequest*>state).length


cdef size_t pack_piece(void* state, size_t offset, void* target, size_t capacity) noexcept nogil:
    cdef UcxRequest* request = <UcxRequest*>state
    cdef size_t length = min(capacity, <size_t>request.length - offset)
    if request.transfer == NULL:
        if request.copy != NULL:  # else it is an orphan
            memcpy(target, request.copy + offset, length)
        return length
    cdef const BufferView* view = request.transfer.view
    offset += request.offset
    if request.peer.shares_memory:
        pack_for_peer(&request.peer.copy_tuner, <char*>target, view.data, view.layout, offset,
                      length)
    else:
        pack_view(<char*>target, view, offset, length)
    return length


cdef ucs_status_t unpack_piece(
        void* state, size_t offset, const void* source, size_t length) noexcept nogil:
    if (<UcxRequest*>state).transfer != NULL:  # else it is an orphan
        write_piece((<UcxRequest*>state).transfer.view, offset, <const char*>source, length)
    return ucp.UCS_OK


cdef void finish_packing(void* _state) noexcept nogil:
    pass


cdef int create_strided_datatype(Engine* engine) except -1:
    cdef ucp.ucp_generic_dt_ops_t ops
    ops.start_pack = start_pack
    ops.start_unpack = start_unpack
    ops.packed_size = packed_size
    ops.pack = pack_piece
    ops.unpack = unpack_piece
    ops.finish = finish_packing
    return check(ucp.ucp_dt_create_generic(&ops, NULL, &engine.strided), "create a datatype")


# Connecting

cdef void on_endpoint_error(void* peer, ucp.ucp_ep_h _ep, ucs_status_t _status) noexcept nogil:
    mark_unreachable(<Peer*>peer, PEER_FAILED)


cdef bint open_endpoint(Peer* peer, const void* address, int64_t failure) noexcept nogil:
    """Create the endpoint to a peer with this UCX address, or else give the peer that failure."""
    cdef bint has_descriptors = secure_free_descriptors()
    if create_endpoint(peer.engine.worker, address, &peer.endpoint, on_endpoint_error, peer):
        learn_transport(peer)
        return True
    mark_unreachable(peer, failure)
    if not has_descriptors:
        report_lack_of_descriptors()  # the error will only blame the peer
    return False


cdef void on_closed(void* request, ucs_status_t _status, void* engine) noexcept nogil:
    (<Engine*>engine).closing -= 1
    ucp.ucp_request_free(request)


cdef void close_endpoint(Peer* peer) noexcept nogil:
    """Close the endpoint at once; UCX then fails the requests that are still on it."""
    cdef ucp.ucp_request_param_t param
    cdef ucp.ucp_ep_h endpoint = peer.endpoint
    peer.broken = True
    if endpoint == NULL:
        return
    peer.endpoint = NULL
    param.op_attr_mask = (
        ucp.UCP_OP_ATTR_FIELD_FLAGS | ucp.UCP_OP_ATTR_FIELD_CALLBACK
        | ucp.UCP_OP_ATTR_FIELD_USER_DATA)
    param.flags = ucp.UCP_EP_CLOSE_FLAG_FORCE
    param.cb.send = on_closed
    param.user_data = peer.engine
    cdef void* request = ucp.ucp_ep_close_nbx(endpoint, &param)
    if request != NULL and not ucp.UCS_PTR_IS_ERR(request):
        peer.engine.closing += 1


# Moving bytes

cdef UcxRequest* new_request(
        Peer* peer, Transfer* transfer, size_t trailing, bint rendezvous) noexcept nogil:
    """Allocate and count a request with ``trailing`` bytes after it. NULL fails the peer."""
    cdef UcxRequest* request = <UcxRequest*>malloc(sizeof(UcxRequest) + PASSWORD_BYTES + trailing)
    if request == NULL:
        mark_broken(peer, NO_MEMORY)  # a gap in the stream cannot be repaired
        return NULL
    request.peer = peer
    request.transfer = transfer
    request.rendezvous = rendezvous
    request.fetching = request.on_device = request.abandoned = False
    request.copy = NULL
    request.link.next = NULL
    if rendezvous:
        insert_before(&peer.rendezvous, &request.link)
    peer.in_flight += 1
    peer.queued += not rendezvous
    if transfer == NULL:
        peer.engine.outstanding += 1
    else:
        transfer.posts += 1
    return request


cdef void end_request(UcxRequest* request, ucs_status_t status) noexcept nogil:
    """Handle the end of a UCX request, including its error, and free it."""
    cdef int64_t failure = PENDING
    if request.on_device:
        add_relaxed(&device_requests, -1)
        if status != ucp.UCS_OK and request.earlier_failures != ucx_cuda_failures:
            failure = DEVICE_FAILED  # a local CUDA error; the endpoint still works
    if not request.abandoned:
        if status != ucp.UCS_OK and failure == PENDING:
            if status == ucp.UCS_ERR_NO_MEMORY:
                mark_broken(request.peer, NO_MEMORY)
            else:
                mark_unreachable(request.peer, PEER_FAILED)
            if request.transfer != NULL:
                fail_transfer(request.peer, request.transfer)
        account_for(request, failure)
    free(request)


cdef inline void account_for(UcxRequest* request, int64_t failure) noexcept nogil:
    """Take a request off its peer's counters, and tell its transfer."""
    cdef Peer* peer = request.peer
    if request.link.next != NULL:
        detach(&request.link)
    count_finished(peer)
    peer.queued -= not request.rendezvous
    if request.rendezvous and not request.fetching:
        peer.events_received += 1
        peer.waiting_sends -= 1
    if request.transfer == NULL:
        peer.engine.outstanding -= not request.rendezvous  # an orphan was never counted
        signal_event(peer.engine)
    else:
        if failure != PENDING:
            request.transfer.failure = failure
        finish_post(peer.engine, request.transfer)


cdef void abandon_ucx_request(Transfer* transfer, int64_t outcome) noexcept nogil:
    """End the rendezvous of a pipeline chunk, which a CUDA failure at either end may have stalled.

    UCX still points at the chunk's pool block, so that is never used again.
    """
    cdef ListNode* link = transfer.peer.rendezvous.next
    while link != &transfer.peer.rendezvous and (<UcxRequest*>link).transfer != transfer:
        link = link.next
    if link == &transfer.peer.rendezvous:
        return
    if (<UcxRequest*>link).on_device:
        (<ScratchBlock*>transfer.view.mem_info).lost = True
    account_for(<UcxRequest*>link, outcome)
    (<UcxRequest*>link).abandoned = True
    (<UcxRequest*>link).transfer = NULL


cdef void orphan_ucx_requests(Peer* peer) noexcept nogil:
    """Fail the rendezvous of a disconnected peer, which UCX does not always do.

    UCX still points at the buffers. So the peer must be gone, and all that it sent must be
    received.
    """
    cdef UcxRequest* request
    while not is_empty(&peer.rendezvous):
        request = <UcxRequest*>peer.rendezvous.next
        detach(&request.link)
        request.transfer.failure = peer.departure
        finish_post(peer.engine, request.transfer)
        request.transfer = NULL


cdef int64_t bytes_fetched_by_ucx(const Peer* peer) noexcept nogil:
    cdef const ListNode* link = peer.rendezvous.next
    cdef int64_t total = 0
    while link != &peer.rendezvous:
        if (<UcxRequest*>link).fetching:
            total += max(1, (<UcxRequest*>link).length)
        link = link.next
    return total


cdef void on_sent(void* handle, ucs_status_t status, void* data) noexcept nogil:
    cdef UcxRequest* request = <UcxRequest*>data
    if request.link.next != NULL and request.peer.discarded:
        request.transfer.failure = PEER_LEFT
    end_request(request, status)
    ucp.ucp_request_free(handle)


cdef void on_fetched(void* handle, ucs_status_t status, size_t _length, void* data) noexcept nogil:
    end_request(<UcxRequest*>data, status)
    ucp.ucp_request_free(handle)


cdef inline void prepare(ucp.ucp_request_param_t* param, UcxRequest* request) noexcept nogil:
    param.op_attr_mask = (
        ucp.UCP_OP_ATTR_FIELD_CALLBACK | ucp.UCP_OP_ATTR_FIELD_USER_DATA
        | ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE)
    param.memory_type = ucp.UCS_MEMORY_TYPE_HOST
    param.user_data = request


cdef inline void* describe_buffer(
        ucp.ucp_request_param_t* param, UcxRequest* request, size_t* count) noexcept nogil:
    """Return the buffer to give UCX for a request, and set the count and datatype to match."""
    cdef BufferView* view = request.transfer.view
    if request.transfer.exposed and view.mem_info != NULL:  # unless the chunk did not fit
        param.memory_type = ucp.UCS_MEMORY_TYPE_CUDA
        param.memh = handle_of(request.peer.engine, <ScratchBlock*>view.mem_info)
        param.op_attr_mask |= ucp.UCP_OP_ATTR_FIELD_MEMH
        request.on_device = True
        request.earlier_failures = ucx_cuda_failures
        add_relaxed(&device_requests, 1)
    # Through shared memory UCX would copy it anyway, and more slowly.
    cdef bint ours_to_copy = request.peer.shares_memory and request.length >= LONG_COPY_BYTES
    if request.length == 0 or request.on_device or (
            is_plain_run(view) and not ours_to_copy and (request.fetching or not must_pack(
                request.peer, view.data + request.offset, request.length, request.rendezvous))):
        count[0] = request.length
        return view.data + request.offset
    param.op_attr_mask |= ucp.UCP_OP_ATTR_FIELD_DATATYPE
    param.datatype = request.peer.engine.strided
    count[0] = 1
    return request


cdef inline void end_if_immediate(UcxRequest* request, void* handle) noexcept nogil:
    """End a request if UCX has finished or refused it at once, and so will not call back."""
    if handle == NULL or ucp.UCS_PTR_IS_ERR(handle):
        end_request(request, ucp.UCS_PTR_STATUS(handle))


cdef inline char* copied_data(UcxRequest* request, size_t header_length) noexcept nogil:
    """Return the address of a request's copied data."""
    return <char*>(request + 1) + header_length + PASSWORD_BYTES


cdef inline size_t add_password(
        const Peer* peer, char* target, const void* header, size_t length) noexcept nogil:
    """Copy a header, and append the password that the peer asks for. Returns the new length."""
    memcpy(target, header, length)
    memcpy(target + length, &peer.password, PASSWORD_BYTES)
    return length + password_length(peer)


cdef inline size_t password_length(const Peer* peer) noexcept nogil:
    return PASSWORD_BYTES if peer.password else 0


cdef void send_request(
        UcxRequest* request, unsigned kind, const void* header,
        size_t header_length) noexcept nogil:
    """Hand a request to UCX as an active message."""
    cdef ucp.ucp_request_param_t param
    cdef char* kept_header = <char*>(request + 1)
    cdef void* data = copied_data(request, header_length)
    cdef size_t count = request.length
    header_length = add_password(request.peer, kept_header, header, header_length)
    prepare(&param, request)
    param.op_attr_mask |= ucp.UCP_OP_ATTR_FIELD_FLAGS
    param.flags = ucp.UCP_AM_SEND_FLAG_RNDV if request.rendezvous else ucp.UCP_AM_SEND_FLAG_EAGER
    param.cb.send = on_sent
    if request.transfer != NULL:
        data = describe_buffer(&param, request, &count)
    elif request.peer.queued > LONG_QUEUE and count:
        # To send straight from the copy, UCX would hold 8 KiB for the header while it is queued.
        param.op_attr_mask |= ucp.UCP_OP_ATTR_FIELD_DATATYPE
        param.datatype = request.peer.engine.strided
        request.copy = <const char*>data
        data = request
        count = 1
    cdef bint on_device = request.on_device
    cdef int mode = enter_ucx_cuda() if on_device else 0
    end_if_immediate(request, ucp.ucp_am_send_nbx(
        request.peer.endpoint, kind, kept_header, header_length, data, count, &param))
    if on_device:
        leave_ucx_cuda(mode)


cdef inline bint send_at_once(
        Peer* peer, unsigned kind, const char* header, size_t header_length, const char* data,
        size_t length) noexcept nogil:
    """Try to send a tiny message without any request. False if the transport is busy."""
    cdef ucp.ucp_request_param_t param
    cdef char[TINY] with_password
    if peer.password:
        header_length = add_password(peer, with_password, header, header_length)
        header = with_password
    param.op_attr_mask = ucp.UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE
    param.memory_type = ucp.UCS_MEMORY_TYPE_HOST
    return ucp.ucp_am_send_nbx(
        peer.endpoint, kind, header, header_length, data, length, &param) == NULL


cdef void post_by_ucx(
        Peer* peer, unsigned kind, const char* header, size_t header_length, Transfer* transfer,
        int64_t offset, int64_t length, bint rendezvous) noexcept nogil:
    """As ``dispatch.post``."""
    cdef BufferView* view = transfer.view
    cdef UcxRequest* request = NULL
    peer.events_sent += 1
    if (not rendezvous and header_length + password_length(peer) + length <= TINY
            and view.layout == NULL and peer.queued == 0 and not peer.broken
            and send_at_once(peer, kind, header, header_length, view.data + offset, length)):
        return
    # A small message that might have to queue is copied, so that its sender can go on.
    cdef bint copied = not rendezvous and length == view.descriptor.nbytes and (
        length <= ALWAYS_COPIED or peer.queued > 0)
    if not peer.broken:
        request = new_request(
            peer, NULL if copied else transfer, header_length + copied * length, rendezvous)
    if request == NULL:
        fail_transfer(peer, transfer)
        return
    peer.waiting_sends += rendezvous
    request.offset = offset
    request.length = length
    if copied and length:
        pack_view(copied_data(request, header_length), view, 0, length)
    send_request(request, kind, header, header_length)


cdef void post_bytes_by_ucx(Peer* peer, unsigned kind, const void* header, size_t header_length,
                            const void* data, size_t length) noexcept nogil:
    """Send a copy of some bytes as an active message, unless the peer is unreachable."""
    if peer.endpoint == NULL or peer.broken:
        return
    cdef UcxRequest* request = new_request(peer, NULL, header_length + length, False)
    if request != NULL:
        request.length = length
        if length:
            memcpy(copied_data(request, header_length), data, length)
        send_request(request, kind, header, header_length)


cdef void release_by_ucx(Peer* peer, void* rendezvous, bint refuses) noexcept nogil:
    """As ``dispatch.release_rendezvous``. UCX can only acknowledge, so a refusal goes ahead."""
    cdef Control control = Control(peer.our_peer_index, DISCARDING, 0)
    if refuses and not peer.sent_closed:
        post_bytes_by_ucx(peer, CONTROL, &control, sizeof(control), NULL, 0)
    ucp.ucp_am_data_release(peer.engine.worker, rendezvous)


cdef void fetch_by_ucx(Peer* peer, void* rendezvous, Transfer* transfer) noexcept nogil:
    """As ``dispatch.fetch``."""
    cdef ucp.ucp_request_param_t param
    cdef size_t count
    cdef UcxRequest* request = NULL if peer.broken else new_request(peer, transfer, 0, True)
    if request == NULL:
        ucp.ucp_am_data_release(peer.engine.worker, rendezvous)
        complete(peer.engine, &transfer.operation, peer.departure)
        return
    peer.events_sent += 1
    request.fetching = True
    request.offset = 0
    request.length = transfer.view.descriptor.nbytes
    prepare(&param, request)
    param.cb.recv_am = on_fetched
    cdef void* data = describe_buffer(&param, request, &count)
    cdef bint on_device = request.on_device
    cdef int mode = enter_ucx_cuda() if on_device else 0
    end_if_immediate(
        request, ucp.ucp_am_recv_data_nbx(peer.engine.worker, rendezvous, data, count, &param))
    if on_device:
        leave_ucx_cuda(mode)
