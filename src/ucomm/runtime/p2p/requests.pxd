cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.transport.engine cimport Completion, Peer
from ucomm.core.worker.message_task cimport (
    RECEIVE, MessageArgs, MessageKind, MessageTask, StreamRequest, prepare_to_send)
from ucomm.core.worker.request cimport Request


@cython.final
cdef class Status:
    cdef readonly object source
    cdef readonly object tag
    cdef readonly object nbytes


cdef class MessageRequest(StreamRequest):
    cdef MessageArgs args  # as they were given; the task has the owner
    cdef MessageTask* task
    cdef str call
    cdef object job  # which the rank does not leave while it has a request

    cdef int bind(self, Team team, const MessageArgs* args, str call) except -1
    cdef void post(self) noexcept
    cdef Team living_team(self)
    cdef object revocation(self)


cdef class SendRequest(MessageRequest):
    cdef tuple peer_indexes  # of its team
    cdef object weak_team  # None unless the data is on a device
    cdef bint is_undelivered  # it needed a receive from a rank that has finished

    cdef void account_for_finished_peer(self) noexcept


cdef class RecvRequest(MessageRequest):
    cdef Team team  # None once it has finished
    cdef const char* excused  # by rank: failures that do not end a receive from any; or NULL

    cdef int release_team(self) except -1
    cdef bint has_message(self, int64_t outcome) except -1
    cdef object error_for(self, int64_t outcome, int rank)


@cython.final
cdef class SendRecvRequest(StreamRequest):
    cdef Completion joint
    cdef SendRequest send
    cdef RecvRequest receive


cdef void release_request_task(request) noexcept
cdef int connect_peer(Team team, Peer* peer) except -1
cdef SendRequest new_send_request(Team team, const MessageArgs* args, str call)
cdef Request post_requests(SendRequest send, RecvRequest receive)
cdef Status probe(RecvRequest pattern, bint block, double deadline, uint64_t new_context)
cdef object tag_of(int64_t number, const char* key, size_t length)


cdef inline int address_message(
        MessageArgs* args, MessageKind kind, Team team, int rank, int64_t tag) except -1:
    """Fill in all the arguments but the view, which must be there already, and its owner.

    ``rank`` is the peer's in the team, and negative for any. This connects to it if need be.
    """
    args.kind, args.rank, args.tag = kind, rank, tag
    args.engine, args.context = team.queue.engine, team.queue.context
    args.own_rank = team.queue.rank
    args.key, args.posted, args.peer = NULL, NULL, NULL
    if rank >= 0:
        args.peer = team.remote_peers[rank]
    if args.engine.leaving or (rank >= 0 and not args.peer.is_connected):
        connect_peer(team, args.peer)
    if kind != RECEIVE:
        prepare_to_send(args.peer, args.view.descriptor.nbytes)
    return 0
