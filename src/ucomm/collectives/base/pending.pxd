from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Task
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.transport.engine cimport Transfer


cdef enum:  # tags
    STEP_TAG = 0
    ODD_CHUNK_TAG = 1
    LARGE_BLOCK_TAG = 2
    FIRST_ENTRY_TAG = 3  # of the blocks that follow a directory in shared memory

cdef enum:  # directions of a transfer, as bits
    SENDS = 1
    RECEIVES = 2

cdef struct PendingTransfer:
    Transfer transfer
    BufferView view  # of a range of slices, or of a bundle
    int peer
    bint sending
    const void* unpacks  # the step whose bundle this receives

cdef struct ExecState:  # the transfers of a task's current round. Executors' states begin with one.
    ExecState* next  # which works on the next chunk meanwhile
    void (*release)(ExecState* run) noexcept nogil  # frees what the executor holds; or NULL
    PendingTransfer* transfers
    int posted
    int completed


cdef inline PendingTransfer* next_transfer(ExecState* run) noexcept nogil:
    """The transfer that ``post_transfer`` will post next. It owns and unpacks nothing yet."""
    return &run.transfers[run.posted]


cdef ExecState* add_exec_state(Task* task, size_t size, int max_transfers) noexcept nogil
cdef void post_transfer(Task* task, ExecState* run, int peer, BufferView* view, int64_t tag,
                        bint sending) noexcept nogil
cdef bint round_is_over(Task* task, ExecState* run) noexcept nogil
cdef bint has_pending(const ExecState* run, int directions, int peer) noexcept nogil
cdef void free_exec_states(Task* task) noexcept nogil
