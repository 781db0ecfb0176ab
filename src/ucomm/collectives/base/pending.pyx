"""Posts and tracks the point-to-point transfers of a collective. Callers hold the engine's lock."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport EVERYONE, CollQueue, Task, disagree, fail, tell
from ucomm.collectives.base.signature cimport Signature
from ucomm.core.datatype.view cimport BufferView, release_view
from ucomm.core.p2p.matching cimport (
    Message, cancel_receive, find_message, prepare_transfer, start_receive, start_send)
from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.transport.context_ids cimport COLLECTIVE_BIT
from ucomm.core.transport.dispatch cimport withdraw_sends
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DISAGREED, DONE, NO_MEMORY, PEER_DEVICE_FAILED, PEER_FAILED, PENDING,
    PROTOCOL_ERROR, Engine, ProgressHook, Transfer, is_pending)


cdef struct OrphanedSends:  # polls the sends of a cancelled task, which UCX cannot cancel
    ProgressHook hook
    Engine* engine
    Task* task


cdef ExecState* add_exec_state(Task* task, size_t size, int max_transfers) noexcept nogil:
    """Give the task a zeroed executor's state of this size. NULL if that failed the queue."""
    cdef ExecState* run = <ExecState*>calloc(1, size + max_transfers * sizeof(PendingTransfer))
    if run == NULL:
        fail(task.queue, NO_MEMORY, task.queue.rank)
        return NULL
    run.transfers = <PendingTransfer*>(<char*>run + size)
    run.next = <ExecState*>task.run
    task.run = run
    task.halt = halt
    return run


cdef void free_exec_states(Task* task) noexcept nogil:
    cdef ExecState* run
    cdef int index
    while task.run != NULL:
        run = <ExecState*>task.run
        task.run = run.next
        for index in range(run.posted):
            release_view(&run.transfers[index].view)
        if run.release != NULL:
            run.release(run)
        free(run)


cdef void post_transfer(Task* task, ExecState* run, int peer, BufferView* view, int64_t tag,
                        bint sending) noexcept nogil:
    cdef CollQueue* queue = task.queue
    cdef PendingTransfer* pending = next_transfer(run)
    run.posted += 1
    pending.peer = peer
    pending.sending = sending
    prepare_transfer(
        &pending.transfer, queue.context | COLLECTIVE_BIT, tag, queue.peers[peer], view)
    pending.transfer.rank = queue.rank
    pending.transfer.request = task.request
    pending.transfer.stays_on_device = view == &pending.view  # a slice of something large
    pending.transfer.extra_header = <const char*>&task.signature
    pending.transfer.extra_header_length = sizeof(Signature)
    (start_send if sending else start_receive)(queue.engine, &pending.transfer)


cdef void report(Task* task, PendingTransfer* pending) noexcept nogil:
    """Revoke the queue because of a transfer that has failed."""
    cdef int64_t outcome = pending.transfer.operation.outcome
    cdef Signature theirs
    cdef Message* message
    if outcome == DISAGREED:
        message = find_message(task.queue.engine, &pending.transfer)
        if message == NULL or message.extra_header_length != sizeof(theirs):
            fail(task.queue, PROTOCOL_ERROR if message != NULL else PEER_FAILED, pending.peer)
            return
        memcpy(&theirs, message.extra_header, sizeof(theirs))
        disagree(task.queue, pending.peer, &theirs)
    elif outcome == DEVICE_FAILED or outcome == CANCELLED:
        fail(task.queue, outcome, task.queue.rank)
    else:
        fail(task.queue, DEVICE_FAILED if outcome == PEER_DEVICE_FAILED else outcome, pending.peer)


cdef bint round_is_over(Task* task, ExecState* run) noexcept nogil:
    """Whether all posted transfers have finished well. If so, the next round may post its own."""
    cdef bint over = True
    cdef int64_t outcome
    cdef int index
    for index in range(run.completed, run.posted):
        outcome = run.transfers[index].transfer.operation.outcome
        if outcome == PENDING:
            over = False
        elif outcome != DONE:
            report(task, &run.transfers[index])
            return False
        elif over:
            run.completed += 1
    if over:
        for index in range(run.posted):
            release_view(&run.transfers[index].view)
            run.transfers[index].unpacks = NULL
        run.posted = run.completed = 0
    return over


cdef bint has_pending(const ExecState* run, int directions, int peer) noexcept nogil:
    """Whether a transfer in one of these directions is unfinished. ``peer`` may be EVERYONE."""
    cdef const PendingTransfer* pending
    cdef int index
    while run != NULL:
        for index in range(run.completed, run.posted):
            pending = &run.transfers[index]
            if directions & (SENDS if pending.sending else RECEIVES) and (
                    peer in (EVERYONE, pending.peer)) and is_pending(&pending.transfer.operation):
                return True
        run = run.next
    return False


cdef bint advance_orphans(ProgressHook* hook) noexcept nogil:
    """Once the sends have ended, have the task's request collected again, which releases it."""
    cdef OrphanedSends* orphans = <OrphanedSends*>hook
    cdef Task* task = orphans.task
    if not orphans.engine.finalizing:
        if has_pending(<ExecState*>task.run, SENDS, EVERYONE) or task.operation.holder != NULL:
            return False
        task.leaked = False
        if task.retained:
            task.operation.holder = task.request
            insert_before(&orphans.engine.finished, &task.operation.link)
    orphans.engine.outstanding -= 1
    detach(&hook.link)
    free(orphans)
    return True


cdef void keep_sending(Task* task) noexcept nogil:
    """Have the progress thread serve a cancelled task's sends, which receivers may wait for."""
    cdef Engine* engine = task.queue.engine
    cdef OrphanedSends* orphans = <OrphanedSends*>calloc(1, sizeof(OrphanedSends))
    if orphans != NULL:
        orphans.hook.advance = advance_orphans
        orphans.engine, orphans.task = engine, task
        insert_before(&engine.hooks, &orphans.hook.link)
        engine.outstanding += 1


cdef void halt(Task* task) noexcept nogil:
    """Cancel a revoked task's receives, and clear `task.halt` once none can write any more.

    UCX cannot cancel one that has matched. That ends when its data has come or its sender is gone.
    Sends go on, and the program may then change their data. So each receiver must get the
    revocation before any more of that, or its call could succeed with a wrong result.
    """
    cdef ExecState* run = <ExecState*>task.run
    cdef Transfer* transfer
    cdef bint is_withdrawn = True
    cdef int index
    while run != NULL:
        for index in range(run.completed, run.posted):
            transfer = &run.transfers[index].transfer
            if is_pending(&transfer.operation) and not task.has_told_peers:
                tell(task.queue, run.transfers[index].peer, &task.queue.revocation)
            if not run.transfers[index].sending:
                cancel_receive(task.queue.engine, transfer, CANCELLED)
            elif is_pending(&transfer.operation):
                is_withdrawn &= withdraw_sends(transfer.peer)
        run = run.next
    task.has_told_peers = True
    task.leaked = not is_withdrawn or has_pending(<ExecState*>task.run, RECEIVES, EVERYONE)
    if task.leaked:
        return
    task.halt = NULL
    task.leaked = has_pending(<ExecState*>task.run, SENDS, EVERYONE)
    if task.leaked:
        keep_sending(task)
    else:
        free_exec_states(task)
