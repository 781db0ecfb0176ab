from cpython.ref cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memset

from ucomm.core.datatype.view cimport BufferView, Descriptor
from ucomm.core.transport.protocol cimport EAGER_LIMIT
from ucomm.core.worker.message_task cimport RECEIVE, SEND, SYNCHRONOUS_SEND, MessageArgs
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG, CommState, team_rank
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport copy_to_host
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport RecvRequest, SendRequest, address_message


cdef enum SendMode:
    STANDARD
    SYNCHRONOUS
    BUFFERED


cdef Native with_nobody(CommState state)
cdef int refuse_tag(int tag, str call) except -1
cdef SendRequest new_send(CommState state, const MessageArgs* args, str call)
cdef RecvRequest new_receive(CommState state, const MessageArgs* args, str call)
cdef Native start_send(CommState state, const MessageArgs* args, SendMode mode, str call)
cdef object clash(str call, int source, int expected, const Descriptor* arrived)
cdef object truncation(str call, int source, int64_t capacity, const Descriptor* arrived)
cdef void fill_status(Status status, Native request) noexcept


cdef inline void set_status(Status status, int source, int64_t tag, int64_t count) noexcept:
    status.source = source
    status.tag = <int>tag if 0 <= tag <= 0x7fffffff else -1  # ucomm's own API has further tags
    status.count = count
    status.cancelled = False


cdef inline object address_send(
        MessageArgs* args, CommState state, owner, int dest, int tag, SendMode mode, str call):
    """Complete a send's arguments, whose view is parsed. Returns the owner to keep."""
    if tag < 0:
        refuse_tag(tag, call)
    cdef int rank = team_rank(state, dest, call, "dest")
    # Small device arrays, and those for this rank, would not wait for their receive.
    if mode == BUFFERED or (mode == SYNCHRONOUS and args.view.mem_info != NULL
                            and (args.view.descriptor.nbytes <= EAGER_LIMIT or dest == state.rank)):
        owner = copy_to_host(&args.view)
    args.owner = <PyObject*>owner
    address_message(args, SYNCHRONOUS_SEND if mode == SYNCHRONOUS else SEND, state.team, rank, tag)
    return owner


cdef inline int address_receive(
        MessageArgs* args, CommState state, owner, int source, int tag, str call) except -1:
    """Complete a receive's arguments. Without an owner it is for an object, and has no view yet."""
    cdef int rank = -1 if source == ANY_SOURCE else team_rank(state, source, call, "source")
    if tag < ANY_TAG:
        refuse_tag(tag, call)
    if owner is None:
        memset(&args.view, 0, sizeof(BufferView))
    args.owner = NULL if owner is None else <PyObject*>owner
    return address_message(args, RECEIVE, state.team, rank, tag)


cdef class Request(Handle):
    cdef Handle comm  # whose error handler applies
    cdef object then  # gets the result, once


cdef class PersistentOp:
    cdef Native active  # None between uses

    cdef Native begin(self)
    # What only a partitioned one provides
    cdef int mark_ready(self, str call, int low, int high) except -1
    cdef int mark_listed(self, list partitions) except -1
    cdef bint has_arrived(self, int partition) except -1

    cdef int refuse(self, str call, str wanted) except -1


cdef class PartitionedRequest(Native):
    cdef CommState state
    cdef int source, tag  # for the status
    cdef int64_t count


cdef Request pending(Native native, Handle comm)
cdef Request persistent(PersistentOp persistent_op, Handle comm)
cdef void let_others_run(Native request) noexcept
