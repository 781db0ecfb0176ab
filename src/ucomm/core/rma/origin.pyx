"""The origin's side of a window: sends RMA requests, and handles their answers.

Accesses to one target go out in order, in chunks, with a bounded amount unanswered. A large put or
get between two runs of host memory waits until all before it are answered. It then goes by single
copies within a host, if those are faster, or by UCX's RMA on an RDMA network. Callers hold the
engine's lock.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc
from libc.string cimport memset, strncmp

from ucomm.core.datatype.layout cimport contiguous_run
from ucomm.core.datatype.view cimport BufferView, is_plain_run, unpack_view
from ucomm.core.rma.state cimport (
    ACCESS, KEEP, MESSAGE_BYTES, SINGLE_COPY, SWAP_IF, UNCHOSEN, Access, Iov, RmaHeader, RmaState,
    Target, Timing, can_send_from, is_answered, keep_advancing, origin_view, read_any, send_from,
    send_message)
from ucomm.core.rma.ucx_rma cimport open_remote, release_rma, start_rma
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty
from ucomm.core.sys.system cimport now
from ucomm.core.transport.dispatch cimport read_from_peer
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PENDING, Peer, complete, is_pending, is_ready,
    signal_event)
from ucomm.core.transport.lanes cimport can_register
from ucomm.core.transport.route_costs cimport BY_RING, BY_SINGLE_COPY, choose_route, record_time

cdef enum:
    MAX_IN_FLIGHT = 2097152
    BUFFERS_IN_FLIGHT = 16  # of a ring; what it has no space for would be copied once more
    REQUEST_COST = 512  # counted for each unanswered request, beside its data
    CONTROL_HEADER_BYTES = 64
    RMA_BYTES = 65536  # the smallest access that goes by a single copy or UCX's RMA
    COPY_BYTES = 4194304  # the most of one single copy, since the engine's lock is held meanwhile
    LAST_BYTES = 64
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
    cdef Timing* timing = target.timing
    if timing != NULL and timing.serial == header.serial and (
            header.offset + header.length == timing.nbytes):
        record_time(&timing.costs[header.fetches != 0], timing.nbytes, timing.route, timing.started)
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


cdef inline bint is_large_run(const Access* access) noexcept nogil:
    """Whether much is left of an access, and it is a put or get between runs of host memory."""
    return (access.args.nbytes - access.sent >= RMA_BYTES and access.args.layout == NULL
            and not access.args.atomic and is_plain_run(origin_view(&access.args)))


cdef void route_access(Target* target, Access* access) noexcept nogil:
    """Choose the route of a large put or get within a host, and start to time it."""
    if target.timing == NULL:
        target.timing = <Timing*>calloc(1, sizeof(Timing))
    cdef Timing* timing = target.timing
    access.route = BY_RING
    if timing != NULL:
        access.route = choose_route(&timing.costs[access.args.fetches != 0], access.args.nbytes)
        timing.started, timing.serial = now(), access.serial
        timing.nbytes, timing.route = access.args.nbytes, access.route


cdef void request_single_copy(RmaState* rma, int rank, Access* access) noexcept nogil:
    """Ask for the next chunk of an access to be copied.

    The last bytes are left to a message, whose answer shows that the target's memory was exposed
    until the copies had been made.
    """
    cdef RmaHeader header
    memset(&header, 0, sizeof(header))
    header.kind, header.serial, header.fetches = SINGLE_COPY, access.serial, access.args.fetches
    header.dtype, header.fingerprint = access.args.dtype, access.args.fingerprint
    header.low, header.high, header.offset = access.args.start, access.args.high, access.sent
    header.length = min(access.args.nbytes - access.sent - LAST_BYTES, <int64_t>COPY_BYTES)
    header.address = origin_view(&access.args).data + access.sent
    rma.targets[rank].in_flight += REQUEST_COST
    send_message(rma, rank, &header, sizeof(header))


cdef void take_copy_answer(RmaState* rma, const RmaHeader* header) noexcept nogil:
    cdef Target* target = &rma.targets[header.rank]
    cdef Access* access = NULL if is_empty(&target.unsent) else first_access(&target.unsent)
    if access == NULL or access.serial != header.serial or not (
            0 < header.length < access.args.nbytes - access.sent):
        return
    target.in_flight -= REQUEST_COST
    signal_event(rma.engine)
    if header.address != NULL and (not access.args.fetches or read_from_peer(
            target.peer, access.args.result.data + access.sent, header.address, header.length)):
        access.sent += header.length
    else:
        access.route = BY_RING


cdef inline bint has_native_rma(const Peer* peer) noexcept nogil:
    """Whether the network does RDMA. UCX's emulation crashes a target whose origin dies."""
    return strncmp(peer.transport, "rc", 2) == 0 or strncmp(peer.transport, "dc", 2) == 0


cdef bint suits_rma(RmaState* rma, Target* target, const Access* access) noexcept nogil:
    cdef const BufferView* view = origin_view(&access.args)
    if (not is_large_run(access) or access.sent or target.packed_key == NULL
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
        if target.peer.sends_by_ring and is_large_run(access) and access.route != BY_RING:
            if target.in_flight:
                break
            if access.route == UNCHOSEN:
                route_access(target, access)
            if access.route == BY_SINGLE_COPY:
                request_single_copy(rma, rank, access)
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
    access.serial, access.route = rma.serials, UNCHOSEN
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
