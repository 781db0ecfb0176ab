"""The messages of a window: the origin's requests, and how the target carries them out."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset, strncmp

from ucomm.core.datatype.layout cimport contiguous_run
from ucomm.core.datatype.reduction cimport ITEMSIZES, MEAN, UINT8, op_suits
from ucomm.core.datatype.view cimport BufferView, is_plain_run, unpack_view
from ucomm.core.rma.bulk cimport (
    BULK_ASKED, BULK_BYTES, BULK_ENDED, BULK_MOVING, BULK_UNTRIED, LAST_BYTES, cancel_bulk,
    receive_bulk, send_bulk, was_cancelled)
from ucomm.core.rma.state cimport (
    ACCESS, ANSWER, BULK_ANSWER, BULK_REQUEST, EVICT, EXCLUSIVE, GRANTED, KEEP, LOCK, LOCK_STATE,
    MESSAGE_BYTES, ORPHANED, REPLACE, SWAP_IF, UNDECIDED, UNLOCK, Access, Iov, LockRequest, Locks,
    Region, RmaHeader, RmaState, Target, combine, keep_advancing, origin_view, queue_of, read_any)
from ucomm.core.rma.ucx_rma cimport open_remote, release_rma, start_rma
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty
from ucomm.core.transport.dispatch cimport post_context_message, post_control
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DISAGREED, DOES_NOT_FIT, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PENDING,
    Peer, complete, is_pending, is_ready, signal_event)
from ucomm.core.transport.protocol cimport CONTEXT_MESSAGE
from ucomm.core.transport.ucx_endpoint cimport can_register


cdef inline bint is_answered(int kind) noexcept nogil:
    return kind == ACCESS or kind == UNLOCK


cdef inline void send_message(
        RmaState* rma, int rank, RmaHeader* header, size_t length) noexcept nogil:
    cdef Peer* peer = rma.targets[rank].peer
    header.rank = rma.rank
    if rank == rma.rank:
        rma.listener.notify(rma, peer, <const char*>header, length)
    else:
        post_control(peer, CONTEXT_MESSAGE, rma.listener.entry.key.context, header, length)


cdef inline bint can_send_from(
        const RmaState* rma, int rank, const BufferView* view) noexcept nogil:
    return rank != rma.rank and view.mem_info == NULL


cdef inline void send_from(RmaState* rma, int rank, RmaHeader* header, size_t length,
                           const BufferView* view, int64_t offset, int64_t nbytes) noexcept nogil:
    """Send a message whose data the transport itself takes from a view, which saves a copy."""
    header.rank = rma.rank
    post_context_message(rma.targets[rank].peer, rma.listener.entry.key.context, <char*>header,
                         length, view, offset, nbytes)


# The queue for the lock on one rank's memory in a window. That rank is the ``owner``.
#
# Requests are granted in order of arrival, shared ones together. Callers hold the engine's lock,
# and in a direct window the spinlock.

cdef void send_lock_state(
        RmaState* rma, const LockRequest* request, int owner, int rank, int state) noexcept nogil:
    cdef RmaHeader header
    memset(&header, 0, sizeof(header))
    header.kind = LOCK_STATE
    header.serial = request.serial
    header.low = owner
    header.value = state
    send_message(rma, rank, &header, sizeof(header))


cdef void decide(RmaState* rma, LockRequest* queue, int owner, int rank) noexcept nogil:
    """Grant a request, or have it wait for the latest earlier one that it conflicts with."""
    cdef LockRequest* request = &queue[rank]
    cdef int64_t latest = 0
    cdef int other
    cdef int state = GRANTED
    for other in range(rma.size):
        if latest < queue[other].ticket < request.ticket and (
                request.mode == EXCLUSIVE or queue[other].mode == EXCLUSIVE):
            latest = queue[other].ticket
            state = other
    request.state = state  # in one step, since its rank may read it without the spinlock
    if state == GRANTED or rank == rma.rank or not rma.direct:
        send_lock_state(rma, request, owner, rank, state)


cdef void request_lock(
        RmaState* rma, Locks* locks, int owner, int rank, int mode, int64_t serial) noexcept nogil:
    locks.tickets += 1
    queue_of(locks)[rank] = LockRequest(locks.tickets, serial, mode, UNDECIDED)
    decide(rma, queue_of(locks), owner, rank)


cdef void drop_request(RmaState* rma, Locks* locks, int owner, int rank) noexcept nogil:
    cdef LockRequest* queue = queue_of(locks)
    cdef int other
    queue[rank].ticket = 0
    for other in range(rma.size):
        if queue[other].ticket and queue[other].state == rank:
            if rma.targets[other].peer.departure == PENDING:
                decide(rma, queue, owner, other)
            else:
                drop_request(rma, locks, owner, other)  # or it would seem to have died holding it


cdef void evict(RmaState* rma, Locks* locks, int owner, int rank, int gone) noexcept nogil:
    """Remove a dead rank from the queue, unless it holds the lock: its changes may be half done."""
    cdef LockRequest* queue = queue_of(locks)
    if queue[gone].ticket and queue[gone].state != GRANTED:
        drop_request(rma, locks, owner, gone)
    elif queue[gone].ticket and queue[rank].ticket:
        send_lock_state(rma, &queue[rank], owner, rank, ORPHANED - gone)


# The origin's side: sends RMA requests, and handles their answers.
#
# Accesses to one target go out in order, in chunks, with a bounded amount unanswered. A large put
# or get between two runs of host memory waits until all before it are answered. It then goes by
# a rendezvous within a host, or by UCX's RMA on an RDMA network. Callers hold the engine's lock.

cdef enum:
    MAX_IN_FLIGHT = 2097152
    BUFFERS_IN_FLIGHT = 16  # of a ring; what it has no space for would be copied once more
    REQUEST_COST = 512  # counted for each unanswered request, beside its data
    CONTROL_HEADER_BYTES = 64
    RMA_BYTES = 65536  # the smallest access that goes by UCX's RMA
    MAX_RUNS = 256
    MIN_MESSAGE_BYTES = 4096  # so that no atomic item is split, however small the fragments are


cdef inline Access* first_access(ListNode* queue) noexcept nogil:
    return <Access*>(<char*>queue.next - sizeof((<Access*>NULL).operation))


cdef inline void finish(RmaState* rma, Access* access, int64_t outcome) noexcept nogil:
    detach(&access.link)
    complete(rma.engine, &access.operation, access.failure or outcome)


cdef int64_t list_runs(const Access* access, RmaHeader* header, int64_t capacity) noexcept nogil:
    """List the target's runs for an access's next chunk, and return the bytes that they cover."""
    cdef Iov* runs = <Iov*>(header + 1)
    cdef char* base = <char*>runs  # any address will do
    cdef int64_t length = 0
    cdef int64_t run_length
    cdef int64_t unit = 1 if access.args.itemsize > capacity // 2 else access.args.itemsize
    cdef int64_t most_runs = 1 if access.args.layout == NULL else min(MAX_RUNS, capacity // 64)
    cdef int64_t wanted = min(
        access.args.nbytes - access.sent,
        (capacity - most_runs * <int64_t>sizeof(Iov)) // unit * unit)
    while length < wanted and header.run_count < most_runs:
        runs[header.run_count].start = access.args.start + (
            contiguous_run(base, access.args.layout, access.sent + length, &run_length) - base)
        runs[header.run_count].length = min(run_length, wanted - length)
        length += runs[header.run_count].length
        header.run_count += 1
    return length


cdef void send_chunk(RmaState* rma, int rank, Access* access) noexcept nogil:
    cdef Target* target = &rma.targets[rank]
    cdef RmaHeader* header = <RmaHeader*>rma.outgoing
    cdef int64_t capacity = MESSAGE_BYTES if rank == rma.rank else min(
        MESSAGE_BYTES, max(target.peer.fragment, MIN_MESSAGE_BYTES))
    cdef int64_t operand_bytes = 0
    memset(header, 0, sizeof(RmaHeader))
    header.kind, header.serial, header.value = access.kind, access.serial, access.value
    header.low = access.args.low
    if access.kind == ACCESS:
        header.op, header.fetches = access.args.op, access.args.fetches
        header.value = access.args.itemsize
        header.dtype, header.fingerprint = access.args.dtype, access.args.fingerprint
        header.high, header.offset = access.args.high, access.sent
        header.length = list_runs(access, header,
                                  capacity - sizeof(RmaHeader) - CONTROL_HEADER_BYTES)
        if access.args.op != KEEP:
            operand_bytes = 2 * header.length if access.args.op == SWAP_IF else header.length
    cdef char* operands = <char*>(header + 1) + header.run_count * sizeof(Iov)
    cdef bint is_sent = operand_bytes and can_send_from(rma, rank, &access.args.source)
    if is_sent:
        send_from(rma, rank, header, operands - <char*>header, &access.args.source, access.sent,
                  operand_bytes)
    elif operand_bytes and not read_any(operands, &access.args.source, access.sent, operand_bytes):
        finish(rma, access, DEVICE_FAILED)
        return
    access.sent += header.length
    if is_answered(access.kind):
        target.in_flight += header.length + REQUEST_COST
    if access.sent == access.args.nbytes and access.confirms:
        detach(&access.link)
        insert_before(&target.unanswered, &access.link)
    elif access.sent == access.args.nbytes:
        finish(rma, access, DONE)
    if not is_sent:  # last, since this rank itself answers at once
        send_message(rma, rank, header, operands + operand_bytes - <char*>header)


cdef void take_answer(
        RmaState* rma, const RmaHeader* header, const char* data, size_t length) noexcept nogil:
    cdef Target* target = &rma.targets[header.rank]
    cdef ListNode* queue = &target.unsent if is_empty(&target.unanswered) else &target.unanswered
    cdef Access* access = NULL if is_empty(queue) else first_access(queue)
    if target.busy.next == NULL:
        return  # its accesses have been failed already
    target.in_flight -= header.length + REQUEST_COST
    target.answered = header.serial
    signal_event(rma.engine)
    if access == NULL or access.serial != header.serial:
        if header.outcome != DONE:
            target.failure = header.outcome
        return
    if header.outcome != DONE:
        access.failure = header.outcome
    elif access.args.fetches and 0 <= header.offset <= access.args.nbytes - <int64_t>length:
        unpack_view(&access.args.result, header.offset, data, length)
    if header.offset + header.length == access.args.nbytes:
        finish(rma, access, DONE)


cdef inline bint is_run_of(const Access* access, int64_t least) noexcept nogil:
    """Whether an access is a put or get between runs of host memory, of at least so many bytes."""
    return (access.args.nbytes >= least and access.args.layout == NULL
            and not access.args.atomic and is_plain_run(origin_view(&access.args)))


cdef void request_bulk(RmaState* rma, int rank, Access* access) noexcept nogil:
    """Start the rendezvous of a put, or ask the target to start that of a get."""
    cdef Target* target = &rma.targets[rank]
    cdef RmaHeader* header = <RmaHeader*>rma.outgoing
    cdef size_t length = 0
    memset(header, 0, sizeof(RmaHeader))
    header.kind, header.serial, header.fetches = BULK_REQUEST, access.serial, access.args.fetches
    header.dtype, header.fingerprint = access.args.dtype, access.args.fingerprint
    header.low, header.high = access.args.start, access.args.high
    header.length = access.args.nbytes - LAST_BYTES
    if not header.fetches:
        length = send_bulk(&target.own_bulk, target.peer, access.args.source.data, header.length,
                           <char*>(header + 1))
    access.bulk_state = BULK_ASKED if header.fetches else BULK_MOVING if length else BULK_ENDED
    if access.bulk_state != BULK_ENDED:
        send_message(rma, rank, header, sizeof(RmaHeader) + length)


cdef void take_bulk_answer(
        RmaState* rma, const RmaHeader* header, const char* rts, size_t length) noexcept nogil:
    cdef Target* target = &rma.targets[header.rank]
    cdef Access* access = NULL if is_empty(&target.unsent) else first_access(&target.unsent)
    cdef bint is_wanted = (
        access != NULL and access.serial == header.serial and access.bulk_state == BULK_ASKED)
    cdef bint is_moving = length and receive_bulk(
        &target.own_bulk, target.peer, access.args.result.data if is_wanted else NULL,
        access.args.nbytes - LAST_BYTES if is_wanted else 0, rts, length, True)
    if is_wanted:
        access.bulk_state = BULK_MOVING if is_moving else BULK_ENDED
        signal_event(rma.engine)


cdef bint advance_bulk(RmaState* rma, int rank, Access* access) noexcept nogil:
    """Take the next step of an access's rendezvous. False if that has to wait."""
    cdef Target* target = &rma.targets[rank]
    if access.bulk_state == BULK_UNTRIED and not target.in_flight:
        request_bulk(rma, rank, access)
        return True
    if access.bulk_state != BULK_MOVING or is_pending(&target.own_bulk.transfer.operation):
        return False
    if target.own_bulk.transfer.operation.outcome == DONE:
        access.sent = access.args.nbytes - LAST_BYTES
    access.bulk_state = BULK_ENDED
    return True


cdef inline bint has_native_rma(const Peer* peer) noexcept nogil:
    """Whether the network does RDMA. UCX's emulation crashes a target whose origin dies."""
    return strncmp(peer.transport, "rc", 2) == 0 or strncmp(peer.transport, "dc", 2) == 0


cdef bint suits_rma(RmaState* rma, Target* target, const Access* access) noexcept nogil:
    cdef const BufferView* view = origin_view(&access.args)
    if (not is_run_of(access, RMA_BYTES) or access.sent or target.packed_key == NULL
            or not rma.has_rma or not has_native_rma(target.peer)
            or not can_register(view.data, access.args.nbytes)):
        return False
    if target.remote.key == NULL and not open_remote(
            rma.engine, &target.remote, target.peer.endpoint, target.packed_key):
        target.packed_key = NULL
    return target.packed_key != NULL


cdef bint advance_rma(RmaState* rma, Target* target, Access* access) noexcept nogil:
    """Start or check an access by UCX's RMA, and return whether it has finished."""
    if target.rdma == NULL:
        target.rdma = start_rma(
            rma.engine, target.peer.endpoint, &target.remote, access.args.start,
            origin_view(&access.args).data, access.args.nbytes, not access.args.fetches)
    if target.rdma == NULL:
        finish(rma, access, NO_MEMORY)
    elif is_pending(&target.rdma.operation):
        return False
    else:
        target.answered = access.serial
        finish(rma, access, target.rdma.operation.outcome)
        release_rma(target.rdma)
        target.rdma = NULL
    return True


cdef void fail_accesses(RmaState* rma, Target* target, int64_t outcome) noexcept nogil:
    cancel_bulk(target.own_bulk)
    if target.rdma != NULL:
        release_rma(target.rdma)
        target.rdma = NULL
    while not is_empty(&target.unanswered):
        finish(rma, first_access(&target.unanswered), outcome)
    while not is_empty(&target.unsent):
        finish(rma, first_access(&target.unsent), outcome)
    if target.in_flight:
        target.failure = outcome
    target.in_flight = 0


cdef bint advance_target(RmaState* rma, int rank) noexcept nogil:
    cdef Target* target = &rma.targets[rank]
    cdef Access* access
    cdef bint moved = False
    if target.peer.departure != PENDING:
        fail_accesses(rma, target, target.peer.departure)
    cdef int64_t limit = (
        BUFFERS_IN_FLIGHT * target.peer.fragment if target.peer.sends_by_ring else MAX_IN_FLIGHT)
    while not is_empty(&target.unsent) and target.in_flight < limit:
        access = first_access(&target.unsent)
        if not (is_ready(rma.engine, &access.args.source)
                and is_ready(rma.engine, &access.args.result)):
            break
        if access.bulk_state != BULK_ENDED:
            if not advance_bulk(rma, rank, access):
                break
        elif target.rdma == NULL and not suits_rma(rma, target, access):
            send_chunk(rma, rank, access)
        elif target.in_flight or not advance_rma(rma, target, access):
            break
        moved = True
    if is_empty(&target.unsent) and target.in_flight == 0:
        detach(&target.busy)
        signal_event(rma.engine)
        return True
    return moved


cdef bint advance_targets(RmaState* rma) noexcept nogil:
    cdef ListNode* link = rma.busy_targets.next
    cdef int rank
    cdef bint moved = False
    while link != &rma.busy_targets:
        rank = <Target*>link - rma.targets
        link = link.next  # it may remove itself
        moved |= advance_target(rma, rank)
    return moved


cdef void submit(RmaState* rma, int rank, Access* access) noexcept nogil:
    cdef Target* target = &rma.targets[rank]
    if rma.closing:
        complete(rma.engine, &access.operation, CANCELLED)
        return
    rma.serials += 1
    access.serial = rma.serials
    access.bulk_state = BULK_UNTRIED if (
        target.peer.sends_by_ring and is_run_of(access, BULK_BYTES)) else BULK_ENDED
    insert_before(&target.unsent, &access.link)
    if target.busy.next == NULL:
        insert_before(&rma.busy_targets, &target.busy)
    advance_target(rma, rank)
    if target.busy.next != NULL:
        keep_advancing(rma)


cdef void cancel_accesses(RmaState* rma) noexcept nogil:
    cdef Target* target
    while not is_empty(&rma.busy_targets):
        target = <Target*>rma.busy_targets.next
        fail_accesses(rma, target, CANCELLED)
        detach(&target.busy)


# The target's side: carries out the RMA requests that arrive. Callers hold the engine's lock.

cdef inline int64_t last_address(const Region* region) noexcept nogil:
    return region.address + max(region.view.descriptor.nbytes - 1, 0)


cdef int compare_regions(const void* first, const void* second) noexcept nogil:
    """Order regions by address. Two that overlap are equal, and an empty one takes up a byte."""
    return ((<Region*>first).address > last_address(<Region*>second)) - (
        (<Region*>second).address > last_address(<Region*>first))


cdef Region* region_for(RmaState* rma, const RmaHeader* header) noexcept nogil:
    cdef Region start
    start.address, start.view.descriptor.nbytes = header.low, 0
    cdef Region** found = <Region**>tfind(&start, &rma.regions, compare_regions)
    if found != NULL and (
            header.low <= header.high <= found[0].address + found[0].view.descriptor.nbytes):
        return found[0]
    return NULL


cdef inline bint types_agree(const Region* region, const RmaHeader* header) noexcept nogil:
    return region.view.descriptor.dtype == UINT8 or header.fingerprint == ANY_TYPE or (
        region.view.descriptor.dtype == header.dtype
        and region.view.descriptor.fingerprint == header.fingerprint)


cdef inline Iov run_at(const char* runs, int index) noexcept nogil:
    cdef Iov run
    memcpy(&run, runs + index * sizeof(Iov), sizeof(Iov))
    return run


cdef bint is_well_formed(
        const RmaHeader* header, const char* runs, int64_t body_length) noexcept nogil:
    cdef int64_t operand_bytes = 0 if header.op == KEEP else header.length
    cdef int64_t total = 0
    cdef Iov run
    cdef int index
    if not (0 < header.length <= MESSAGE_BYTES - <int64_t>sizeof(RmaHeader) and header.value > 0
            and header.run_count > 0 and body_length <= MESSAGE_BYTES):
        return False
    if not (REPLACE <= header.op <= SWAP_IF or (
            header.op != MEAN and op_suits(header.op, header.dtype)
            and header.value == ITEMSIZES[header.dtype])):
        return False
    if body_length != header.run_count * <int64_t>sizeof(Iov) + (
            2 * operand_bytes if header.op == SWAP_IF else operand_bytes):
        return False
    for index in range(header.run_count):
        run = run_at(runs, index)
        if not (header.low <= run.start <= header.high
                and 0 < run.length <= header.high - run.start):
            return False
        total += run.length
    return total == header.length


cdef bint move_runs(
        Region* region, const RmaHeader* header, const char* runs, char* packed,
        bint writes) noexcept nogil:
    """Copy between the runs and packed bytes. False if a device has failed."""
    cdef Iov run
    cdef int index
    for index in range(header.run_count):
        run = run_at(runs, index)
        if writes:
            unpack_view(&region.view, run.start - region.address, packed, run.length)
        elif not read_any(packed, &region.view, run.start - region.address, run.length):
            return False
        packed += run.length
    return region.view.mem_info == NULL or not region.view.mem_info.failed


cdef int64_t apply_access(
        RmaState* rma, const RmaHeader* header, const char* runs, size_t body_length,
        Region** unread) noexcept nogil:
    """Carry out an access, and return its outcome. The old items are left in the answer.

    For a get of one run, ``unread`` may instead be set to the region to send them from.
    """
    cdef Region* region = region_for(rma, header)
    cdef char* old = rma.answer + sizeof(RmaHeader)
    if region == NULL or not is_well_formed(header, runs, body_length) or was_cancelled(
            rma.targets[header.rank].served_bulk, header.serial):
        return DOES_NOT_FIT
    if not types_agree(region, header):
        return DISAGREED
    if header.op == KEEP and header.fetches and header.run_count == 1 and can_send_from(
            rma, header.rank, &region.view):
        unread[0] = region
        return DONE
    cdef char* operands = <char*>runs + header.run_count * sizeof(Iov)
    if (header.fetches or header.op != REPLACE) and not move_runs(region, header, runs, old, False):
        return PEER_DEVICE_FAILED
    if header.op == KEEP:
        return DONE
    region.written = True
    if header.op != REPLACE:
        operands = <char*>memcpy(rma.operands, operands, runs + body_length - operands)
        combine(header.op, header.dtype, operands, old, header.length, header.value)
    return DONE if move_runs(region, header, runs, operands, True) else PEER_DEVICE_FAILED


cdef void serve_bulk(
        RmaState* rma, const RmaHeader* header, const char* rts, size_t length) noexcept nogil:
    """Receive most of a put, or offer most of a get. If it is invalid, its messages will say so."""
    cdef Target* origin = &rma.targets[header.rank]
    cdef Region* region = region_for(rma, header)
    cdef RmaHeader* answer = <RmaHeader*>rma.answer
    cdef char* data = NULL
    cancel_bulk(origin.served_bulk)
    if (region != NULL and is_plain_run(&region.view) and types_agree(region, header)
            and 0 < header.length <= header.high - header.low):
        data = region.view.data + (header.low - region.address)
        region.written |= not header.fetches
    if header.fetches:
        answer[0] = header[0]
        answer.kind = BULK_ANSWER
        send_message(rma, header.rank, answer, sizeof(RmaHeader) + send_bulk(
            &origin.served_bulk, origin.peer, data, header.length, <char*>(answer + 1)))
    elif receive_bulk(&origin.served_bulk, origin.peer, data, header.length, rts, length,
                      not rma.dynamic):  # where a paused origin would hold up `detach`
        origin.served_bulk.serial = header.serial


cdef void serve_request(
        RmaState* rma, const RmaHeader* header, const char* body, size_t length) noexcept nogil:
    cdef RmaHeader* answer = <RmaHeader*>rma.answer
    cdef int64_t outcome = DONE
    cdef Region* unread = NULL
    if header.kind == ACCESS:
        outcome = apply_access(rma, header, body, length, &unread)
    elif header.kind == BULK_REQUEST:
        serve_bulk(rma, header, body, length)
    elif header.kind == LOCK:
        request_lock(rma, rma.locks, rma.rank, header.rank, header.value, header.low)
    elif header.kind == UNLOCK:
        drop_request(rma, rma.locks, rma.rank, header.rank)
    elif header.kind == EVICT and 0 <= header.value < rma.size:
        evict(rma, rma.locks, rma.rank, header.rank, header.value)
    if not is_answered(header.kind):
        return
    answer[0] = header[0]
    answer.kind = ANSWER
    answer.outcome = outcome
    answer.fetches = header.kind == ACCESS and header.fetches and outcome == DONE
    if unread != NULL:
        send_from(rma, header.rank, answer, sizeof(RmaHeader), &unread.view,
                  run_at(body, 0).start - unread.address, header.length)
    else:
        send_message(
            rma, header.rank, answer, sizeof(RmaHeader) + (header.length if answer.fetches else 0))
