# Hands a device message over to a delegate, which is code with the GIL in ``cuda/messages``.
#
# That serves a handoff between ranks that share a GPU, and an upload on a receive's CUDA stream.
# Either end may decline, and the pipeline then moves the data itself.
# Callers hold the engine's lock.

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport AS_OBJECT, MemInfo
from ucomm.core.p2p.matching cimport origin_of
from ucomm.core.p2p.pipeline_state cimport (
    DELEGATE_WHEN_READY, DELEGATED, NOT_DELEGATED, UNDECIDED, WANTS_DELEGATE, DelegateStarter,
    Delegation, Pipeline, arrays_are_ready, finish_pipeline, pipeline_at, record_failure,
    send_control)
from ucomm.core.sys.list cimport ListNode, detach, insert_before
from ucomm.core.transport.engine cimport (
    CANCELLED, DONE, NO_MEMORY, PENDING, Engine, Transfer, complete, signal_event)
from ucomm.core.transport.peer_state cimport mark_broken
from ucomm.core.transport.protocol cimport CUDA_FAILED, NO_HANDOFF, Origin


cdef inline bint is_one_array(const Transfer* transfer) noexcept nogil:
    """Whether the events of one device array are all that the transfer has to wait for."""
    cdef const MemInfo* mem_info = transfer.view.mem_info
    return (
        mem_info != NULL and mem_info.piece_count == 0 and not mem_info.mixed
        and transfer.view.descriptor.form != AS_OBJECT
        and (transfer.stream_dependency == NULL or transfer.stream_dependency.mem_info == mem_info))


cdef inline bint plan_handoff(Pipeline* pipeline, bint leads) noexcept nogil:
    """Choose the roles for a handoff. False if the two ends do not suit one."""
    cdef Delegation* delegation = &pipeline.delegation
    cdef Origin own = origin_of(pipeline.transfer)
    delegation.leads = leads
    delegation.shares_gpu = own.gpu == delegation.other.gpu
    delegation.shares_process = own.process == delegation.other.process
    return own.gpu and delegation.other.gpu and (
        delegation.shares_gpu or delegation.shares_process or own.ordered
        or delegation.other.ordered)


cdef inline void keep_for_delegate(
        Pipeline* pipeline, int kind, int64_t value, const char* data,
        size_t length) noexcept nogil:
    """Keep a control message for the delegate to read."""
    cdef Delegation* delegation = &pipeline.delegation
    free(delegation.data)
    delegation.data = NULL
    if length:
        delegation.data = <char*>malloc(length)
        if delegation.data == NULL:
            mark_broken(pipeline.peer, NO_MEMORY)
            return
        memcpy(delegation.data, data, length)
    delegation.news, delegation.value = kind, value


cdef inline void decline(Pipeline* pipeline) noexcept nogil:
    """Decline the delegation, so that the pipeline moves the data in chunks."""
    pipeline.state = NOT_DELEGATED
    if pipeline.sending and not pipeline.chunk_bytes:
        send_control(pipeline, NO_HANDOFF, 0)


cdef inline bint is_delegating(const Pipeline* pipeline) noexcept nogil:
    return UNDECIDED < pipeline.state < NOT_DELEGATED


cdef inline bint advance_delegating(Pipeline* pipeline) noexcept nogil:
    """Ask for a delegate once the array is ready, or wake the one that there is."""
    cdef Engine* engine = pipeline.engine
    cdef Delegation* delegation = &pipeline.delegation
    cdef DelegateStarter* starter = <DelegateStarter*>engine.handoffs
    cdef bint peer_has_departed = pipeline.peer.departure_handled and delegation.host_data == NULL
    if pipeline.state == DELEGATED:
        if delegation.waiter == NULL or not (delegation.news or peer_has_departed):
            return False
        complete(engine, delegation.waiter, DONE)
        delegation.waiter = NULL
        return True
    if engine.finalizing or peer_has_departed or delegation.news in (NO_HANDOFF, CUDA_FAILED):
        decline(pipeline)
        return True
    # A CUDA stream that waits for a flag may hold up the driver, so it waits long only if asked to.
    cdef bint is_ordered = pipeline.transfer.ordered or delegation.other.ordered
    if pipeline.state == DELEGATE_WHEN_READY and (
            (is_ordered and is_one_array(pipeline.transfer))
            or arrays_are_ready(engine, pipeline.transfer)):
        pipeline.state = WANTS_DELEGATE
    if pipeline.state != WANTS_DELEGATE or starter.is_due:
        return False
    starter.is_due = True
    insert_before(&engine.finished, &starter.operation.link)
    return True


cdef inline Delegation* claim_delegation(Engine* engine) noexcept nogil:
    """Take a delegation that wants a delegate, or NULL. ``end_delegation`` must follow."""
    cdef ListNode* link = engine.pipelines.next
    while link != &engine.pipelines and not engine.finalizing:
        if pipeline_at(link).state == WANTS_DELEGATE:
            pipeline_at(link).state = DELEGATED
            (<DelegateStarter*>engine.handoffs).claimed += 1
            return &pipeline_at(link).delegation
        link = link.next
    return NULL


cdef inline void tell_other_end(
        Delegation* delegation, int kind, int64_t value, const char* data,
        size_t length) noexcept nogil:
    if delegation.host_data == NULL and (<Pipeline*>delegation.pipeline).engine.worker != NULL:
        send_control(<Pipeline*>delegation.pipeline, kind, value, data, length)


cdef inline void end_delegation(Delegation* delegation, int64_t outcome) noexcept nogil:
    """Finish a delegated transfer. With PENDING, its pipeline moves the data after all."""
    cdef Pipeline* pipeline = <Pipeline*>delegation.pipeline
    cdef Engine* engine = pipeline.engine
    (<DelegateStarter*>engine.handoffs).claimed -= 1
    signal_event(engine)
    if pipeline.hook.link.next == NULL:
        return  # it was abandoned
    if outcome == PENDING:
        decline(pipeline)
        return
    if pipeline.sending and outcome == DONE:
        engine.device_bytes_sent += pipeline.transfer.view.descriptor.nbytes
    elif outcome != DONE:
        record_failure(pipeline, outcome)
    finish_pipeline(pipeline)


cdef inline void abandon_delegations(Engine* engine) noexcept nogil:
    """Fail the delegated transfers at exit, when nothing runs their delegates any more."""
    cdef ListNode* link = engine.pipelines.next
    cdef Pipeline* pipeline
    while link != &engine.pipelines:
        pipeline = pipeline_at(link)
        link = link.next
        if pipeline.state == DELEGATED:
            detach(&pipeline.sibling)
            detach(&pipeline.hook.link)
            mark_broken(pipeline.peer, CANCELLED)
