from cpython.ref cimport Py_XDECREF, Py_XINCREF, PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free

from ucomm.core.datatype.view cimport TAKES_ANYTHING, BufferView, release_view
from ucomm.core.p2p.matching cimport may_send_eagerly, prepare_transfer, start_receive, start_send
from ucomm.core.p2p.progress cimport spin_briefly
from ucomm.core.transport.engine cimport (
    DONE, PENDING, Completion, Engine, Peer, Transfer, is_pending, lock, unlock_after_change)
from ucomm.core.worker.request cimport NOGIL_BYTES, Request


cdef enum:
    MAX_FREE_TASKS = 4096

cdef enum MessageKind:
    RECEIVE
    SEND
    SYNCHRONOUS_SEND  # which finishes only once a receive has matched it

cdef struct MessageTask:  # one send or receive under way
    Transfer transfer
    BufferView view  # of a receive: describes the message once one has matched
    Engine* engine
    PyObject* owner  # of the view's memory
    PyObject* key
    MessageKind kind
    bint is_posted
    MessageTask* next_free

cdef struct MessageArgs:  # the checked arguments of a send or receive
    BufferView view
    PyObject* owner  # borrowed, as is the key
    PyObject* key  # the bytes of a string key; NULL for an integer tag
    Engine* engine
    Peer* peer  # NULL for a receive from any rank
    uint64_t context
    int64_t tag
    int rank  # the peer's; negative for any
    int own_rank
    MessageKind kind
    MessageTask* posted  # by `run_without_request`; else NULL


cdef MessageTask* free_tasks
cdef int free_task_count

cdef MessageTask* allocate_task() except NULL
cdef void poll_for_credit(Peer* peer, int64_t nbytes) noexcept nogil


cdef inline MessageTask* new_task(const MessageArgs* args) except NULL:
    """Take a task from the pool and initialize it. It holds the owner and the key."""
    global free_tasks, free_task_count
    cdef MessageTask* task = free_tasks
    if task == NULL:
        task = allocate_task()
    else:
        free_tasks = task.next_free
        free_task_count -= 1
    task.view = args.view
    task.engine, task.kind, task.is_posted = args.engine, args.kind, False
    task.owner = args.owner
    task.key = args.key
    Py_XINCREF(task.owner)
    prepare_transfer(&task.transfer, args.context, args.tag, args.peer, &task.view)
    task.transfer.rank = args.own_rank
    task.transfer.synchronous = args.kind == SYNCHRONOUS_SEND
    if task.key != NULL:
        Py_XINCREF(task.key)
        task.transfer.extra_header = <bytes>task.key
        task.transfer.extra_header_length = len(<bytes>task.key)
    return task


cdef inline void drop_owner(MessageTask* task) noexcept:
    """Stop referring to the memory of a task that has finished."""
    cdef PyObject* owner = task.owner
    task.owner = NULL
    Py_XDECREF(owner)


cdef inline void release_task(MessageTask* task) noexcept:
    """Return a task to the pool. One that the engine still uses is leaked, with its memory."""
    global free_tasks, free_task_count
    if task == NULL or (task.is_posted and is_pending(&task.transfer.operation)):
        return
    release_view(&task.view)
    drop_owner(task)
    Py_XDECREF(task.key)
    if task.transfer.matched_extra_header != NULL:
        free(task.transfer.matched_extra_header)
    if free_task_count == MAX_FREE_TASKS:
        free(task)
    else:
        task.next_free, free_tasks = free_tasks, task
        free_task_count += 1


cdef inline void post_task(MessageTask* task) noexcept nogil:
    """Hand a task to the engine, which may finish it at once."""
    task.is_posted = True
    lock(task.engine)
    if task.kind == RECEIVE:
        start_receive(task.engine, &task.transfer)
    else:
        start_send(task.engine, &task.transfer)
    unlock_after_change(task.engine)


cdef inline void prepare_to_send(Peer* peer, int64_t nbytes) noexcept:
    """Make progress if credit or queue space is short, or a rank that only sends would get none."""
    if peer.queued or peer.credit < peer.full_credit // 8:
        with nogil:
            poll_for_credit(peer, nbytes)


cdef inline bint waits_for_receive(const MessageArgs* send) noexcept:
    return send.kind == SYNCHRONOUS_SEND or not may_send_eagerly(
        send.peer, send.view.descriptor.nbytes)


cdef inline bint needs_request(const MessageArgs* args) noexcept:
    """Whether a task has to have its request before it is posted.

    The request tells the engine about devices and where to allocate, and can wait without the GIL.
    """
    return args.view.mem_info != NULL or args.view.descriptor.nbytes > NOGIL_BYTES or (
        args.view.takes == TAKES_ANYTHING if args.kind == RECEIVE else waits_for_receive(args))


cdef inline bint spin_for_success(MessageTask* task) noexcept:
    cdef Completion* operation = &task.transfer.operation
    if is_pending(operation) and not spin_briefly(task.engine, &operation.outcome, PENDING):
        return False
    return operation.outcome == DONE and not task.view.owns_data


cdef inline bint run_without_request(MessageArgs* first, MessageArgs* second) except -1:
    """Post the tasks of a blocking call, and spin briefly. ``second`` may be NULL.

    Returns whether all have succeeded, with the data in the caller's memory. The caller then
    releases each ``posted`` task. Otherwise it makes requests, which take over those that exist.
    """
    if needs_request(first) or (second != NULL and needs_request(second)):
        return False
    first.posted = new_task(first)
    if second != NULL:
        second.posted = new_task(second)
    post_task(first.posted)
    if second != NULL:
        post_task(second.posted)
    return (second == NULL or spin_for_success(second.posted)) and spin_for_success(first.posted)


cdef class StreamRequest(Request):
    cdef size_t stream  # the handle that its call was given; 0 if none
    cdef object stream_object
    cdef object work  # on the GPU, once all of it is enqueued. It has ``order_before``.
    cdef bint ends_when_enqueued  # the wait of its blocking call

    # What subclasses provide
    cdef tuple ranks(self)
    cdef bint is_enqueued(self) except -1
    cdef object result_on(self, size_t stream)
