"""A communicator's point-to-point calls, and MPI.Message."""

cimport cython
from libc.stdint cimport uint64_t

from ucomm.core.buffers.buffer cimport Buffer, runs_overlap
from ucomm.core.datatype.view cimport BufferView
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.transport.context_ids cimport probe_context
from ucomm.core.worker.message_task cimport (
    MessageArgs, MessageTask, release_task, run_without_request)
from ucomm.core.worker.request cimport NEVER, before_returning
from ucomm.core.worker.request cimport Request as Native
from ucomm.MPI._base.comm_state cimport (
    ANY_SOURCE, ANY_TAG, PROC_NULL, CommState, state_of, team_rank)
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport (
    MessageSpec, clip_count, copy_to_host, describe_items, renew, types_clash)
from ucomm.MPI._datatype.msgspec cimport parse_message, parse_receive, parse_send
from ucomm.MPI._p2p.pickling cimport pickled
from ucomm.MPI._p2p.requests cimport (
    BUFFERED, STANDARD, SYNCHRONOUS, PersistentOp, SendMode, address_receive, address_send,
    fill_status, let_others_run, new_receive, new_send, pending, persistent, set_status,
    start_send, with_nobody)
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.p2p.requests cimport RecvRequest, post_requests, probe
from ucomm.runtime.p2p.requests cimport Status as Found

import warnings

from ucomm.errors import Error
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.info import INFO_NULL
from ucomm.MPI._base.world import self_state

cdef enum:  # the flags of a call
    BLOCKING = 0
    IMMEDIATE = 1
    OBJECT = 2

cdef uint64_t match_count = 0


cdef object finish(Native request, Handle comm, int flags, Status status):
    """Return the handle of a nonblocking call, or wait for a blocking one's result."""
    if flags & IMMEDIATE:
        return pending(request, comm)
    if status is None:
        return request.run(NEVER)
    try:
        return request.run(NEVER)
    finally:
        fill_status(status, request)


cdef inline object parse_data(BufferView* view, data, int flags):
    """Describe what is to be sent, and return its owner."""
    if not flags & OBJECT:
        return parse_send(view, data)
    cdef Buffer payload = pickled(data, flags & IMMEDIATE)
    view[0] = payload.view
    return payload


cdef inline bint end_receive(CommState state, const MessageArgs* args, Status status) noexcept:
    """End a receive that has succeeded without a request. False if it needs one, to raise."""
    cdef MessageTask* task = args.posted
    if args.view.descriptor.dtype != task.view.descriptor.dtype and types_clash(
            args.view.descriptor.dtype, &task.view.descriptor):
        return False
    if status is not None:
        set_status(status, state.group_ranks[task.transfer.rank], task.transfer.entry.key.tag,
                   task.view.descriptor.nbytes)
    release_task(task)
    return True


cdef object send(Handle comm, str call, int flags, SendMode mode, data, int dest, int tag):
    cdef CommState state
    cdef MessageArgs args
    try:
        state = state_of(comm, call)
        if dest == PROC_NULL:
            return finish(with_nobody(state), comm, flags, None)
        _owner = address_send(
            &args, state, parse_data(&args.view, data, flags), dest, tag, mode, call)
        if not flags & IMMEDIATE and run_without_request(&args, NULL):
            release_task(args.posted)
            before_returning(state.team.worker)
            return None
        return finish(start_send(state, &args, mode, call), comm, flags, None)
    except Error as error:
        raise report(comm, error)


cdef object receive(Handle comm, str call, int flags, buf, int source, int tag, Status status):
    cdef CommState state
    cdef MessageArgs args
    try:
        state = state_of(comm, call)
        if source == PROC_NULL:
            return finish(with_nobody(state), comm, flags, status)
        owner = None if flags & OBJECT else parse_receive(&args.view, buf)
        address_receive(&args, state, owner, source, tag, call)
        if not flags & IMMEDIATE and run_without_request(&args, NULL) and end_receive(
                state, &args, status):
            before_returning(state.team.worker)
            return None
        return finish(post_requests(None, new_receive(state, &args, call)), comm, flags, status)
    except Error as error:
        raise report(comm, error)


cdef object sendrecv(Handle comm, str call, int flags, data, int dest, int sendtag, buf,
                     int source, int recvtag, Status status):
    cdef CommState state
    cdef MessageArgs outgoing, incoming
    if dest == PROC_NULL:
        return receive(comm, call, flags, buf, source, recvtag, status)
    if source == PROC_NULL:
        if status is not None:
            set_status(status, PROC_NULL, ANY_TAG, 0)
        return send(comm, call, flags, STANDARD, data, dest, sendtag)
    try:
        state = state_of(comm, call)
        payload = parse_data(&outgoing.view, data, flags)
        target = None if flags & OBJECT else parse_receive(&incoming.view, buf)
        if target is not None and (data is buf or runs_overlap(&outgoing.view, &incoming.view)):
            payload = copy_to_host(&outgoing.view)
        address_receive(&incoming, state, target, source, recvtag, call)
        address_send(&outgoing, state, payload, dest, sendtag, STANDARD, call)
        if not flags & IMMEDIATE and run_without_request(&outgoing, &incoming) and end_receive(
                state, &incoming, status):
            release_task(outgoing.posted)
            before_returning(state.team.worker)
            return None
        return finish(
            post_requests(new_send(state, &outgoing, call), new_receive(state, &incoming, call)),
            comm, flags, status)
    except Error as error:
        raise report(comm, error)


cdef object probe_for(Handle comm, str call, bint blocks, kind, int source, int tag, Status status):
    """Probe for a message. Returns a flag; or, given a ``kind`` of Message, one or None."""
    global match_count
    cdef CommState state
    cdef MessageArgs args
    cdef RecvRequest pattern
    cdef Found found
    cdef MatchedMessage match = MatchedMessage.__new__(MatchedMessage)
    try:
        state = state_of(comm, call)
        if source == PROC_NULL:
            if status is not None:
                set_status(status, PROC_NULL, ANY_TAG, 0)
            return True if kind is None else kind._of(NOBODY)
        if kind is not None:
            match_count += 1
            match.context = probe_context(match_count)
        address_receive(&args, state, None, source, tag, call)
        pattern = new_receive(state, &args, call)
        found = probe(pattern, blocks, NEVER, match.context)
    except Error as error:
        raise report(comm, error)
    if found is None:
        let_others_run(pattern)
        return False if kind is None else None
    match.source = state.group_ranks[<int>found.source]
    if status is not None:
        set_status(
            status, match.source, found.tag if type(found.tag) is int else ANY_TAG, found.nbytes)
    match.comm, match.state = comm, state
    return True if kind is None else kind._of(match)


@cython.final
@cython.internal
cdef class PersistentP2p(PersistentOp):
    """The state of a persistent send or receive, whose buffer is parsed only once."""

    cdef CommState state
    cdef MessageSpec message
    cdef object owner
    cdef BufferView view
    cdef object view_owner
    cdef bint is_receive
    cdef SendMode mode
    cdef int rank, tag
    cdef str call

    cdef int describe_buffer(self) except -1:
        self.view_owner = self.owner, describe_items(
            &self.view, &self.message, self.owner, 0, self.message.count)
        return 0

    cdef Native begin(self):
        cdef MessageArgs args
        if self.rank == PROC_NULL:
            return with_nobody(self.state)
        if renew(self.owner):
            self.describe_buffer()
        args.view = self.view
        if self.is_receive:
            address_receive(&args, self.state, self.view_owner, self.rank, self.tag, self.call)
            return post_requests(None, new_receive(self.state, &args, self.call))
        _owner = address_send(
            &args, self.state, self.view_owner, self.rank, self.tag, self.mode, self.call)
        return start_send(self.state, &args, self.mode, self.call)


cdef object init_persistent(
        Handle comm, str call, buf, int rank, int tag, SendMode mode, bint is_receive=False):
    cdef PersistentP2p operation = PersistentP2p.__new__(PersistentP2p)
    operation.rank, operation.tag, operation.call = rank, tag, call
    operation.mode, operation.is_receive = mode, is_receive
    try:
        operation.state = state_of(comm, call)
        if rank != PROC_NULL:
            operation.owner = parse_message(&operation.message, buf, is_receive, 1)
            if is_receive:
                clip_count(&operation.message, operation.owner)
            operation.describe_buffer()
            if not is_receive or rank != ANY_SOURCE:
                team_rank(operation.state, rank, call, "source" if is_receive else "dest")
    except Error as error:
        raise report(comm, error)
    return persistent(operation, comm)


cdef object init_partitioned(Handle comm, bint is_receive, buf, partitions, rank, tag, info):
    from ucomm.MPI._p2p import partitioned  # which few programs need

    return partitioned.init_request(comm, is_receive, buf, partitions, rank, tag, info)


cdef class Messaging(Handle):
    """The point-to-point calls of a communicator."""

    def Send(self, buf, int dest, int tag=0):
        """Send a buffer. Returns when it may be reused, so this may wait for the receive."""
        send(self, "Send", BLOCKING, STANDARD, buf, dest, tag)

    def Ssend(self, buf, int dest, int tag=0):
        """Send a buffer, and wait until a receive has matched it."""
        send(self, "Ssend", BLOCKING, SYNCHRONOUS, buf, dest, tag)

    def Bsend(self, buf, int dest, int tag=0):
        """Send a copy of a buffer, without waiting."""
        send(self, "Bsend", BLOCKING, BUFFERED, buf, dest, tag)

    def Rsend(self, buf, int dest, int tag=0):
        """The same as ``Send``."""
        send(self, "Rsend", BLOCKING, STANDARD, buf, dest, tag)

    def Isend(self, buf, int dest, int tag=0):
        """Start ``Send``, and return its Request."""
        return send(self, "Isend", IMMEDIATE, STANDARD, buf, dest, tag)

    def Issend(self, buf, int dest, int tag=0):
        """Start ``Ssend``, and return its Request."""
        return send(self, "Issend", IMMEDIATE, SYNCHRONOUS, buf, dest, tag)

    def Ibsend(self, buf, int dest, int tag=0):
        """Do ``Bsend``, and return a Request that has finished."""
        return send(self, "Ibsend", IMMEDIATE, BUFFERED, buf, dest, tag)

    def Irsend(self, buf, int dest, int tag=0):
        """The same as ``Isend``."""
        return send(self, "Irsend", IMMEDIATE, STANDARD, buf, dest, tag)

    def Recv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Receive the oldest matching message into a buffer, which may be larger."""
        receive(self, "Recv", BLOCKING, buf, source, tag, status)

    def Irecv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Start ``Recv``, and return its Request."""
        return receive(self, "Irecv", IMMEDIATE, buf, source, tag, None)

    def Sendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                 int recvtag=ANY_TAG, Status status=None):
        """Send and receive at once."""
        sendrecv(
            self, "Sendrecv", BLOCKING, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)

    def Isendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                  int recvtag=ANY_TAG):
        """Start ``Sendrecv``, and return its Request."""
        return sendrecv(
            self, "Isendrecv", IMMEDIATE, sendbuf, dest, sendtag, recvbuf, source, recvtag, None)

    def Sendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE,
                         int recvtag=ANY_TAG, Status status=None):
        """Send a buffer, and receive into the same one."""
        sendrecv(
            self, "Sendrecv_replace", BLOCKING, buf, dest, sendtag, buf, source, recvtag, status)

    def Isendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE,
                          int recvtag=ANY_TAG):
        """Start ``Sendrecv_replace``, and return its Request."""
        return sendrecv(
            self, "Isendrecv_replace", IMMEDIATE, buf, dest, sendtag, buf, source, recvtag, None)

    def Send_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Send``."""
        return init_persistent(self, "Send_init", buf, dest, tag, STANDARD)

    def Ssend_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Ssend``."""
        return init_persistent(self, "Ssend_init", buf, dest, tag, SYNCHRONOUS)

    def Bsend_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Bsend``."""
        return init_persistent(self, "Bsend_init", buf, dest, tag, BUFFERED)

    def Rsend_init(self, buf, int dest, int tag=0):
        """The same as ``Send_init``."""
        return init_persistent(self, "Rsend_init", buf, dest, tag, STANDARD)

    def Recv_init(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Return a persistent request for ``Recv``."""
        return init_persistent(self, "Recv_init", buf, source, tag, STANDARD, True)

    def Psend_init(self, buf, int partitions, int dest, int tag=0, info=INFO_NULL):
        """Return a persistent request that sends a buffer in equal parts, as ``Pready`` says.

        A count in ``buf`` is that of one partition. Only ``Precv_init`` can match it.
        """
        return init_partitioned(self, False, buf, partitions, dest, tag, info)

    def Precv_init(self, buf, int partitions, int source=ANY_SOURCE, int tag=ANY_TAG,
                   info=INFO_NULL):
        """Return the persistent request that matches the next ``Psend_init``, for good.

        It takes the same number of bytes, in any number of partitions; see ``Parrived``.
        """
        return init_partitioned(self, True, buf, partitions, source, tag, info)

    def Probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Wait until ``Recv`` would find a message, and describe it in ``status``."""
        return probe_for(self, "Probe", True, None, source, tag, status)

    def Iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Return whether ``Recv`` would find a message now."""
        return probe_for(self, "Iprobe", False, None, source, tag, status)

    def Mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Wait for a message, and return it as a Message that no other receive can take."""
        return probe_for(self, "Mprobe", True, Message, source, tag, status)

    def Improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Like ``Mprobe``, but return None if no message waits."""
        return probe_for(self, "Improbe", False, Message, source, tag, status)

    # Objects

    def send(self, obj, int dest, int tag=0):
        """Send any object that can be pickled."""
        send(self, "send", OBJECT, STANDARD, obj, dest, tag)

    def ssend(self, obj, int dest, int tag=0):
        """Send an object, and wait until a receive has matched it."""
        send(self, "ssend", OBJECT, SYNCHRONOUS, obj, dest, tag)

    def bsend(self, obj, int dest, int tag=0):
        """Send an object, without waiting."""
        send(self, "bsend", OBJECT, BUFFERED, obj, dest, tag)

    def isend(self, obj, int dest, int tag=0):
        """Start ``send``, and return its Request. The object may be changed at once."""
        return send(self, "isend", OBJECT | IMMEDIATE, STANDARD, obj, dest, tag)

    def issend(self, obj, int dest, int tag=0):
        """Start ``ssend``, and return its Request."""
        return send(self, "issend", OBJECT | IMMEDIATE, SYNCHRONOUS, obj, dest, tag)

    def ibsend(self, obj, int dest, int tag=0):
        """Do ``bsend``, and return a Request that has finished."""
        return send(self, "ibsend", OBJECT | IMMEDIATE, BUFFERED, obj, dest, tag)

    def recv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Return the oldest matching object, whatever its size. ``buf`` is not needed."""
        if buf is not None:
            warnings.warn("recv ignores its buf argument; leave it out", UserWarning)
        return receive(self, "recv", OBJECT, None, source, tag, status)

    def irecv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Start ``recv``, and return its Request."""
        return receive(self, "irecv", OBJECT | IMMEDIATE, None, source, tag, None)

    def sendrecv(self, sendobj, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                 int recvtag=ANY_TAG, Status status=None):
        """Send one object, and return another."""
        return sendrecv(
            self, "sendrecv", OBJECT, sendobj, dest, sendtag, None, source, recvtag, status)

    def probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Probe``."""
        return probe_for(self, "probe", True, None, source, tag, status)

    def iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Iprobe``."""
        return probe_for(self, "iprobe", False, None, source, tag, status)

    def mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Mprobe``."""
        return probe_for(self, "mprobe", True, Message, source, tag, status)

    def improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Improbe``."""
        return probe_for(self, "improbe", False, Message, source, tag, status)


# Matched probes

@cython.final
@cython.internal
cdef class MatchedMessage:
    cdef Handle comm
    cdef CommState state  # None once the message is received
    cdef int source
    cdef uint64_t context


cdef MatchedMessage NOBODY = MatchedMessage()


cdef object receive_matched(Handle message, str call, int flags, buf, Status status):
    cdef MatchedMessage match = message._live(call)
    cdef MessageArgs args
    cdef RecvRequest request
    if match is NOBODY:
        message._clear()
        return finish(with_nobody(self_state(call)), None, flags, status)
    if match.state is None:
        Message()._live(call)  # a copy of the handle has received it
    try:
        owner = None if flags & OBJECT else parse_receive(&args.view, buf)
        address_receive(&args, match.state, owner, match.source, ANY_TAG, call)
        args.context = match.context
        request = new_receive(match.state, &args, call)
        match.state = None
        message._clear()
        return finish(post_requests(None, request), match.comm, flags, status)
    except Error as error:
        raise report(match.comm, error)


cdef class Message(Handle):
    """A message that a matched probe has set aside."""

    @classmethod
    def Probe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
              Status status=None):
        """The same as ``comm.Mprobe``."""
        return probe_for(comm, "Mprobe", True, cls, source, tag, status)

    @classmethod
    def Iprobe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
               Status status=None):
        """The same as ``comm.Improbe``."""
        return probe_for(comm, "Improbe", False, cls, source, tag, status)

    @classmethod
    def probe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
              Status status=None):
        """The same as ``comm.mprobe``."""
        return probe_for(comm, "mprobe", True, cls, source, tag, status)

    @classmethod
    def iprobe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
               Status status=None):
        """The same as ``comm.improbe``."""
        return probe_for(comm, "improbe", False, cls, source, tag, status)

    def Recv(self, buf, Status status=None):
        """Receive the message into a buffer."""
        receive_matched(self, "Recv", BLOCKING, buf, status)

    def Irecv(self, buf):
        """Start ``Recv``, and return its Request."""
        return receive_matched(self, "Irecv", IMMEDIATE, buf, None)

    def recv(self, Status status=None):
        """Return the message's object."""
        return receive_matched(self, "recv", OBJECT, None, status)

    def irecv(self):
        """Start ``recv``, and return its Request."""
        return receive_matched(self, "irecv", OBJECT | IMMEDIATE, None, None)

    def free(self):
        """Make the handle null, if it stands for no real message."""
        if self._is_predefined():
            self._clear()


MESSAGE_NULL = Message._constant("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._constant("MESSAGE_NO_PROC", NOBODY)
