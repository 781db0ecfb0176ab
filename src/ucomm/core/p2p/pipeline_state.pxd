# The state of one end of a device message; see ``device_pipeline``. Callers hold the engine's lock.

from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from ucomm.core.datatype.view cimport BufferView, Descriptor, ScratchBlock, deallocate
from ucomm.core.p2p.connection cimport ControlHandler
from ucomm.core.sys.list cimport ListNode, detach, remove_entry
from ucomm.core.transport.context_ids cimport pipeline_context
from ucomm.core.transport.dispatch cimport post_control
from ucomm.core.transport.engine cimport (
    DONE, PENDING, Completion, Engine, Peer, ProgressHook, Transfer, complete, is_ready)
from ucomm.core.transport.peer_state cimport finish_post
from ucomm.core.transport.protocol cimport CONTEXT_MESSAGE, Origin, PipelineControl

cdef enum:
    STAGES = 3
    MAX_CONTROL_BYTES = 1024

cdef enum:  # whether a receiving pipeline has its memory
    HAS_BUFFER
    WANTS_BUFFER
    BUFFER_IS_COMING

cdef enum:  # whether a pipeline is delegated
    UNDECIDED
    DELEGATE_WHEN_READY
    WANTS_DELEGATE
    DELEGATED
    NOT_DELEGATED

cdef struct Delegation:  # what code with the GIL sees of a pipeline
    void* pipeline
    Transfer* transfer
    const char* host_data  # the data, if it is in host memory and only has to be uploaded
    bint sending
    bint leads
    bint shares_gpu
    bint shares_process
    int news  # the kind of the control message that is yet to be read; 0 if there is none
    int64_t value
    char* data
    Origin other
    Completion* waiter  # completed when there is news, or the peer has left or failed

# Has a thread with the GIL start an engine's delegates.
cdef struct DelegateStarter:
    Completion operation  # a dummy, which `collect` finds among the finished operations
    void* owner  # a Python function that waits for the delegates; NULL before the first
    bint is_due  # it is among the finished, or running
    int64_t claimed  # delegations that have not ended

cdef struct Stage:  # carries every STAGES-th chunk
    Transfer transfer
    BufferView chunk
    ScratchBlock* block
    char* bounce  # host memory, where no block can be had
    bint in_place  # the chunk is a range of the transfer's own buffer

cdef struct Pipeline:
    ProgressHook hook
    ListNode sibling  # in the engine's list; see ``pipeline_at``
    Delegation delegation
    int state  # of its delegation
    ControlHandler listener
    Engine* engine
    Peer* peer
    Transfer* transfer
    int64_t number
    bint sending
    int64_t chunk_bytes  # 0 until the clear-to-send
    bint on_device  # the chunks are
    int64_t earlier_failures  # of UCX's CUDA calls
    bint peer_has_failed
    Descriptor offer
    bint from_device
    int buffer_state
    void* rendezvous
    int64_t outcome  # of a failure
    int64_t chunks  # cut short by a failure
    int64_t started  # each of these three counts chunks, and follows the one before
    int64_t passed
    int64_t retired
    Stage stages[STAGES]


cdef inline Pipeline* pipeline_at(ListNode* sibling) noexcept nogil:
    return <Pipeline*>(<ProgressHook*>sibling - 1)


cdef inline void close_pipeline(Pipeline* pipeline) noexcept nogil:
    cdef Stage* stage
    cdef int index
    for index in range(STAGES):
        stage = &pipeline.stages[index]
        deallocate(stage.bounce)
        if stage.block != NULL:
            stage.block.mem_info.backend.give_back(stage.block)
    if pipeline.listener.entry.link.next != NULL:
        remove_entry(&pipeline.engine.control_handlers, &pipeline.listener.entry)
    detach(&pipeline.hook.link)
    detach(&pipeline.sibling)
    pipeline.engine.pipeline_count -= 1
    free(pipeline.delegation.data)
    free(pipeline)


cdef inline void finish_pipeline(Pipeline* pipeline) noexcept nogil:
    """Close a pipeline, and complete its transfer."""
    cdef Engine* engine = pipeline.engine
    cdef Transfer* transfer = pipeline.transfer
    cdef int64_t outcome = pipeline.outcome
    cdef bint sending = pipeline.sending
    close_pipeline(pipeline)
    if sending:
        transfer.failure = transfer.failure or outcome
        finish_post(engine, transfer)
    else:
        complete(engine, &transfer.operation, outcome or DONE)


cdef inline void record_failure(Pipeline* pipeline, int64_t outcome) noexcept nogil:
    if pipeline.outcome == PENDING:
        pipeline.outcome = outcome


cdef inline void send_control(
        Pipeline* pipeline, int kind, int64_t value, const void* data=NULL,
        size_t length=0) noexcept nogil:
    """Send a control message to the other end."""
    cdef PipelineControl[MAX_CONTROL_BYTES >> 4] control_message
    control_message[0] = PipelineControl(kind, value)
    if length:
        memcpy(&control_message[1], data, length)
    post_control(pipeline.peer, CONTEXT_MESSAGE, pipeline_context(
        pipeline.peer.our_peer_index, pipeline.number,
        not pipeline.sending), control_message, sizeof(PipelineControl) + length)


cdef inline bint arrays_are_ready(Engine* engine, const Transfer* transfer) noexcept nogil:
    """Whether the earlier work on the transfer's device arrays has finished."""
    return is_ready(engine, transfer.view) and is_ready(engine, transfer.stream_dependency)
