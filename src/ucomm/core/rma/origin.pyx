"""The origin's side of a window's notes. Callers hold the engine's lock.

Accesses to one target go out in order, in chunks, with a bounded amount unanswered. On an RDMA
network, a large put or get between two runs of host memory goes by UCX's RMA instead, once all
before it are answered.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset, strncmp

from ucomm.core.datatype.layout cimport contiguous_run
from ucomm.core.datatype.view cimport Part, is_plain_run, write_part
from ucomm.core.rma.state cimport (
    ACCESS, KEEP, NOTE_BYTES, SWAP_IF, Access, Note, Run, Site, Target, is_answered, keep_advancing,
    origin_part, read_any, send_note)
from ucomm.core.rma.ucx_rma cimport open_remote, release_rma, start_rma
from ucomm.core.sys.list cimport Link, detach, insert_before, is_empty
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DONE, NO_MEMORY, PENDING, Peer, complete, is_pending, is_ready,
    note_event)
from ucomm.core.transport.lanes cimport can_register

cdef enum:
    MOST_OWED = 2097152
    NOTE_COST = 512  # beside its data
    CONTROL_HEADER_BYTES = 64
    RMA_BYTES = 65536  # and more
    MOST_RUNS = 256
    LEAST_ROOM = 4096  # so that no atomic item is split, however small UCX's segments are


cdef inline Access* first_access(Link* queue) noexcept nogil:
    return <Access*>(<char*>queue.next - sizeof((<Access*>NULL).operation))


cdef inline void finish(Site* site, Access* access, int64_t outcome) noexcept nogil:
    detach(&access.link)
    complete(site.engine, &access.operation, access.failure or outcome)


cdef int64_t list_runs(const Access* access, Note* note, int64_t room) noexcept nogil:
    """Cover as many of the next bytes as fit beside their runs, and return how many that is."""
    cdef Run* runs = <Run*>(note + 1)
    cdef char* base = <char*>runs  # any address will do
    cdef int64_t length = 0
    cdef int64_t run_length
    cdef int64_t unit = 1 if access.args.itemsize > room // 2 else access.args.itemsize
    cdef int64_t most_runs = 1 if access.args.layout == NULL else min(MOST_RUNS, room // 64)
    cdef int64_t wanted = min(
        access.args.nbytes - access.sent,
        (room - most_runs * <int64_t>sizeof(Run)) // unit * unit)
    while length < wanted and note.run_count < most_runs:
        runs[note.run_count].start = access.args.start + (
            contiguous_run(base, access.args.layout, access.sent + length, &run_length) - base)
        runs[note.run_count].length = min(run_length, wanted - length)
        length += runs[note.run_count].length
        note.run_count += 1
    return length


cdef void send_chunk(Site* site, int rank, Access* access) noexcept nogil:
    cdef Target* target = &site.targets[rank]
    cdef Note* note = <Note*>site.outgoing
    cdef int64_t room = NOTE_BYTES if rank == site.rank else min(
        NOTE_BYTES, max(target.peer.fragment, LEAST_ROOM))
    cdef int64_t operand_bytes = 0
    memset(note, 0, sizeof(Note))
    note.kind, note.serial, note.value = access.kind, access.serial, access.value
    note.low = access.args.low
    if access.kind == ACCESS:
        note.op, note.fetches = access.args.op, access.args.fetches
        note.value = access.args.itemsize
        note.dtype, note.fingerprint = access.args.dtype, access.args.fingerprint
        note.high, note.offset = access.args.high, access.sent
        note.length = list_runs(access, note, room - sizeof(Note) - CONTROL_HEADER_BYTES)
        if access.args.op != KEEP:
            operand_bytes = 2 * note.length if access.args.op == SWAP_IF else note.length
    cdef char* operands = <char*>(note + 1) + note.run_count * sizeof(Run)
    if operand_bytes and not read_any(operands, &access.args.source, access.sent, operand_bytes):
        finish(site, access, DEVICE_FAILED)
        return
    access.sent += note.length
    if is_answered(access.kind):
        target.owed += note.length + NOTE_COST
    if access.sent == access.args.nbytes and access.confirms:
        detach(&access.link)
        insert_before(&target.unanswered, &access.link)
    elif access.sent == access.args.nbytes:
        finish(site, access, DONE)
    send_note(site, rank, note, operands + operand_bytes - <char*>note)


cdef void take_answer(Site* site, const Note* note, const char* data, size_t length) noexcept nogil:
    cdef Target* target = &site.targets[note.rank]
    cdef Link* queue = &target.unsent if is_empty(&target.unanswered) else &target.unanswered
    cdef Access* access = NULL if is_empty(queue) else first_access(queue)
    if target.busy.next == NULL:
        return  # its accesses have been failed already
    target.owed -= note.length + NOTE_COST
    target.answered = note.serial
    note_event(site.engine)
    if access == NULL or access.serial != note.serial:
        if note.outcome != DONE:
            target.failure = note.outcome
        return
    if note.outcome != DONE:
        access.failure = note.outcome
    elif access.args.fetches and 0 <= note.offset <= access.args.nbytes - <int64_t>length:
        write_part(&access.args.result, note.offset, data, length)
    if note.offset + note.length == access.args.nbytes:
        finish(site, access, DONE)


cdef inline bint has_native_rma(const Peer* peer) noexcept nogil:
    """Elsewhere UCX emulates it, and then crashes a target whose origin dies amid an access."""
    return strncmp(peer.transport, "rc", 2) == 0 or strncmp(peer.transport, "dc", 2) == 0


cdef bint suits_rma(Site* site, Target* target, const Access* access) noexcept nogil:
    cdef const Part* part = origin_part(&access.args)
    if (access.args.nbytes < RMA_BYTES or access.sent or access.args.layout != NULL
            or access.args.atomic or target.packed_key == NULL or not is_plain_run(part)
            or not site.has_rma or not has_native_rma(target.peer)
            or not can_register(part.data, access.args.nbytes)):
        return False
    if target.remote.key == NULL and not open_remote(
            site.engine, &target.remote, target.peer.endpoint, target.packed_key):
        target.packed_key = NULL
    return target.packed_key != NULL


cdef bint advance_rma(Site* site, Target* target, Access* access) noexcept nogil:
    """Returns whether it has finished."""
    if target.rma == NULL:
        target.rma = start_rma(
            site.engine, target.peer.endpoint, &target.remote, access.args.start,
            origin_part(&access.args).data, access.args.nbytes,
            not access.args.fetches)
    if target.rma == NULL:
        finish(site, access, NO_MEMORY)
    elif is_pending(&target.rma.operation):
        return False
    else:
        target.answered = access.serial
        finish(site, access, target.rma.operation.outcome)
        release_rma(target.rma)
        target.rma = NULL
    return True


cdef void fail_accesses(Site* site, Target* target, int64_t outcome) noexcept nogil:
    if target.rma != NULL:
        release_rma(target.rma)
        target.rma = NULL
    while not is_empty(&target.unanswered):
        finish(site, first_access(&target.unanswered), outcome)
    while not is_empty(&target.unsent):
        finish(site, first_access(&target.unsent), outcome)
    if target.owed:
        target.failure = outcome
    target.owed = 0


cdef bint advance_target(Site* site, int rank) noexcept nogil:
    cdef Target* target = &site.targets[rank]
    cdef Access* access
    cdef bint moved = False
    if target.peer.absence != PENDING:
        fail_accesses(site, target, target.peer.absence)
    while not is_empty(&target.unsent) and target.owed < MOST_OWED:
        access = first_access(&target.unsent)
        if not (is_ready(site.engine, &access.args.source)
                and is_ready(site.engine, &access.args.result)):
            break
        if target.rma == NULL and not suits_rma(site, target, access):
            send_chunk(site, rank, access)
        elif target.owed or not advance_rma(site, target, access):
            break
        moved = True
    if is_empty(&target.unsent) and target.owed == 0:
        detach(&target.busy)
        note_event(site.engine)
        return True
    return moved


cdef bint advance_targets(Site* site) noexcept nogil:
    cdef Link* link = site.busy_targets.next
    cdef int rank
    cdef bint moved = False
    while link != &site.busy_targets:
        rank = <Target*>link - site.targets
        link = link.next  # it may remove itself
        moved |= advance_target(site, rank)
    return moved


cdef void submit(Site* site, int rank, Access* access) noexcept nogil:
    cdef Target* target = &site.targets[rank]
    if site.closing:
        complete(site.engine, &access.operation, CANCELLED)
        return
    site.serials += 1
    access.serial = site.serials
    insert_before(&target.unsent, &access.link)
    if target.busy.next == NULL:
        insert_before(&site.busy_targets, &target.busy)
    advance_target(site, rank)
    if target.busy.next != NULL:
        keep_advancing(site)


cdef void cancel_accesses(Site* site) noexcept nogil:
    cdef Target* target
    while not is_empty(&site.busy_targets):
        target = <Target*>site.busy_targets.next
        fail_accesses(site, target, CANCELLED)
        detach(&target.busy)
